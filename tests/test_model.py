"""What a user does with a fit."""

import dataclasses
import pickle

import backends
import numpy as np
import pytest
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
