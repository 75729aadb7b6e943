"""CuPy's path, on a stand-in, with the data on a device that is not the current one."""

import sys

import backends
import numpy as np
import pretend_cupy
import pytest
import scipy.sparse
from hard_inputs import HARD
from oracle import assert_contract, centred, everyday, planted, reference

import anypca
from anypca._backend import dispatch

X = everyday()
QUICK = [case for case in HARD if case not in ("million_rows", "pure_noise", "many_ties")]


@pytest.fixture(scope="module", autouse=True)
def _stand_in():
    with pretend_cupy.installed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_finders", {})
        yield


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(pretend_cupy, "STATE", pretend_cupy.State())
    return pretend_cupy.STATE


@pytest.fixture(params=["float32", "tf32", "float64"])
def gpu(request, state):
    state.tf32 = request.param == "tf32"
    yield backends.load("cupy", np.float64 if request.param == "float64" else np.float32)
    assert (state.device, state.linalg) == (0, "ignore")


def sparse_on(gpu, x, form="csr"):
    with gpu(np.zeros(1)).device:
        matrix = scipy.sparse.csr_matrix(x.astype(gpu.dtype)).asformat(form)
        return sys.modules["cupyx.scipy.sparse"].csr_matrix(matrix)


def test_the_stand_in_rounds_products_and_refuses_what_cupy_does(state):
    cupy = sys.modules["cupy"]
    x, state.tf32 = cupy.asarray(X, np.float32), True
    assert 1e-5 < abs(cupy.asnumpy(x @ x.T) - X @ X.T).max() / (X @ X.T).max() < 1e-3
    for call in (lambda: x + X, lambda: np.asarray(x), lambda: cupy.sum(x, where=True)):
        with pytest.raises(TypeError):
            call()
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + x


@pytest.mark.parametrize("case", QUICK)
@pytest.mark.usefixtures("both_routes")
def test_hard_inputs_meet_the_contract(gpu, case):
    x, k = HARD[case](gpu.dtype)
    assert_contract(gpu, anypca.fit(gpu(x), k), x)


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "randomized"])
def test_each_solver_with_weights_and_scaling(gpu, solver):
    x, weights = everyday(300, 80), np.arange(300) % 4
    model = anypca.fit(gpu(x), 4, solver=solver, weights=gpu(weights), standardize=True)
    assert_contract(gpu, model, x, weights=weights, standardize=True)


def test_a_stack_is_solved_by_batched_calls(gpu, state):
    stack = np.random.default_rng(0).normal(size=(40, 100, 140)) / np.arange(1, 141) ** 0.5
    stack = stack.astype(gpu.dtype).astype(float)
    model = anypca.fit(gpu(stack), 3, stacked=True)
    for i in (0, 39):
        assert_contract(gpu, model[i], stack[i])
    assert "solve_triangular" in state.calls
    assert not {"inv", "qr"} & set(state.calls)


@pytest.mark.parametrize("stored", [np.float16, np.int16])
def test_narrow_data(gpu, stored):
    x = (100 * X).astype(stored)
    assert_contract(gpu, anypca.fit(gpu(x, stored), 3), x, np.float32)


def test_streams_and_moments(gpu):
    x, k = HARD["ill_conditioned_tall"](gpu.dtype)
    batches = [gpu(batch) for batch in np.array_split(x, 7)]
    assert_contract(gpu, anypca.fit_stream(batches, k), x)
    assert_contract(gpu, sum(map(anypca.moments, batches)).fit(k), x)
    assert_contract(gpu, anypca.fit_stream(batches, k, reread=True, solver="randomized"), x)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
def test_sparse_data(gpu, solver, form):
    x = everyday(200, 40) * (np.arange(200 * 40).reshape(200, 40) % 7 < 2)
    x[:, 0] = np.float32(1000 + X[:, 0])  # A full column with a large mean.
    model = anypca.fit(sparse_on(gpu, x, form), 3, solver=solver)
    assert_contract(gpu, model, x)
    scores = model.transform(sparse_on(gpu, x, form))
    gpu.assert_close(scores, centred(x) @ gpu.read(model.components).T)


def test_what_a_model_does(gpu):
    x = gpu(X)
    model, scores = anypca.fit_transform(x, 3)
    variances, components = reference(X, 3)
    exact = centred(X) @ components.T
    gpu.assert_close(model.explained_variance, variances)
    gpu.assert_close(model.explained_variance_ratio, variances / X.var(0, ddof=1).sum())
    gpu.assert_close(scores, exact)
    gpu.assert_close(model.inverse_transform(scores), exact @ components + X.mean(0))
    gpu.assert_close(model.remove(x), X - exact @ components)
    gpu.assert_close(model.hotelling_t2(x), (exact**2 / variances).sum(1))
    on_host = anypca.fit(X, 3)
    gpu.assert_close(model.log_likelihood(x), on_host.log_likelihood(X))
    gpu.assert_close(model.rotate("promax").loadings, on_host.rotate("promax").loadings, 10)
    assert "cupy" in repr(model)


def test_every_attribute_is_that_of_a_fit_on_the_host(gpu):
    for fit in (anypca.fit, anypca.fit_kernel, lambda x, k: anypca.fit(x, k).rotate("varimax")):
        found, on_host = fit(gpu(X), 3), fit(X, 3)
        for name in dir(on_host):
            if not name.startswith("_") and isinstance(getattr(on_host, name), np.ndarray):
                values = gpu.to_numpy(getattr(found, name))
                assert values == pytest.approx(getattr(on_host, name), rel=1e-3, abs=1e-3), name


def test_whitening_kernels_and_fractions(gpu):
    white = gpu.read(anypca.whiten(gpu(X)))
    np.testing.assert_allclose(np.cov(white.T), np.eye(12), atol=1e-4)
    gpu.assert_close(anypca.fit_kernel(gpu(X), 3).scores, anypca.fit_kernel(X, 3).scores)
    x = planted(300, 20, [4, 2, 1, 0.1])
    assert anypca.fit(gpu(x), 0.9).components.shape == (2, 20)


def test_tf32_is_noticed_whenever_it_begins(state):
    gpu, x = backends.load("cupy"), everyday(300, 200)
    model = anypca.fit(gpu(x), 5, solver="randomized")
    assert state.rounded_products == 0
    state.tf32 = True
    gpu.assert_close(model.transform(gpu(x)), centred(x) @ gpu.read(model.components).T, 0.1)
    assert state.rounded_products > 0


def test_svd_and_parallel_analysis(gpu):
    u, s, vh = anypca.svd(gpu(X), 12)
    np.testing.assert_allclose(gpu.read(u) * gpu.read(s) @ gpu.read(vh), X, atol=1e-4)
    x = planted(300, 20, [4, 3, *[0.5] * 18])
    assert anypca.fit(gpu(x), "parallel").components.shape == (2, 20)


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_missing_values(gpu, missing):
    x = X.copy()
    x[::9, 3] = np.nan
    model, on_host = (anypca.fit(rows, 2, missing=missing) for rows in (gpu(x), x))
    gpu.assert_close(model.explained_variance, on_host.explained_variance, 10)
    gpu.assert_close(model.impute(gpu(x)), on_host.impute(x), 10)
