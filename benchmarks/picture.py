"""Draw error against time on a language model's hidden states: `picture.py out.png`."""

import functools
import statistics
import sys
import time
import timeit

import numpy as np
import real_data
import torch
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

import anypca

K, REPEATS = 64, 7
PAUSE = 0.3  # A library's threads spin for a while after a call, and would slow the next one.
LOWRANK_SETTINGS = [(K, 2), (2 * K, 2), (2 * K, 4), (2 * K, 8)]


def lowrank(x, q, niter):
    return torch.pca_lowrank(x, q, niter=niter)[1][:K] ** 2 / (len(x) - 1)


def main(path):
    x = np.array(real_data.load("gpt2-hidden"))
    tensor = torch.from_numpy(x)
    exact = np.linalg.eigvalsh(np.cov(x.T))[::-1][:K]
    families = {
        "anypca": {
            "NumPy": lambda: anypca.fit(x, K).explained_variance,
            "torch": lambda: anypca.fit(tensor, K).explained_variance,
        },
        "scikit-learn": {"default": lambda: PCA(K).fit(x).explained_variance_},
        "torch.pca_lowrank": {
            f"q={q}, niter={niter}": functools.partial(lowrank, tensor, q, niter)
            for q, niter in LOWRANK_SETTINGS
        },
    }
    torch.manual_seed(0)
    ax = Figure(layout="constrained").subplots()
    for family, calls in families.items():
        points = []
        for name, call in calls.items():
            time.sleep(PAUSE)
            error = np.max(abs(np.asarray(call()) / exact - 1))
            seconds = statistics.median(timeit.repeat(call, number=1, repeat=REPEATS))
            points.append((seconds, error))
            ax.annotate(name, points[-1], (6, 4), textcoords="offset points", fontsize="small")
        ax.plot(*np.transpose(points), "o", label=family)
    ax.set(yscale="log", xlabel="Time (s)", ylabel="Worst relative error in a variance")
    ax.set_title(f"distilgpt2's hidden states, {len(x):,} × {x.shape[1]}, {K} components")
    ax.margins(x=0.2)
    ax.set_xlim(left=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    ax.figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(sys.argv[1])
