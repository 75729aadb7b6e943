"""From a table with holes to rotated loadings and a picture. Writes missing_values.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine

import anypca

SHARE_MISSING = 0.2
COMPONENTS = 3

# The table is complete, so entries are taken out, and the result can be checked.
wine = load_wine(as_frame=True)
table = wine.data.mask(np.random.default_rng(0).random(wine.data.shape) < SHARE_MISSING)
print(f"{len(table.dropna())} of {len(table)} wines have all {table.shape[1]} measurements")

model = anypca.fit(table, COMPONENTS, missing="em", standardize=True)
complete = anypca.fit(wine.data, COMPONENTS, standardize=True)
print("variances with holes:", model.explained_variance.round(2))
print("and without:         ", complete.explained_variance.round(2))

rotation = model.rotate("varimax")
print(rotation.loadings.round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 5.5), layout="constrained")
anypca.plot.loadings(rotation, ax=left)
anypca.plot.scores(model, table, (wine.target + 1).rename("cultivar"), ax=right)
figure.savefig("missing_values.png", dpi=110)
