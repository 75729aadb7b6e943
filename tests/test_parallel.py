"""Horn's parallel analysis."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_wine

import anypca


def factors_and_noise(n, d, k):
    rng = np.random.default_rng(0)
    loadings = np.linalg.qr(rng.normal(size=(d, k)))[0].T * np.sqrt(d / k)
    return rng.normal(size=(n, k)) @ loadings + 0.5 * rng.normal(size=(n, d))


X = factors_and_noise(150, 20, 3)


def test_it_keeps_the_planted_factors(lib):
    model = anypca.fit(lib(X), "parallel")
    lib.assert_close(model.components, anypca.fit(X, 3).components)


@pytest.mark.parametrize(("n", "d", "k"), [(50, 600, 4), (1500, 130, 40), (200, 10, 1)])
def test_any_shape(n, d, k):
    assert anypca.fit(factors_and_noise(n, d, k), "parallel", standardize=True).n_components == k


def test_noise_keeps_one_component():
    noise = np.random.default_rng(0).normal(size=(100, 8))
    for x in (noise, noise[:, :1], 0 * noise):
        assert anypca.fit(x, "parallel").n_components == 1


def test_it_agrees_with_the_textbook_on_real_data():
    x, rng = load_wine().data, np.random.default_rng(1)
    real, *draws = (
        np.linalg.eigvalsh(np.corrcoef(rows.T))[::-1]
        for rows in [x, *(rng.permuted(x, axis=0) for _ in range(300))]
    )
    expected = np.argmin(real > np.percentile(draws, 95, axis=0))
    assert anypca.fit(x, "parallel", standardize=True).n_components == expected == 3


def test_rows_that_are_left_out_are_not_shuffled_in():
    x = np.concatenate([X, np.full((50, 20), np.nan)])
    assert anypca.fit(x, "parallel", missing="drop").n_components == 3
    assert anypca.fit(x, "parallel", weights=np.arange(200) < 150).n_components == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda: anypca.fit_stream([X], "parallel"),
        lambda: anypca.moments(X).fit("parallel"),
        lambda: anypca.fit_kernel(X, "parallel"),
        lambda: anypca.fit(X[None], "parallel", stacked=True),
        lambda: anypca.fit(scipy.sparse.csr_array(X), "parallel"),
        lambda: anypca.fit(da.from_array(X), "parallel"),
        lambda: anypca.fit(X, "parallel", weights=np.arange(150)),
        lambda: anypca.fit(X, "parallel", center=False),
        lambda: anypca.fit(X, "parallel", missing="em"),
    ],
)
def test_what_cannot_be_shuffled_is_refused_by_name(call):
    with pytest.raises(ValueError, match="'parallel'"):
        call()
