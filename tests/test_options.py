"""The arguments of `fit`."""

import numpy as np
import pytest
from oracle import assert_contract, centred, everyday, planted, reference

import anypca

X = everyday()
PER_FEATURE = np.linspace(0.5, 2, 12).astype(np.float32)


@pytest.mark.parametrize("solver", ["covariance", "svd", "gram"])
@pytest.mark.parametrize(
    "options",
    [
        {"center": False},
        {"center": PER_FEATURE},
        {"standardize": True},
        {"standardize": True, "ddof": 0},
        {"standardize": PER_FEATURE, "center": False},
    ],
    ids=["uncentred", "given-centre", "standardised", "ddof", "given-scale"],
)
def test_centring_and_scaling(lib, solver, options):
    model, scores = anypca.fit_transform(lib(X), 4, solver=solver, **options)
    assert_contract(lib, model, X, **options)
    matrix, divisor = centred(X, **options), 200 - options.get("ddof", 1)
    lib.assert_close(scores, matrix @ lib.read(model.components).T)
    lib.assert_close(model.total_variance, (matrix**2).sum() / divisor)
    lib.assert_close(model.explained_variance, (lib.read(scores) ** 2).sum(0) / divisor)


@pytest.mark.usefixtures("both_routes")
def test_a_constant_column_gets_scale_one(lib):
    x = X.copy()
    x[:, 2] = 77.7
    scale = x.std(0, ddof=1)
    scale[2] = 1
    model = anypca.fit(lib(x), 4, standardize=True)
    lib.assert_close(model.scale, scale)
    lib.assert_close(model.total_variance, 11)


@pytest.mark.x64
@pytest.mark.usefixtures("both_routes")
def test_a_constant_column_of_any_value_gains_no_variance(lib):
    for constant in (4001, 2012, 0.1, 77.7):
        x = np.column_stack([np.full(182, constant), X[:182, :3]])
        model = anypca.fit(lib(x), standardize=True)
        assert lib.read(model.scale)[0] == 1
        assert float(model.total_variance) == pytest.approx(3, rel=1e-5)


@pytest.mark.usefixtures("both_routes")
def test_standardising_columns_of_any_size(lib):
    x = (X * np.logspace(-20, 20, 12)).astype(lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), 4, standardize=True), x, standardize=True)


@pytest.mark.parametrize("solver", ["covariance", "svd", "gram", "randomized"])
def test_weights_repeat_rows_and_zero_hides_anything(lib, solver):
    counts = np.random.default_rng(0).integers(0, 4, 200)
    x = X.copy()
    x[counts == 0] = [np.nan, np.inf, 1e30] * 4
    model = anypca.fit(lib(x), 4, weights=lib(counts, np.int32), standardize=True, solver=solver)
    repeated = np.repeat(X, counts, axis=0)
    variances, components = reference(repeated, 4, standardize=True)
    lib.assert_close(model.explained_variance, variances)
    lib.assert_close(model.components, components)
    lib.assert_close(model.mean, repeated.mean(0))
    assert model.n_samples == counts.sum()


def test_proportions_as_weights(lib):
    shares = np.random.default_rng(0).dirichlet(np.ones(200))
    model = anypca.fit(lib(X), 4, weights=shares.tolist(), ddof=0)
    expected = np.linalg.eigvalsh(np.cov(X.T, aweights=shares, ddof=0))[::-1]
    lib.assert_close(model.explained_variance, expected[:4])


def test_feature_axis_pools_the_others_and_is_remembered(lib):
    images = X.reshape(10, 4, 5, 12).transpose(0, 3, 1, 2)
    model = anypca.fit(lib(images), 4, feature_axis=1)
    scores = centred(X) @ reference(X, 4)[1].T
    lib.assert_close(
        model.transform(lib(images)), scores.reshape(10, 4, 5, 4).transpose(0, 3, 1, 2)
    )
    lib.assert_close(model.transform(lib(X), feature_axis=-1), scores)
    assert model.hotelling_t2(lib(images)).shape == (10, 4, 5)
    assert model.inverse_transform(model.transform(lib(images))).shape == images.shape
    assert model.whitening("pca").transform(lib(images)).shape == (10, 4, 4, 5)


def test_attention_mask_as_weights(lib):
    mask = np.arange(20) < np.arange(10, 20)[:, None]
    model = anypca.fit(lib(X.reshape(10, 20, 12)), 4, feature_axis=-1, weights=lib(mask, bool))
    assert_contract(lib, model, X[mask.ravel()])


@pytest.mark.only("numpy", "torch")
@pytest.mark.single
def test_large_images_are_pooled_in_blocks(lib):
    rng = np.random.default_rng(0)
    images = (
        rng.integers(0, 256, (90, 3, 310, 311), dtype=np.uint8)
        // np.uint8([1, 2, 4])[:, None, None]
    )
    model, scores = anypca.fit_transform(lib(images, np.uint8), 2, feature_axis=1)
    rows = images.transpose(0, 2, 3, 1).reshape(-1, 3)
    lib.assert_close(model.explained_variance, np.linalg.eigvalsh(np.cov(rows.T))[:0:-1])
    expected = (images[47].T - rows.mean(0)) @ lib.read(model.components).T
    lib.assert_close(scores[47], expected.T)


@pytest.mark.parametrize("solver", ["auto", "svd", "gram", "randomized"])
def test_stack_is_its_problems_solved_apart(lib, solver):
    stack = np.stack([everyday(60, 30, seed) * 10.0**seed for seed in range(6)]).reshape(
        2, 3, 60, 30
    )
    model, scores = anypca.fit_transform(lib(stack), 3, stacked=True, solver=solver, tol=1e-6)
    for index in np.ndindex(2, 3):
        variances, components = reference(stack[index], 3)
        where = (*index, ...)
        assert lib.read(model.explained_variance[where]) == pytest.approx(variances, rel=1e-4)
        np.testing.assert_allclose(lib.read(model.components[where]), components, atol=3e-3)
        lib.assert_close(scores[where], centred(stack[index]) @ lib.read(model.components[where]).T)


def test_one_hard_problem_in_a_weighted_stack(lib):
    hard = planted(300, 20, np.geomspace(1, 1e-4 if lib.dtype == np.float32 else 1e-10, 8))
    stack = np.stack([everyday(300, 20), hard, np.full((300, 20), 7.7)]).astype(lib.dtype)
    weights = np.random.default_rng(0).integers(0, 3, (3, 300)).astype(np.float32)
    model = anypca.fit(lib(stack), 8, stacked=True, weights=lib(weights))
    for i in range(3):
        part = type(
            "Part", (), {a: getattr(model, a)[i, ...] for a in ("singular_values", "components")}
        )
        assert_contract(lib, part, stack[i], weights=weights[i])
    lib.assert_close(model.n_samples, weights.sum(1))


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.single
def test_large_stack(lib):
    stack = np.random.default_rng(0).normal(size=(70, 256, 384)) / np.arange(1, 385) ** 0.5
    model = anypca.fit(lib(stack), 3, stacked=True)
    exact = np.linalg.svd(stack - stack.mean(1, keepdims=True), compute_uv=False)
    assert lib.read(model.singular_values) == pytest.approx(exact[:, :3], rel=5e-5)
