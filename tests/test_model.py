"""What a user does with a fit."""

import dataclasses
import pickle

import backends
import numpy as np
import pytest
from array_api_compat import array_namespace
from oracle import centred, everyday, planted, reference
from scipy import stats

import anypca

X = everyday()
VARIANCES, COMPONENTS = reference(X)
SCORES = centred(X) @ COMPONENTS.T


@pytest.fixture
def model(lib):
    return anypca.fit(lib(X), 4)


def test_attributes(lib, model):
    lib.assert_close(model.mean, X.mean(0))
    lib.assert_close(model.scale, np.ones(12))
    lib.assert_close(model.total_variance, VARIANCES.sum())
    lib.assert_close(model.explained_variance_ratio, VARIANCES[:4] / VARIANCES.sum())
    lib.assert_close(model.loadings, COMPONENTS[:4].T * np.sqrt(VARIANCES[:4]))
    lib.assert_close(model.noise_variance, VARIANCES[4:].mean())
    assert (model.n_components, model.n_features, model.n_samples) == (4, 12, 200)
    assert model.feature_names is None


@pytest.mark.parametrize("shape", [(), (0,), (1,), (200,), (2, 3)])
def test_any_leading_axes(lib, model, shape):
    count = int(np.prod(shape))
    scores = model.transform(lib(X[:count].reshape(*shape, 12)))
    lib.assert_close(scores, SCORES[:count, :4].reshape(*shape, 4))
    points = SCORES[:count, :4] @ COMPONENTS[:4] + X.mean(0)
    lib.assert_close(model.inverse_transform(scores), points.reshape(*shape, 12))


def test_figures_per_row(lib, model):
    lib.assert_close(model.reconstruction_error(lib(X)), (SCORES[:, 4:] ** 2).sum(1))
    lib.assert_close(model.hotelling_t2(lib(X)), (SCORES[:, :4] ** 2 / VARIANCES[:4]).sum(1))


@pytest.mark.parametrize("k", [4, 12])
def test_log_likelihood_is_in_the_units_of_the_input(lib, k):
    variances, components = reference(X, standardize=True)
    variances[k:] = variances[k:].sum() / max(12 - k, 1)
    scale = X.std(0, ddof=1)
    covariance = (components.T * variances) @ components * scale * scale[:, None]
    expected = stats.multivariate_normal(X.mean(0), covariance).logpdf(X)
    lib.assert_close(anypca.fit(lib(X), k, standardize=True).log_likelihood(lib(X)), expected)


def test_null_directions(lib):
    x = lib(planted(200, 12, [3, 2, 1]))
    model = anypca.fit(x, 4)
    assert lib.read(model.hotelling_t2(x)).sum() == pytest.approx(3 * 199, rel=1e-4)
    assert not lib.read(model.whitening("pca").transform(x))[:, 3].any()
    for singular in (model, model.truncate(3)):
        with pytest.raises(ValueError, match="singular"):
            singular.log_likelihood(x)


def test_truncate_gives_the_smaller_fit(lib, model):
    small = model.truncate(2)
    lib.assert_close(small.components, COMPONENTS[:2])
    lib.assert_close(small.noise_variance, VARIANCES[2:].mean())


def test_answers_beyond_the_kept_components_are_refused(lib):
    model = anypca.fit(lib(planted(200, 12, [9, 8, 8, 7, 7, 7, 1, 1, 1, 1, 1, 1])), 4)
    with pytest.raises(ValueError, match="between 1 and the 4"):
        model.truncate(5)
    with pytest.raises(ValueError, match=r"short of 0\.99"):
        model.components_for(0.99)
    with pytest.raises(ValueError, match="beyond the 4"):
        model.elbow()


@pytest.mark.parametrize(("n", "eps"), [(200, 0), (200, 0.1), (8, 0.1)])
def test_zca_is_the_inverse_root_of_the_covariance(lib, n, eps):
    values, vectors = np.linalg.eigh(np.cov(X[:n].T) + eps * np.eye(12))
    whitening = anypca.fit(lib(X[:n])).whitening("zca", eps)
    white = whitening.transform(lib(X))
    lib.assert_close(white, (X - X[:n].mean(0)) @ (vectors / np.sqrt(values)) @ vectors.T)
    lib.assert_close(whitening.inverse_transform(white), X)


