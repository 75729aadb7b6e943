"""Gradients in torch and JAX, against finite differences of an independent float64 PCA."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from array_api_compat import array_namespace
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


@pytest.mark.only("torch")
def test_forward_mode_agrees_with_reverse_mode(lib):
    import torch

    lib.assert_close(
        torch.func.jacfwd(variances)(lib(X)), lib.read(torch.func.jacrev(variances)(lib(X)))
    )


# Weights, centres and scales


def exact_weighted(x, weights):
    """Variances and a direction. A weight may be negative, so that 0 has a central difference."""
    rows = x - weights @ x / weights.sum()
    values, vectors = np.linalg.eigh(rows.T * weights @ rows / (weights.sum() - 1))
    return np.concatenate([values[-1:], values.sum(keepdims=True), with_signs(vectors.T[-1:])[0]])


def weighted_figures(x, weights):
    model = anypca.fit(x, 1, weights=weights)
    figures = [model.explained_variance, model.total_variance[None], model.components[0]]
    return array_namespace(weights).concat(figures)


SOME_ZERO = np.linspace(0.5, 2, 30) * (np.arange(30) % 4 > 0)


def test_a_weight_of_zero_has_the_limit_of_its_derivative(lib):
    assert_gradient(
        lib, lambda w: weighted_figures(lib(X), w), lambda w: exact_weighted(X, w), SOME_ZERO
    )


@pytest.mark.only("torch")
def test_weights_of_sparse_rows(lib):
    x = np.where(probe(X.shape) > 0, X, 0) + 1000 * (np.arange(6) == 2)
    x = lib.read(lib(x))
    sparse = lib(x).to_sparse()
    assert_gradient(
        lib, lambda w: weighted_figures(sparse, w), lambda w: exact_weighted(x, w), SOME_ZERO
    )


@pytest.mark.only("torch")
def test_padding_of_no_weight_is_harmless(lib):
    padded, counts = X.copy(), SOME_ZERO > 0
    padded[0], padded[4, 1], padded[8] = np.nan, np.inf, 1e38
    by_rows, expected = (
        gradient(lib, lambda x: weighted_figures(x, lib(SOME_ZERO)), x) for x in (padded, X)
    )
    lib.assert_close(lib(by_rows), expected)
    by_weights, expected = (
        gradient(lib, lambda w, x=x: weighted_figures(lib(x), w), SOME_ZERO) for x in (padded, X)
    )
    assert np.isfinite(by_weights).all()
    lib.assert_close(lib(by_weights[counts]), expected[counts])


@pytest.mark.only("torch")
def test_a_given_centre_and_scale(lib):
    def exact(options):
        return exact_scores((X - options[0]) / options[1], center=False)

    assert_gradient(
        lib,
        lambda a: anypca.fit_transform(lib(X), 2, center=a[0], standardize=a[1])[1],
        exact,
        np.stack([X[0], np.linspace(1, 2, 6)]),
    )


@pytest.mark.only("torch")
def test_columns_of_very_different_sizes(lib):
    sizes = np.geomspace(1e4, 1e-2, 6)

    def exact(x):
        return np.log(np.linalg.svd(centred(x * sizes), compute_uv=False))

    assert_gradient(lib, lambda x: anypca.fit(x * lib(sizes)).singular_values.log(), exact, X)


@pytest.mark.only("torch")
@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_data_whose_squares_do_not_fit(lib, size, solver):
    def scores(x):
        return anypca.fit_transform(x * size, 2, solver=solver)[1] / size

    assert_gradient(lib, scores, exact_scores, X)


# Second derivatives


def transforms(lib):
    return importlib.import_module("torch.func" if lib.name.startswith("torch") else "jax")


def loss_of(lib, function):
    def loss(x):
        result = function(x)
        return (result * lib(probe(result.shape))).sum()

    return loss


def exact_derivatives(oracle, x, first, second, nudge):
    """The oracle's loss differentiated along one direction, and then along another."""

    def loss(a, b):
        result = oracle(x + nudge * (a * first + b * second))
        return (result * probe(result.shape)).sum()

    ends = np.array([[loss(a, b) for b in (1, -1)] for a in (1, -1)])
    slopes = (ends[0] - ends[1]) / (2 * nudge)
    return slopes.mean(), (slopes[0] - slopes[1]) / (2 * nudge)


