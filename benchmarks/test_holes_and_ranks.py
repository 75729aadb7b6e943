"""Missing values, parallel analysis and the truncated SVD, each beside its peer."""

import numpy as np
import pytest
import torch

import anypca
from anypca.bench import Workload
from anypca.bench._reference import worst_error

TABLE = Workload("table", (30_000, 260), 8)
WEIGHT = Workload("weight", (4096, 4096), 32)
HOLES = 0.2
SHUFFLES = 100
TOLERANCE = 1e-4


def with_holes(x, share=HOLES):
    return np.where(np.random.default_rng(0).random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("method", ["anypca", "statsmodels"])
@pytest.mark.parametrize("share_of_rows", [0.25, 1])
def test_em(timed, prepare, share_of_rows, method):
    workload, x, _ = prepare(TABLE)
    x, k = x[: int(share_of_rows * len(x))].astype(float), workload.k
    holed, exact = with_holes(x), anypca.fit(x, k).explained_variance
    if method == "statsmodels":
        peer = pytest.importorskip("statsmodels.multivariate.pca").PCA

    def variances():
        if method == "anypca":
            return anypca.fit(holed, k, missing="em").explained_variance
        return peer(holed, k, standardize=False, missing="fill-em").eigenvals / (len(x) - 1)

    timed(f"a fifth missing, {len(x):,} rows", method, variances, exact)


@pytest.mark.parametrize("method", ["anypca", "copy the complete rows"])
def test_drop(timed, prepare, method):
    workload, x, _ = prepare(TABLE)
    x = with_holes(x, HOLES / x.shape[1])

    def fit():
        if method == "anypca":
            return anypca.fit(x, workload.k, missing="drop")
        return anypca.fit(x[~np.isnan(x).any(axis=1)], workload.k)

    timed("incomplete rows dropped", method, fit, memory=True)


@pytest.mark.parametrize("method", ["anypca", "100 shuffles in NumPy"])
def test_parallel_analysis(timed, prepare, method):
    _, x, _ = prepare(TABLE)
    x = x[: len(x) // 10]

    def spectrum(rows):
        return np.linalg.eigvalsh(np.cov(rows.T))[::-1]

    def count():
        if method == "anypca":
            return anypca.fit(x, "parallel").n_components
        rng = np.random.default_rng(0)
        draws = [spectrum(rng.permuted(x, axis=0)) for _ in range(SHUFFLES)]
        return int(np.argmin(spectrum(x) > np.percentile(draws, 95, axis=0)))

    timed("parallel analysis", method, count)["kept"] = count()


def low_rank_squares(x, k, passes):
    torch.manual_seed(0)
    return torch.svd_lowrank(x, q=min(2 * k, *x.shape), niter=passes)[1][:k] ** 2


@pytest.mark.parametrize("method", ["anypca", "svd_lowrank, tuned"])
def test_svd(timed, prepare, method):
    workload, x, _ = prepare(WEIGHT)
    x, k = torch.from_numpy(x), workload.k
    exact = torch.linalg.eigvalsh(x.double().T @ x.double()).flip(0)[:k].numpy()
    if method == "anypca":
        timed("truncated SVD", method, lambda: anypca.svd(x, k)[1] ** 2, exact)
        return
    # The fewest passes that meet the same tolerance, which a user has no way to know.
    for passes in range(50):
        if worst_error(low_rank_squares(x, k, passes).numpy(), exact) <= TOLERANCE:
            break
    timed("truncated SVD", method, lambda: low_rank_squares(x, k, passes), exact)["passes"] = passes
