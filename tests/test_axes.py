"""Several axes that together are the features."""

import dask.array as da
import numpy as np
import pytest
from oracle import centred, everyday, reference

import anypca

X = everyday()
VARIANCES, COMPONENTS = reference(X)
SCORES = centred(X) @ COMPONENTS[:4].T
POINTS = SCORES @ COMPONENTS[:4] + X.mean(0)
WHITE = centred(X) @ (COMPONENTS.T / np.sqrt(VARIANCES)) @ COMPONENTS
IMAGES = X.reshape(200, 2, 3, 2)


def test_whole_images(lib):
    images = lib(IMAGES)
    model, scores = anypca.fit_transform(images, 4, feature_axis=(1, 2, 3))
    assert model.feature_axis == (1, 2, 3)
    lib.assert_close(model.components, COMPONENTS[:4])
    lib.assert_close(scores, SCORES)
    lib.assert_close(model.inverse_transform(scores), POINTS.reshape(IMAGES.shape))
    lib.assert_close(model.remove(images), (X - POINTS + X.mean(0)).reshape(IMAGES.shape))
    lib.assert_close(model.reconstruction_error(images), ((X - POINTS) ** 2).sum(1))
    lib.assert_close(anypca.whiten(images, feature_axis=(1, 2, 3)), WHITE.reshape(IMAGES.shape))


@pytest.mark.parametrize("hold", [np.asarray, lambda x: da.from_array(x, (5, 2, 10, 2))])
@pytest.mark.parametrize("axes", [(3, 1), [-1, 1], (np.int64(3), -3)])
def test_axes_in_any_place_and_order(hold, axes):
    def laid_out(rows):
        return rows.reshape(10, 20, 3, 4).transpose(0, 3, 1, 2)

    x = hold(laid_out(X))
    model, scores = anypca.fit_transform(x, 4, feature_axis=axes)
    assert type(scores) is type(x)
    np.testing.assert_allclose(scores, SCORES.reshape(10, 20, 4), atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(scores), laid_out(POINTS))
    whitening = anypca.fit(x, feature_axis=axes).whitening()
    np.testing.assert_allclose(whitening.transform(x), laid_out(WHITE), atol=1e-9)
    np.testing.assert_allclose(whitening.inverse_transform(laid_out(WHITE)), laid_out(X))
    np.testing.assert_allclose(model.transform(x[0, :, 0, :]), SCORES[0])
    np.testing.assert_allclose(model.inverse_transform(SCORES[0]), laid_out(POINTS)[0, :, 0, :])


def test_streams_moments_kernels_and_files(tmp_path):
    axes, parts = (1, 2, 3), [IMAGES[:90], IMAGES[90:]]
    anypca.save(sum(anypca.moments(part, feature_axis=axes) for part in parts), tmp_path / "m")
    for model in (
        anypca.fit_stream(parts, 4, feature_axis=axes),
        anypca.fit_stream(parts, 4, feature_axis=axes, reread=True, solver="randomized"),
        anypca.load(tmp_path / "m").fit(4),
        anypca.fit_kernel(IMAGES, 4, kernel="linear", feature_axis=axes),
    ):
        points = model.inverse_transform(model.transform(IMAGES))
        np.testing.assert_allclose(points, POINTS.reshape(IMAGES.shape), atol=1e-6)


def test_weights_and_values_per_feature():
    counts = np.arange(200) % 3
    given = {"center": IMAGES[0], "standardize": IMAGES.std(0, keepdims=True)}
    model = anypca.fit(IMAGES, feature_axis=(1, 2, 3), weights=counts, **given)
    matrix = centred(X, counts, X[0], X.std(0))
    np.testing.assert_allclose(model.singular_values, np.linalg.svd(matrix, compute_uv=False))


def test_the_fitted_axes_can_be_overridden():
    model = anypca.fit(IMAGES, 4, feature_axis=(1, 2, 3))
    last = IMAGES.transpose(0, 2, 3, 1)
    np.testing.assert_allclose(model.transform(last, feature_axis=(3, 1, 2)), SCORES, atol=1e-9)
    np.testing.assert_allclose(model.transform(X, feature_axis=-1), SCORES, atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(SCORES, feature_axis=-1), POINTS)
    points = model.inverse_transform(SCORES, feature_axis=(3, 1, 2))
    np.testing.assert_allclose(points, POINTS.reshape(IMAGES.shape).transpose(0, 2, 3, 1))


def test_features_of_another_shape_are_refused():
    axes, other = (1, 2, 3), X.reshape(200, 3, 2, 2)
    for call in (
        lambda: anypca.fit(IMAGES, feature_axis=axes).transform(other),
        lambda: anypca.fit_stream([IMAGES, other], feature_axis=axes),
        lambda: (
            anypca.moments(IMAGES, feature_axis=axes) + anypca.moments(other, feature_axis=axes)
        ),
    ):
        with pytest.raises(ValueError, match=r"\(3, 2, 2\).*\(2, 3, 2\)"):
            call()
    with pytest.raises(ValueError, match="does not suit"):
        anypca.fit(X, 4).inverse_transform(SCORES, feature_axis=axes)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ((1, -3), "each of them once"),
        ((), "one axis or more"),
        ((1, 4), "not an axis"),
        ("band", "not an axis"),
        ((0, 1, 2, 3), "no axis"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(IMAGES, feature_axis=axes)
