"""Varimax and promax."""

import numpy as np
import pandas as pd
import pytest
from oracle import everyday, planted
from sklearn.datasets import load_iris

import anypca

IRIS = load_iris(as_frame=True).data
X = IRIS.to_numpy()
# From R's varimax(loadings, eps=1e-15) and promax of that, for prcomp(iris[, 1:4], scale.=TRUE).
FROM_R = {
    "varimax": [
        [0.537599, 0.842333, 0.006917],
        [-0.174956, -0.035201, 0.983786],
        [0.784718, 0.541539, -0.278655],
        [0.891593, 0.400266, -0.197917],
    ],
    "promax": [
        [0.121733, 0.031792, 0.906418],
        [0.008783, 1.005671, 0.017604],
        [0.719917, -0.104087, 0.275464],
        [1.043272, 0.062037, -0.026527],
    ],
}
METHODS = pytest.mark.parametrize("method", FROM_R)


@METHODS
def test_loadings_are_those_of_r(lib, method):
    rotation = anypca.fit(lib(X), 3, standardize=True).rotate(method)
    np.testing.assert_allclose(lib.read(rotation.loadings), FROM_R[method], atol=1e-4)
    squares = np.square(FROM_R[method]).sum(0)
    np.testing.assert_allclose(lib.read(rotation.explained_variance), squares, atol=1e-4)


@METHODS
def test_scores_have_unit_variance_and_span_the_same_subspace(lib, method):
    model = anypca.fit(lib(X), 3, standardize=True)
    rotation = model.rotate(method)
    scores = rotation.transform(lib(X))
    covariance = np.cov(lib.read(scores).T)
    lib.assert_close(rotation.correlations, covariance)
    np.testing.assert_allclose(np.diag(covariance), 1, atol=1e-4)
    assert np.allclose(covariance, np.eye(3), atol=1e-4) == (method == "varimax")
    points = lib.read(model.inverse_transform(model.transform(lib(X))))
    lib.assert_close(rotation.inverse_transform(scores), points)


@METHODS
def test_a_perfectly_simple_structure_is_found(method):
    pattern = np.kron(np.diag([1.0, 0.9]), [[1], [-0.5], [0.8]])
    white = planted(100, 2, [1, 1])
    model = anypca.fit(white @ pattern.T, 2)
    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    np.testing.assert_allclose(model.rotate(method).loadings, pattern, atol=1e-9)
    # Tied variances leave the components at any angle to the structure.
    tied = np.kron(np.eye(2), [[1], [-0.5], [0.8]])
    loadings = anypca.fit(white @ turn @ tied.T, 2).rotate(method).loadings
    np.testing.assert_allclose(np.sort(abs(loadings)), np.sort(abs(tied)), atol=1e-9)


def best_angles(loadings):
    """For each pair of columns, the turn that would raise Kaiser's criterion most."""
    rows = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)
    first, second = np.triu_indices(rows.shape[1], 1)
    squares = (rows[:, first] + 1j * rows[:, second]) ** 2
    return np.angle(((squares - squares.mean(0)) ** 2).sum(0)) / 4


@pytest.mark.parametrize(("noise", "k"), [(0.5, 12), (0.05, 7)])
def test_weak_components_reach_the_maximum_with_no_warning(lib, noise, k):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 12)) + noise * rng.normal(size=(600, 12))
    model = anypca.fit(lib(x), k)
    loadings = lib.read(model.rotate("varimax").loadings)
    np.testing.assert_allclose(best_angles(loadings), 0, atol=1e-4)
    assert model.rotate("promax").n_components == k


def test_a_criterion_that_is_flat_gives_no_warning():
    angles = np.arange(5) * np.pi / 5  # Every rotation of these is as simple as any other.
    pattern = np.stack([np.cos(angles), np.sin(angles)])
    model = anypca.fit(planted(100, 2, [1, 1]) @ pattern, 2)
    np.testing.assert_allclose(model.rotate().explained_variance, model.explained_variance)


def test_a_search_that_is_cut_short_warns(monkeypatch):
    monkeypatch.setattr("anypca._model.rotation._MOST_ROUNDS", 1)
    monkeypatch.setattr("anypca._model.rotation._MOST_SWEEPS", 1)
    with pytest.warns(anypca.AccuracyWarning, match="varimax did not converge"):
        anypca.fit(everyday(), 5).rotate()


def test_two_standardised_features_are_rotated():
    loadings = anypca.fit(X[:, 2:], standardize=True).rotate("varimax").loadings
    angle = np.arcsin(np.corrcoef(X[:, 2:].T)[0, 1]) / 2
    np.testing.assert_allclose(np.sort(loadings), [[np.sin(angle), np.cos(angle)]] * 2)


@METHODS
def test_units_constant_columns_and_one_component(method):
    expected = anypca.fit(X, 3).rotate(method).loadings
    for unit in (1e-25, 1e25):
        rotation = anypca.fit((X * unit).astype("f4"), 3).rotate(method)
        np.testing.assert_allclose(rotation.loadings / unit, expected, atol=1e-3)
    padded = anypca.fit(np.insert(X, 1, 0.1, axis=1), 3, solver="svd").rotate(method)
    np.testing.assert_allclose(padded.loadings, np.insert(expected, 1, 0, axis=0), atol=1e-9)
    single = anypca.fit(X, 1)
    np.testing.assert_allclose(single.rotate(method).loadings, single.loadings)


@METHODS
def test_a_stack_is_rotated_problem_by_problem(method):
    stack = np.stack([everyday(seed=0), everyday(seed=1)])
    rotations = anypca.fit(stack, 3, stacked=True).rotate(method)
    expected = anypca.fit(stack[1], 3).rotate(method)
    np.testing.assert_allclose(rotations[1].loadings, expected.loadings, atol=1e-8)
    np.testing.assert_allclose(
        rotations.transform(stack)[1], expected.transform(stack[1]), atol=1e-8
    )


def test_a_rotation_is_labelled_and_saved(tmp_path):
    anypca.save(anypca.fit(IRIS, 3, standardize=True).rotate("promax"), tmp_path / "rotation")
    rotation = anypca.load(tmp_path / "rotation")
    assert isinstance(rotation, anypca.Rotation)
    assert repr(rotation) == "Rotation('promax', 3 components of 4 features, numpy float64)"
    expected = pd.DataFrame(FROM_R["promax"], IRIS.columns.rename("feature"), ["RC1", "RC2", "RC3"])
    pd.testing.assert_frame_equal(rotation.loadings, expected, atol=1e-4)
    scores = rotation.transform(IRIS)
    points = rotation.inverse_transform(scores[["RC3", "RC1", "RC2"]])
    assert points.columns.equals(IRIS.columns)
    np.testing.assert_allclose(points, rotation.inverse_transform(scores.to_numpy()))


def test_what_cannot_be_rotated():
    model = anypca.fit(planted(50, 5, [2, 1]), 3)
    with pytest.raises(ValueError, match="no variance"):
        model.rotate("varimax")
    assert model.truncate(model.components_for(1)).rotate("varimax").n_components == 2
    with pytest.raises(ValueError, match=r"'oblimin'.*'varimax', 'promax'"):
        model.rotate("oblimin")
