"""xarray's labelled arrays."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracle import centred, everyday, reference

import anypca

X = everyday()
VARIANCES, COMPONENTS = reference(X, 4)
SCORES = centred(X) @ COMPONENTS.T
POINTS = SCORES @ COMPONENTS + X.mean(0)
TIME = {"time": pd.date_range("2020", periods=200)}
NAMES = {"component": ["PC1", "PC2", "PC3", "PC4"]}
SPECTRA = xr.DataArray(X, {**TIME, "band": 400 + 12.5 * np.arange(12)})
MAPS = xr.DataArray(X.reshape(200, 3, 4), {**TIME, "lat": [30, 20, 10], "lon": list("wxyz")})
LABELLED_SCORES = xr.DataArray(SCORES, {**TIME, **NAMES})
BACKWARDS = slice(None, None, -1)


def assert_same(actual, expected):
    xr.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("x", "axis"), [(SPECTRA, "band"), (SPECTRA, None), (MAPS, ("lat", "lon"))]
)
def test_results_are_labelled(x, axis, tmp_path):
    anypca.save(anypca.fit(x, 4, feature_axis=axis), tmp_path / "model")
    model, points = anypca.load(tmp_path / "model"), x.copy(data=POINTS.reshape(x.shape))
    assert_same(model.transform(x), LABELLED_SCORES)
    assert_same(model.transform(x[3]), LABELLED_SCORES[3])
    assert_same(model.inverse_transform(LABELLED_SCORES[:, ::-1]), points)
    assert_same(model.remove(x), x - points + x.mean("time"))
    distances = model.hotelling_t2(x)
    assert distances.name == "hotelling_t2"
    assert_same(distances, (LABELLED_SCORES**2 / VARIANCES).sum("component"))
    covariances = xr.dot(x, LABELLED_SCORES, dim="time") / 199
    assert_same(model.loadings, covariances / np.sqrt(VARIANCES))


def test_features_are_found_by_name_and_matched_by_coordinates():
    model = anypca.fit(SPECTRA.T, 4, feature_axis="band")
    assert_same(model.transform(SPECTRA.isel(band=BACKWARDS)), LABELLED_SCORES)
    assert_same(model.transform(SPECTRA.T), LABELLED_SCORES.T)
    assert_same(model.inverse_transform(LABELLED_SCORES), SPECTRA.copy(data=POINTS))
    with pytest.raises(ValueError, match=r"missing band coordinate '400\.0', '412\.5'"):
        model.transform(SPECTRA[:, 2:])
    with pytest.raises(ValueError, match=r"'bnd'.*\('time', 'band'\)"):
        anypca.fit(SPECTRA, feature_axis="bnd")

    model = anypca.fit(MAPS, 4, feature_axis=("lat", "lon"))
    shuffled = MAPS.isel(lat=[1, 2, 0], lon=BACKWARDS).transpose("lon", "time", "lat")
    assert_same(model.transform(shuffled), LABELLED_SCORES)
    np.testing.assert_allclose(model.transform(MAPS.data), SCORES, atol=1e-9)
    flat = MAPS.stack(place=("lon", "lat")).transpose("time", "place")
    flat_model = anypca.fit(flat, 4)
    assert_same(flat_model.transform(flat.isel(place=BACKWARDS)), LABELLED_SCORES)
    assert_same(
        flat_model.loadings.unstack().transpose("lat", "lon", ...).reindex_like(MAPS),
        model.loadings,
    )
    points = flat_model.inverse_transform(LABELLED_SCORES)
    assert_same(points, MAPS.copy(data=POINTS.reshape(MAPS.shape)).stack(place=("lon", "lat")))


def test_batches_and_moments_are_matched():
    axes, first = ("lat", "lon"), MAPS[:90]
    second = MAPS[90:].isel(lat=BACKWARDS).transpose("lon", "lat", "time")
    added = anypca.moments(first, feature_axis=axes) + anypca.moments(second, feature_axis=axes)
    for model in (added.fit(4), anypca.fit_stream([first, second], 4, feature_axis=axes)):
        assert_same(model.transform(MAPS), LABELLED_SCORES)


def test_other_labelled_arguments_are_matched_or_refused():
    center = MAPS[0].isel(lon=BACKWARDS).T
    model = anypca.fit(MAPS, feature_axis=("lat", "lon"), center=center)
    np.testing.assert_allclose(model.mean, X[0])
    weights = xr.DataArray(np.arange(200) % 3, TIME)
    assert anypca.fit(SPECTRA, weights=weights).n_samples == weights.sum()
    with pytest.raises(ValueError, match="another order"):
        anypca.fit(SPECTRA, weights=weights[::-1])


def test_lazy_data_stays_lazy():
    lazy, read = MAPS.chunk(time=50), []

    def watch(block):
        read.append(len(block))
        return block

    lazy = lazy.copy(data=lazy.data.map_blocks(watch, meta=lazy.data._meta))
    with dask.config.set(scheduler="synchronous"):
        model = anypca.fit(lazy, 4, feature_axis=("lat", "lon"))
        assert read == [50] * 4
        scores = model.transform(lazy.isel(lat=BACKWARDS))
        points = model.inverse_transform(scores)
        assert len(read) == 4
        assert_same(points.compute(), MAPS.copy(data=POINTS.reshape(MAPS.shape)))


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match=r"Dataset.*one of its arrays"):
        anypca.fit(SPECTRA.to_dataset(name="radiance"))
