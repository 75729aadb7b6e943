"""Sparse data gives the fit of the same data made dense."""

import importlib
import tracemalloc

import numpy as np
import pytest
from oracle import assert_contract, centred
from scipy import sparse

import anypca

pytestmark = [
    pytest.mark.only("numpy", "torch", "cupy"),
    pytest.mark.filterwarnings("ignore:Sparse .* is in beta"),
]


def scattered(n=600, d=80):
    rng = np.random.default_rng(0)
    x = rng.normal(1, size=(n, d)) * (rng.random((n, d)) < 0.1) / np.arange(1, d + 1) ** 0.5
    return x.astype(np.float32).astype(float)


def as_sparse(lib, x):
    dense = lib(x)
    if lib.name.startswith("torch"):
        return dense.to_sparse_csr()
    if lib.name == "cupy":
        with dense.device:
            return importlib.import_module("cupyx.scipy.sparse").csr_matrix(dense)
    return sparse.csr_array(dense)


@pytest.mark.parametrize("solver", ["auto", "covariance", "svd", "gram", "randomized"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("shape", [(600, 80), (80, 600)])
def test_each_solver(lib, solver, standardize, shape):
    x = scattered(*shape)
    model, scores = anypca.fit_transform(
        as_sparse(lib, x), 5, solver=solver, standardize=standardize
    )
    assert_contract(lib, model, x, standardize=standardize)
    lib.assert_close(scores, centred(x, standardize=standardize) @ lib.read(model.components).T)


@pytest.mark.parametrize("solver", ["auto", "randomized"])
@pytest.mark.parametrize("holes", [0, 1])
def test_a_nearly_full_column_with_a_large_mean(lib, solver, holes):
    x = scattered(5000)
    x[:, 3] += 1e4
    x[:holes, 3], x[:, 4] = 0, 77.7
    x = x.astype(lib.dtype)
    model, scores = anypca.fit_transform(as_sparse(lib, x), 5, solver=solver)
    assert_contract(lib, model, x)
    lib.assert_close(scores, centred(x) @ lib.read(model.components).T)


def test_weights_streams_and_figures(lib):
    x, weights = scattered(), np.arange(600) % 3.0
    model = anypca.fit(as_sparse(lib, x), 5, weights=weights)
    assert_contract(lib, model, x, weights=weights)
    lib.assert_close(
        model.reconstruction_error(as_sparse(lib, x)), lib.read(model.reconstruction_error(lib(x)))
    )
    assert_contract(lib, anypca.fit_stream([as_sparse(lib, b) for b in np.split(x, [1, 50])], 5), x)


def test_no_entries(lib):
    assert not lib.read(anypca.fit(as_sparse(lib, np.zeros((300, 40))), 2).singular_values).any()


def test_nan_is_located(lib):
    x = scattered()
    x[17, 5] = np.nan
    for call in (anypca.fit, anypca.fit(lib(scattered()), 2).transform):
        with pytest.raises(ValueError, match=r"NaN.*row 17, column 5"):
            call(as_sparse(lib, x))


@pytest.mark.parametrize("form", ["csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_scipy_formats(kind, form):
    x = np.rint(9 * scattered()).astype(np.int8)
    expected = anypca.fit(x, 3).singular_values
    np.testing.assert_allclose(
        anypca.fit(kind(x).asformat(form), 3).singular_values, expected, rtol=1e-4
    )


@pytest.mark.parametrize("form", ["coo", "csc"])
def test_torch_layouts(form):
    import torch

    x = torch.tensor(scattered())
    actual = anypca.fit(getattr(x, f"to_sparse_{form}")(), 3).singular_values
    torch.testing.assert_close(actual, anypca.fit(x, 3).singular_values)


def test_duplicate_entries_are_summed_and_left_alone():
    x = sparse.csr_array(([1.0, 2, 4, 7], [1, 1, 0, 1], [0, 2, 3, 4]), shape=(3, 2))
    np.testing.assert_allclose(
        anypca.fit(x).singular_values, anypca.fit(x.toarray()).singular_values
    )
    assert x.nnz == 4


def test_it_is_never_made_dense():
    x = sparse.random_array((100_000, 40_000), density=2e-5, rng=0, format="csr")
    x.data /= 1 + x.indices
    tracemalloc.start()
    anypca.fit_transform(x, 3, tol=1e-3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200e6