def gradient_and_hessian_product(lib, loss, x, direction):
    if lib.name.startswith("torch"):
        import torch

        x = lib(x).requires_grad_()
        (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
        return slope, *torch.autograd.grad(slope, x, lib(direction))
    import jax

    def both(x, direction):
        slope, pull_back = jax.vjp(jax.grad(loss), x)
        return slope, *pull_back(direction)

    return jax.jit(both)(lib(x), lib(direction))


def assert_two_derivatives(lib, function, oracle, x, directions=3, nudge=1e-4):
    second, *firsts = np.random.default_rng(2).normal(size=(1 + directions, *x.shape))
    found = gradient_and_hessian_product(lib, loss_of(lib, function), x, second)
    found = np.stack([lib.read(a).ravel() for a in found])
    tolerance = 1e-3 if lib.dtype == np.float32 else 3e-5
    for first in firsts:
        # The product of an array with a normal direction is about as large as its norm.
        errors = found @ first.ravel() - exact_derivatives(oracle, x, first, second, nudge)
        np.testing.assert_array_less(abs(errors), tolerance * np.linalg.norm(found, axis=1))


def variances(x):
    model = anypca.fit(x, 2)
    return model.explained_variance + 30 * model.explained_variance_ratio + model.noise_variance


def exact_variances(x):
    values = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    return values[:2] + 30 * values[:2] / values.sum() + values[2:].mean()


def exact_kernel_scores(x):
    matrix = np.exp(-cdist(x, x, "sqeuclidean") / x.var(0, ddof=1).sum())
    values, vectors = np.linalg.eigh(centred(centred(matrix).T))
    return with_signs(vectors.T[:-3:-1]).T * np.sqrt(values[:-3:-1])


def test_second_derivatives_of_zca_where_all_variances_tie(lib):
    x = planted(30, 6, np.full(6, 5.0))
    assert_two_derivatives(lib, anypca.whiten, lambda x: exact_zca(x, 0), x)


@pytest.mark.only("torch")
@pytest.mark.parametrize("case", DATA)
def test_second_derivatives_of_zca(lib, case):
    assert_two_derivatives(
        lib, lambda x: anypca.whiten(x, eps=0.1), lambda x: exact_zca(x, 0.1), DATA[case]
    )


@pytest.mark.only("torch")
@pytest.mark.parametrize("case", DATA)
def test_second_derivatives_of_variances_and_scores(lib, case):
    assert_two_derivatives(lib, variances, exact_variances, DATA[case])
    assert_two_derivatives(lib, lambda x: anypca.fit_transform(x, 2)[1], exact_scores, DATA[case])


@pytest.mark.only("torch")
def test_second_derivatives_of_standardised_and_weighted_scores(lib):
    def scores(a):
        model = anypca.fit(a[:, 1:], 2, standardize=True, weights=a[:, 0])
        return model.transform(lib(X))

    def exact(a):
        x, weights = a[:, 1:], a[:, 0]
        mean = weights @ x / weights.sum()
        covariance = (x - mean).T * weights @ (x - mean) / (weights.sum() - 1)
        scale = np.sqrt(np.diag(covariance))
        vectors = np.linalg.eigh(covariance / np.outer(scale, scale))[1]
        return (X - mean) / scale @ with_signs(vectors.T[:-3:-1]).T

    assert_two_derivatives(lib, scores, exact, np.column_stack([np.linspace(0.5, 2, 30), X]))


@pytest.mark.only("torch")
@pytest.mark.parametrize("shape", [(200, 40), (30, 40)])
def test_second_derivatives_of_zca_do_not_feel_small_gaps(lib, shape):
    x = planted(*shape, 10 - 5e-4 * np.arange(min(shape[0] - 1, 40)))
    assert_two_derivatives(
        lib, lambda x: anypca.whiten(x, eps=0.1), lambda x: exact_zca(x, 0.1), x, nudge=3e-4
    )


@pytest.mark.only("torch")
@pytest.mark.parametrize("fit", [lambda x: anypca.fit(x, 3), lambda x: anypca.fit(x).truncate(3)])
def test_second_derivatives_of_a_few_components_whitened_and_coloured(lib, fit):
    def both_ways(x):
        whitening = fit(x).whitening()
        return whitening.transform(lib(X)) + whitening.inverse_transform(lib(X))

    def exact(x):
        values, vectors = (a[..., 3:] for a in np.linalg.eigh(np.cov(x.T)))
        white = (X - x.mean(0)) @ (vectors / np.sqrt(values)) @ vectors.T
        return white + X @ (vectors * np.sqrt(values)) @ vectors.T + x.mean(0)

    assert_two_derivatives(lib, both_ways, exact, planted(30, 6, [9, 6, 6, 3, 1, 1]))


@pytest.mark.only("torch")
@pytest.mark.parametrize("group_size", [None, 3])
def test_a_gradient_penalty_through_batch_whitening(lib, group_size):
    def exact(x):
        return np.hstack([exact_zca(part, 0.1) for part in np.hsplit(x, 6 // (group_size or 6))])

    layer = anypca.torch.BatchWhitening(6, 0.1, group_size=group_size).to(lib(X))
    assert_two_derivatives(lib, layer, exact, X)


@pytest.mark.only("torch")
@pytest.mark.parametrize("x", [DEAD, np.ones((30, 6)), planted(30, 6, [3, 2, 2, 2, 1, 1])])
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_second_derivatives_are_finite_where_there_are_none(lib, x, solver):
    def everything(x):
        model = anypca.fit(x, 2, solver=solver)
        scores = model.whitening("pca").transform(x) + model.singular_values + model.noise_variance
        return scores + anypca.whiten(x)[:, :2] + anypca.fit_kernel(x, 6).scores[:, :2]

    found = gradient_and_hessian_product(lib, loss_of(lib, everything), x, probe(x.shape))
    assert np.isfinite([lib.read(a) for a in found]).all()


def iterated_scores(x):
    return anypca.fit_transform(x, 2, solver="randomized")[1]


@pytest.mark.only("torch")
@pytest.mark.parametrize("function", [anypca.whiten, variances, iterated_scores])
def test_every_pair_of_modes_is_right_or_refused(lib, function):
    import torch

    loss, direction = loss_of(lib, function), probe(X.shape)
    expected = lib.read(gradient_and_hessian_product(lib, loss, X, direction)[1])
    x, direction, func = lib(X), lib(direction), torch.func

    def along(function):
        return lambda x: func.jvp(function, (x,), (direction,))[1]

    lib.assert_close(along(func.grad(loss))(x), expected)
    lib.assert_close(func.grad(along(loss))(x), expected)
    lib.assert_close(torch.autograd.functional.hvp(loss, x, direction)[1], expected)
    plane = torch.stack([direction, x], dim=-1)
    hessian = func.hessian(lambda t: loss(x + plane @ t))(lib(np.zeros(2)))
    lib.assert_close(hessian[0], np.einsum("ij,ijk", expected, lib.read(plane)), 10)
    with pytest.raises(NotImplementedError, match="twice in forward mode"):
        along(along(loss))(x)


@pytest.mark.single
@pytest.mark.parametrize("fit", [anypca.fit, anypca.fit_kernel])
def test_third_derivatives_are_refused(lib, fit):
    func = transforms(lib)
    first = func.grad(lambda t: fit(lib(X) + t * lib(probe(X.shape)), 2).explained_variance.sum())
    for second, third in [(func.jacrev, func.jacfwd), (func.jacfwd, func.jacrev)]:
        function = third(second(first))
        with pytest.raises(NotImplementedError, match="first and second derivatives only"):
            getattr(func, "jit", lambda f: f)(function)(lib(0))  # It raises before compiling.


# A few components of many

TIED_TAIL = planted(200, 150, np.concatenate([[60, 50], np.full(20, 45), np.linspace(40, 1, 128)]))


def test_iterated_scores_with_ties_among_the_discarded(lib):
    assert_two_derivatives(lib, iterated_scores, exact_scores, TIED_TAIL, directions=2, nudge=1e-3)


@pytest.mark.only("torch")
def test_iterated_scores_of_wide_data(lib):
    x = TIED_TAIL[:90]
    assert_two_derivatives(lib, iterated_scores, exact_scores, x, directions=2, nudge=1e-3)


@pytest.mark.only("torch")
def test_iterated_variances_over_a_flat_spectrum(lib):
    x = probe((300, 200))
    left, values, right = np.linalg.svd(centred(x), full_matrices=False)
    expected = 2 / 299 * left[:, :3] * (probe((3,)) * values[:3]) @ right[:3]
    found = gradient(lib, lambda x: anypca.fit(x, 3, solver="randomized").explained_variance, x)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.only("torch")
@pytest.mark.parametrize("n", [30, 420])
def test_second_derivatives_of_kernel_scores(lib, n):
    x = everyday(n, 6)
    assert_two_derivatives(
        lib, lambda x: anypca.fit_kernel(x, 2).scores, exact_kernel_scores, x, directions=1
    )


@pytest.mark.only("torch")
@pytest.mark.single
def test_the_cost_follows_the_components_kept(lib):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def operations(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    x = lib(probe((2300, 2100)) / np.sqrt(np.arange(1, 2101))).requires_grad_()
    plain = operations(lambda: anypca.fit(x.detach(), 6))
    on_variances = operations(lambda: anypca.fit(x, 6).explained_variance.sum().backward())
    on_directions = operations(lambda: torch.sum(anypca.fit(x, 6).components ** 3).backward())
    assert on_variances <= 4 * plain
    assert on_directions <= 8 * plain


@pytest.mark.only("torch")
@pytest.mark.single
def test_no_matrix_limits_the_size(lib):
    import torch

    n = 17_000
    columns = np.random.default_rng(0).permutation(n)
    entries = 1 / np.arange(1, n + 1)
    x = torch.sparse_coo_tensor(np.stack([np.arange(n), columns]), entries, check_invariants=True)
    x = x.to(lib(entries))

    def squares(weights):
        return anypca.fit(x, 2, center=False, weights=weights).singular_values ** 2

    expected = np.pad(probe((2,)) * entries[:2] ** 2, (0, n - 2))
    lib.assert_close(lib(gradient(lib, squares, np.ones(n))), expected)


# Compilers


@pytest.mark.only("torch")
@pytest.mark.single
@pytest.mark.parametrize(
    "function",
    [
        anypca.whiten,
        lambda x: anypca.fit(x, 2).transform(x),
        lambda x: anypca.fit(x).whitening().transform(x),
        lambda x: anypca.fit_transform(x, 0.9)[1],
        lambda x: anypca.fit_kernel(x, 2).scores,
    ],
)
def test_a_fit_is_one_step_under_torch_compile(lib, function):
    import torch

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def loss(x):
        return function(x.tanh()) ** 3

    torch.compiler.reset()
    compiled = torch.compile(loss, backend=backend)
    for x in (X / 10, X[::-1] / 20):
        lib.assert_close(compiled(lib(x).requires_grad_()), lib.read(loss(lib(x))))
        lib.assert_close(lib(gradient(lib, compiled, x)), gradient(lib, loss, x))
    assert 1 <= len(graphs) <= 3


def test_an_eager_gradient_does_not_import_the_compiler():
    code = (
        "import sys, torch, anypca\n"
        "anypca.whiten(torch.randn(30, 6, requires_grad=True)).sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