@pytest.mark.parametrize("method", ["pca", "zca"])
def test_truncated_whitening(lib, model, method):
    whitening = model.whitening(method, eps=0.5)
    expected = SCORES[:, :4] / np.sqrt(VARIANCES[:4] + 0.5)
    white = whitening.transform(lib(X))
    lib.assert_close(white, expected if method == "pca" else expected @ COMPONENTS[:4])
    lib.assert_close(whitening.inverse_transform(white), SCORES[:, :4] @ COMPONENTS[:4] + X.mean(0))


def test_methods_follow_their_input(lib, model):
    host = backends.load("numpy", np.float32)
    if not lib.name.startswith("strict"):  # Its second device forbids copies to the host.
        host.assert_close(model.transform(host(X)), SCORES[:, :4])
    on_host = anypca.fit(X, 4)
    lib.assert_close(on_host.transform(lib(X)), SCORES[:, :4])
    lib.assert_close(on_host.to(lib(X)).components, COMPONENTS[:4])


def test_narrowing_a_model_keeps_the_digits_of_its_mean():
    x = (X + 1e5).astype(np.float32)
    wide = anypca.fit(x.astype(float), 4)
    np.testing.assert_allclose(wide.to(x).transform(x), wide.transform(x.astype(float)), atol=1e-5)
    assert wide.to(np.zeros(1, np.float16)).mean.dtype == np.float32


@pytest.mark.only("numpy", "torch", "jax", "cupy")
def test_model_is_frozen_and_pickles(lib, model):
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.mean = 0
    copy = pickle.loads(pickle.dumps(model))
    lib.assert_close(copy.transform(lib(X)), SCORES[:, :4])


def test_model_prints_a_short_summary():
    model = anypca.fit(planted(200, 3, [3, 2, 1]), 2)
    assert repr(model) == (
        "Model(2 components of 3 features, 200 samples, 92.9% of variance, "
        f"solver={model.solver!r}, numpy float64)"
    )
    assert str(model.summary()).splitlines() == [
        "component  variance   ratio  cumulative",
        "PC1          9.0000  64.29%      64.29%",
        "PC2          4.0000  28.57%      92.86%",
    ]


def test_remove(lib, model):
    lib.assert_close(model.remove(lib(X)), X - SCORES[:, :4] @ COMPONENTS[:4])
    scale, (_, components) = X.std(0, ddof=1), reference(X, 4, standardize=True)
    expected = X - centred(X) / scale @ components.T @ components * scale
    lib.assert_close(anypca.fit(lib(X), 4, standardize=True).remove(lib(X)), expected)


@pytest.mark.only("torch", "jax")
@pytest.mark.single
def test_remove_rounds_once(lib):
    xp = array_namespace(lib(X))
    half = xp.astype(lib(planted(200, 12, [300, *[1] * 11])), xp.bfloat16)
    x = lib.read(xp.astype(half, xp.float32))
    _, top = reference(x, 1)
    removed = anypca.fit(half, 1).remove(half)
    assert removed.dtype == half.dtype
    actual = lib.read(xp.astype(removed, xp.float32))
    np.testing.assert_allclose(actual, x - centred(x) @ top.T @ top, rtol=2**-8, atol=2e-4)


@pytest.mark.only("torch")
def test_a_detached_model_is_a_constant(lib):
    x = lib(X).requires_grad_()
    model = anypca.fit(x, 4)
    detached = model.detach()
    assert model.components.requires_grad
    assert not detached.whitening().transform(lib(X)).requires_grad
    detached.transform(x).sum().backward()
    lib.assert_close(x.grad, np.tile(COMPONENTS[:4].sum(0), (200, 1)))


