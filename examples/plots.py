"""A scree plot, scores and a biplot of 178 wines. Writes plots.png."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_wine

import anypca

wine = load_wine(as_frame=True)
cultivar = (wine.target + 1).rename("cultivar")
model = anypca.fit(wine.data, standardize=True)

figure, (left, right) = plt.subplots(
    1, 2, figsize=(12, 4.8), width_ratios=(2, 3), layout="constrained"
)
anypca.plot.scree(model, ax=left)
anypca.plot.biplot(model, wine.data, cultivar, ax=right)
figure.savefig("plots.png", dpi=110)
