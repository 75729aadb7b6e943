"""Gradients in torch and JAX, against finite differences of an independent float64 PCA."""

import importlib

import numpy as np
import pytest
from oracle import centred, everyday, planted, with_signs
from scipy.spatial.distance import cdist

import anypca

pytestmark = pytest.mark.only("torch", "jax")

X = everyday(30, 6)
DEAD = np.hstack([X[:, :4], np.full((30, 2), 2.0)])
DATA = {
    "everyday": X,
    "dead-features": DEAD,
    "wide": X.T.copy(),
    "discarded-ties": planted(30, 6, [4, 3, 1, 1, 1, 1]),
}


def gradient(lib, function, x, compiled=False):
    """The gradient of a fixed random sum of the function's results."""
    if lib.name.startswith("torch"):
        x = lib(x).requires_grad_()
        result = function(x)
        (result * lib(probe(result.shape))).sum().backward()
        return lib.read(x.grad)
    import jax

    def loss(x):
        result = function(x)
        return (result * probe(result.shape).astype(lib.dtype)).sum()

    return lib.read((jax.jit(jax.grad(loss)) if compiled else jax.grad(loss))(lib(x)))


def probe(shape):
    return np.random.default_rng(1).normal(size=tuple(shape))


def assert_gradient(lib, function, oracle, x, compiled=True):
    expected = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = 1e-5
        change = oracle(x + nudge) - oracle(x - nudge)
        expected[index] = (change * probe(change.shape)).sum() / 2e-5
    tolerance = (2e-4 if lib.dtype == np.float32 else 1e-6) * abs(expected).max()
    np.testing.assert_allclose(gradient(lib, function, x, compiled), expected, atol=tolerance)


def exact_scores(x, **options):
    matrix = centred(x, **options)
    return matrix @ with_signs(np.linalg.svd(matrix)[2][:2]).T


def exact_zca(x, eps):
    values, vectors = np.linalg.eigh(np.cov(x.T) + eps * np.eye(x.shape[1]))
    return centred(x) @ (vectors / np.sqrt(values)) @ vectors.T


@pytest.mark.parametrize("case", DATA)
def test_scores(lib, case):
    assert_gradient(
        lib, lambda x: anypca.fit_transform(x, 2)[1], exact_scores, DATA[case], compiled=False
    )


@pytest.mark.x64
@pytest.mark.parametrize("solver", ["covariance", "svd", "gram", "randomized"])
def test_every_solver(lib, solver):
    assert_gradient(lib, lambda x: anypca.fit_transform(x, 2, solver=solver)[1], exact_scores, X)


def test_standardised_variances_and_ratios(lib):
    def figures(x):
        model = anypca.fit(x, 2, standardize=True)
        return model.explained_variance + 3 * model.explained_variance_ratio + model.noise_variance

    def exact(x):
        values = np.linalg.eigvalsh(np.corrcoef(x.T))[::-1]
        return values[:2] + 3 * values[:2] / 6 + values[2:].mean()

    assert_gradient(lib, figures, exact, X)


def test_weights(lib):
    def exact(weights):
        values = np.linalg.svd(centred(X, weights), compute_uv=False)
        return values[:2] ** 2 / (weights.sum() - 1)

    weights = np.linspace(0.5, 2, 30)
    assert_gradient(
        lib, lambda w: anypca.fit(lib(X), 2, weights=w).explained_variance, exact, weights
    )


def test_stack(lib):
    assert_gradient(
        lib,
        lambda x: anypca.fit_transform(x, 2, stacked=True)[1],
        lambda x: np.stack([exact_scores(problem) for problem in x]),
        X.reshape(2, 15, 6),
    )


@pytest.mark.parametrize(
    ("x", "eps"),
    [(X, 0), (planted(30, 6, np.ones(6)), 0), (DEAD, 0.1), (X.T.copy(), 0.1)],
    ids=["everyday", "all-tied", "dead-features", "wide"],
)
def test_zca_with_any_ties(lib, x, eps):
    assert_gradient(lib, lambda x: anypca.whiten(x, eps=eps), lambda x: exact_zca(x, eps), x)


@pytest.mark.parametrize("x", [DEAD, np.ones((30, 6)), planted(30, 6, np.ones(6))])
def test_gradients_are_finite_where_there_is_no_derivative(lib, x):
    def everything(x):
        model = anypca.fit(x, standardize=True)
        white = model.whitening("pca").transform(x) + model.transform(x) + model.singular_values
        return white + anypca.fit_kernel(x, 6).scores

    assert np.isfinite(gradient(lib, everything, x)).all()


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_kernel_scores(lib, kernel):
    def exact(x):
        if kernel == "rbf":
            matrix = np.exp(-cdist(x, x, "sqeuclidean") / x.var(0, ddof=1).sum())
        else:
            matrix = (x @ x.T / (x**2).sum(1).mean() + 1) ** 3
        values, vectors = np.linalg.eigh(centred(centred(matrix).T))
        return 2 * with_signs(vectors.T[:-3:-1]).T * np.sqrt(values[:-3:-1])

    def scores(x):
        model = anypca.fit_kernel(x, 2, kernel=kernel)
        return model.scores + model.transform(x)

    assert_gradient(lib, scores, exact, X)


def test_kernel_gamma(lib):
    def exact(gamma):
        matrix = np.exp(-gamma[0] * cdist(X, X, "sqeuclidean"))
        return np.linalg.eigvalsh(centred(centred(matrix).T))[:-3:-1] / 29

    assert_gradient(
        lib,
        lambda g: anypca.fit_kernel(lib(X), 2, gamma=g[0]).explained_variance,
        exact,
        np.array([0.1]),
    )


@pytest.mark.only("torch")
def test_fraction_and_data_of_many_blocks(lib):
    import torch

    x = lib(everyday(120_000, 40) * np.geomspace(1, 0.01, 40)).requires_grad_()
    model = anypca.fit(x, 0.8)
    exact = torch.linalg.eigvalsh(torch.cov(x.double().T))[-model.n_components :]
    (actual,), (expected,) = (
        torch.autograd.grad(v.sum(), x) for v in (model.explained_variance, exact)
    )
    lib.assert_close(actual, lib.read(expected))


@pytest.mark.only("torch")
def test_no_graph_is_built_where_none_is_wanted(lib):
    import torch

    x = lib(X).requires_grad_()
    assert not anypca.moments(x).fit(2).components.requires_grad
    with torch.no_grad():
        assert anypca.fit(x, 2).ties is None


@pytest.mark.single
@pytest.mark.parametrize("fit", [anypca.fit, anypca.fit_kernel])
def test_second_derivatives_are_refused(lib, fit):
    transforms = importlib.import_module("torch.func" if lib.name.startswith("torch") else "jax")
    first = transforms.grad(lambda x: fit(x, 2).explained_variance.sum())
    for second in (transforms.jacrev, transforms.jacfwd):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            second(first)(lib(X))


@pytest.mark.only("torch")
def test_forward_mode_agrees_with_reverse_mode(lib):
    import torch

    def variances(x):
        return anypca.fit(x, 2).explained_variance

    lib.assert_close(
        torch.func.jacfwd(variances)(lib(X)), lib.read(torch.func.jacrev(variances)(lib(X)))
    )
