"""Kernel PCA pulls rings and spirals apart, and removes noise from digits. Writes kernel.png."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, make_circles

import anypca

rng = np.random.default_rng(0)
rings = make_circles(600, factor=0.35, noise=0.05, random_state=0)
turn, arm = np.sqrt(np.linspace(0.05, 1, 600)) * 2.2 * np.pi, np.arange(600) % 2
spiral = (1 - 2 * arm) * turn * np.exp(1j * turn) / 7
spirals = np.c_[spiral.real, spiral.imag] + rng.normal(scale=0.02, size=(600, 2)), arm

top, bottom = plt.figure(figsize=(11, 6), layout="constrained").subfigures(2, 1)
axes = top.subplots(1, 4)
for (x, labels), gamma, (before, after) in zip(
    [rings, spirals], [4, 40], [axes[:2], axes[2:]], strict=True
):
    before.scatter(*x.T, c=np.array(["#0072B2", "#E69F00"])[labels], s=8)
    before.set(title="Before", aspect="equal")
    anypca.plot.scores(anypca.fit_kernel(x, 2, gamma=gamma), x, labels, ax=after)
    after.set_title("After")
    after.get_legend().remove()

clean, training = np.split(load_digits().data, [200])
noisy = clean + rng.normal(scale=4, size=clean.shape)
model = anypca.fit_kernel(training, 64)
denoised = model.inverse_transform(model.transform(noisy))
left = np.sum((denoised - clean) ** 2) / np.sum((noisy - clean) ** 2)
print(f"{1 - left:.0%} of the squared error removed")

rows = {"clean": clean, "noisy": noisy, "denoised": denoised}
for ax, (name, images) in zip(bottom.subplots(3, 1), rows.items(), strict=True):
    ax.imshow(np.hstack(images[:12].reshape(-1, 8, 8)), cmap="gray_r", vmin=0, vmax=16)
    ax.set(ylabel=name, xticks=[], yticks=[])
plt.savefig("kernel.png", dpi=90)
