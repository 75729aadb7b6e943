"""PCA of 1,797 handwritten digits, each 8×8 pixels."""

from sklearn.datasets import load_digits

import anypca

x = load_digits().data
model = anypca.fit(x)
print(model.truncate(10).summary())
print(
    f"\n{model.components_for(0.95)} of {model.n_features} components explain 95% of the variance"
)
