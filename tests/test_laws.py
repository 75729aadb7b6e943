"""Properties that hold for any data."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import assert_contract, everyday, planted

import anypca

quick = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
seeds = st.integers(0, 2**16)


@quick
@given(seed=seeds)
def test_scores_are_uncorrelated_and_the_rest_is_the_error(lib, seed):
    x = everyday(seed=seed)
    model, scores = anypca.fit_transform(lib(x), 4)
    lib.assert_close(model.explained_variance, np.diag(np.cov(lib.read(scores).T)))
    assert abs(np.corrcoef(lib.read(scores).T) - np.eye(4)).max() < 1e-4
    lost = np.linalg.eigvalsh(np.cov(x.T))[:-4].sum()
    assert lib.read(model.reconstruction_error(lib(x))).mean() == pytest.approx(
        lost * 199 / 200, rel=1e-5
    )


@quick
@given(seed=seeds, method=st.sampled_from(["pca", "zca"]))
def test_whitened_data_has_identity_covariance(lib, seed, method):
    white = lib.read(anypca.whiten(lib(everyday(seed=seed)), method))
    np.testing.assert_allclose(np.cov(white.T), np.eye(12), atol=1e-4)


@quick
@given(seed=seeds, factor=st.sampled_from([1e-12, 0.3, 1e9]))
def test_moving_the_data_moves_the_fit_with_it(lib, seed, factor):
    rng = np.random.default_rng(seed)
    x, rotation = everyday(seed=seed), np.linalg.qr(rng.normal(size=(12, 12)))[0]
    before = anypca.fit(lib(x), 4)
    after = anypca.fit(lib(factor * (rng.permutation(x) @ rotation + 5)), 4)
    lib.assert_close(after.singular_values, factor * lib.read(before.singular_values), 10)
    overlap = lib.read(before.components) @ rotation @ lib.read(after.components).T
    np.testing.assert_allclose(abs(overlap), np.eye(4), atol=1e-4)


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@settings(quick, max_examples=60)
@given(
    seed=seeds,
    n=st.integers(2, 150),
    d=st.integers(1, 150),
    decades=st.floats(0, 14),
    mean=st.sampled_from([0, 1, 1e4]),
    solver=st.sampled_from(["auto", "svd", "randomized"]),
    data=st.data(),
)
def test_any_shape_and_spectrum_meets_the_contract(lib, seed, n, d, decades, mean, solver, data):
    rank = data.draw(st.integers(1, min(n - 1, d)))
    k = data.draw(st.integers(1, min(n, d)))
    x = planted(n, d, np.logspace(0, -decades, rank), seed, lib.dtype, mean)
    model = anypca.fit(lib(x), k, solver=solver)
    assert model.n_components == k
    assert_contract(lib, model, x)