def test_the_models_of_a_stack(lib):
    stack, counts = X.reshape(2, 2, 50, 12), np.arange(200).reshape(2, 2, 50) % 3
    models = anypca.fit(lib(stack), 4, stacked=True, weights=lib(counts))
    x = np.repeat(stack[1, 0], counts[1, 0], axis=0)
    variances, components = reference(x, 4)
    assert [len(models), len(models[1:]), len(list(models[0]))] == [2, 1, 2]
    for model in (models[1, 0], models[-1][0], models[:, 0][1]):
        lib.assert_close(model.explained_variance, variances)
        lib.assert_close(model.transform(lib(x)), centred(x) @ components.T)
        assert f"{len(x)} samples" in repr(model)
    with pytest.raises(IndexError):
        models[2]


def test_a_single_model_is_true_and_has_no_items():
    model = anypca.fit(X, 4)
    assert model
    for call in (len, list, lambda model: model[0]):
        with pytest.raises(TypeError, match=r"single problem.*stacked=True"):
            call(model)


def test_to_takes_no_device_or_dtype():
    import torch

    for held in (anypca.fit(X, 4), anypca.moments(X)):
        for like in ("cpu", 0, torch.device("cpu"), torch.float32, np.float32, np.dtype("f4")):
            with pytest.raises(TypeError, match=r"torch\.empty\(0, device='cpu'\)"):
                held.to(like)


def with_column_sizes(lib, x, k=None):
    """The exact fit of float32 data, with the sizes that the contract defines."""
    x = x.astype(np.float32).astype(float)
    exact = anypca.fit(x, k, solver="svd")
    sizes = np.linalg.norm(x, axis=0) / exact.singular_values[0]
    single = anypca.fit(x.astype(np.float32), k)
    facts = {"floor": single.floor, "epsilon": single.epsilon, "column_sizes": sizes}
    return dataclasses.replace(exact, **facts).to(lib(x)), lib(x)


MIXED = np.random.default_rng(0).normal(size=(200, 4)) * [2e7, 10, 1, 0.05]


@pytest.mark.single
@pytest.mark.parametrize("k", [1, 3, 4])
def test_a_small_column_beside_a_large_one_is_not_null(lib, k):
    model, x = with_column_sizes(lib, MIXED, k)
    assert lib.read(model.hotelling_t2(x)).sum() == pytest.approx(k * 199, rel=1e-3)
    white = lib.read(model.whitening("pca").transform(x))
    np.testing.assert_allclose(white.var(0, ddof=1), 1, rtol=1e-3)
    if k == 4:
        model = model.truncate(3)
    assert np.isfinite(lib.read(model.log_likelihood(x))).all()


@pytest.mark.single
def test_the_rounding_of_large_columns_is_null_among_smaller_real_directions(lib):
    x = MIXED.copy()
    x[:, 1] = x[:, 0] / 3
    x[:, 2] *= 30
    # Were the last column correlated with that rounding, its direction would share in it.
    others = np.linalg.qr(centred(x[:, :3].astype(np.float32)))[0]
    x[:, 3] -= others @ (others.T @ x[:, 3])
    model, x = with_column_sizes(lib, x)
    white = lib.read(model.whitening("pca").transform(x))
    np.testing.assert_allclose(white.var(0, ddof=1), [1, 1, 0, 1], atol=1e-2)
    for singular in (model, model.truncate(2)):
        with pytest.raises(ValueError, match="singular"):
            singular.log_likelihood(x)


def test_a_fraction_counts_no_null_component(lib):
    model = anypca.fit(lib(planted(200, 12, [3, 2, 1])), 4)
    assert model.components_for(1) == 3
    # Shares that rounding has left short of the whole.
    short = dataclasses.replace(model, total_norm=model.total_norm * 1.0001)
    assert short.components_for(0.9999999) == 3


@pytest.mark.only("torch")
@pytest.mark.single
def test_methods_compile_as_one_graph(lib):
    import torch

    images = lib(X.reshape(200, 3, 4))
    model = anypca.fit(images, 4, feature_axis=(1, 2))
    whitening = model.whitening("zca", 0.1)

    def results(x):
        return (
            model.inverse_transform(model.transform(x)),
            model.remove(x),
            model.hotelling_t2(x),
            model.reconstruction_error(x),
            model.log_likelihood(x),
            whitening.transform(x),
            whitening.inverse_transform(x),
        )

    compiled = torch.compile(results, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(images), results(images), strict=True):
        lib.assert_close(actual, lib.read(expected))
