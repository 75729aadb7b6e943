"""Missing values, against dense Gaussian formulas that share nothing with the k×k ones."""

import pickle

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from oracle import assert_contract, planted
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

import anypca
from anypca._backend import backend_of


def with_holes(x, share=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


FULL = planted(120, 7, [5, 3, 1.2, 1, 0.9, 0.8, 0.7], dtype=np.float32, mean=9).astype(float)
X = with_holes(FULL)
X[5] = np.nan
IS_COMPLETE = ~np.isnan(X).any(axis=1)
WEIGHTS = np.arange(len(X)) % 3


def gaussian(model):
    """The mean and covariance that a model stands for."""
    model = model.to(np.empty(0))
    v, noise = model.components, model.noise_variance
    inner = v.T @ np.diag(model.explained_variance - noise) @ v + noise * np.eye(v.shape[1])
    return model.mean, inner * np.outer(model.scale, model.scale)


def filling(model):
    """The mean and covariance from which a model fills holes."""
    model = model.to(np.empty(0))
    loadings, noise = model.imputer.loadings * model.scale, model.imputer.noise[0] * model.scale
    return model.mean, loadings.T @ loadings + np.diag(noise**2)


def conditioned(x, mean, covariance):
    """The rows with conditional means in their holes, and the sum of conditional covariances."""
    x, doubt = x.copy(), np.zeros_like(covariance)
    for row in x:
        hole = np.isnan(row)
        across = covariance[np.ix_(hole, ~hole)]
        gain = across @ np.linalg.inv(covariance[np.ix_(~hole, ~hole)])
        row[hole] = mean[hole] + gain @ (row - mean)[~hole]
        doubt[np.ix_(hole, hole)] += covariance[np.ix_(hole, hole)] - gain @ across.T
    return x, doubt


def ideal(x, rounds=30):
    """The mean and covariance of the likeliest Gaussian, by plain EM."""
    mean, covariance = np.nanmean(x, axis=0), np.diag(np.nanvar(x, axis=0))
    for _ in range(rounds):
        filled, doubt = conditioned(x, mean, covariance)
        mean, covariance = filled.mean(0), np.cov(filled.T, ddof=0) + doubt / len(x)
    return mean, covariance


def assert_pca_of_expected_covariance(model, x, rtol=1e-4):
    model = model.to(np.empty(0))
    mean, covariance = filling(model)
    filled, doubt = conditioned(x, mean, covariance)
    expected = ((filled - mean).T @ (filled - mean) + doubt) / np.outer(model.scale, model.scale)
    expected /= len(x) - 1
    values, v = np.linalg.eigvalsh(expected)[::-1], model.components
    np.testing.assert_allclose(model.explained_variance, values[: len(v)], rtol=rtol)
    np.testing.assert_allclose(np.diag(v @ expected @ v.T), values[: len(v)], rtol=rtol)
    np.testing.assert_allclose(model.total_variance, values.sum(), rtol=rtol)


def test_em_is_the_pca_of_the_expected_covariance_and_the_model_reads_incomplete_rows(lib):
    model, scores = anypca.fit_transform(lib(X), 2, missing="em", standardize=True)
    assert_pca_of_expected_covariance(model, X)
    np.testing.assert_allclose(lib.read(model.total_variance), X.shape[1], rtol=1e-5)
    mean, covariance = gaussian(model)
    filled = conditioned(X, *filling(model))[0]
    imputed = model.impute(lib(X))
    lib.assert_close(imputed, filled)
    assert (lib.read(imputed)[~np.isnan(X)] == X[~np.isnan(X)]).all()
    np.testing.assert_allclose(lib.read(imputed)[5], mean, rtol=1e-6)
    lib.assert_close(scores, (filled - mean) / lib.read(model.scale) @ lib.read(model.components).T)

    def density(row):
        seen = ~np.isnan(row)
        if not seen.any():
            return 0
        return multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(row[seen])

    lib.assert_close(model.log_likelihood(lib(X)), [density(row) for row in X])


@pytest.mark.parametrize("k", [1, 3, 7])
@pytest.mark.parametrize("center", [True, False, FULL[0]])
def test_em_converges_to_the_tolerance(k, center):
    model = anypca.fit(X, k, missing="em", center=center, tol=1e-9)
    assert_pca_of_expected_covariance(model, X, rtol=1e-9)
    if center is True:
        assert (abs(model.impute(X).mean(0) - model.mean) < 1e-3 * FULL.std(0)).all()
    else:
        np.testing.assert_array_equal(model.mean, center * np.ones(7))


def test_em_iterates_to_the_same_pca_where_there_are_many_features(lib):
    x = with_holes(planted(120, 40, 4 / np.arange(1, 41) ** 0.7) * np.geomspace(1, 100, 40))
    assert_pca_of_expected_covariance(anypca.fit(lib(x), 2, missing="em"), x)


@pytest.mark.parametrize("seed", range(3))
def test_em_on_columns_of_unlike_size_is_near_the_ideal_estimate(seed):
    holed = with_holes(load_wine().data, seed=seed)
    values = np.linalg.eigvalsh(ideal(holed)[1])[::-1]
    model = anypca.fit(holed, 3, missing="em", ddof=0)
    np.testing.assert_allclose(model.explained_variance, values[:3], rtol=0.03)


def test_what_fills_the_holes_does_not_depend_on_the_units_of_the_columns():
    gains = np.geomspace(1e-4, 1e4, 7)
    expected = anypca.fit(X, 2, missing="em", standardize=True).impute(X)
    imputed = anypca.fit(X * gains, 2, missing="em").impute(X * gains)
    np.testing.assert_allclose(imputed / gains, expected, atol=1e-6)


@pytest.mark.parametrize("entries", [1, 2, 5, 10])
def test_a_column_with_few_entries_is_not_filled_wildly(entries):
    x = load_wine().data
    holed = x.copy()
    holed[np.random.default_rng(0).permutation(len(x))[entries:], 0] = np.nan
    errors = (anypca.fit(holed, 3, missing="em").impute(holed) - x)[:, 0]
    assert np.sqrt(np.mean(errors**2)) < 2 * x[:, 0].std()


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("data", ["diabetes", "planted", "wide"])
def test_em_estimates_the_variances_of_the_complete_data(data, standardize):
    x = {
        "diabetes": lambda: load_diabetes().data,
        "planted": lambda: planted(1000, 30, 4 / np.arange(1, 31) ** 0.7),
        "wide": lambda: planted(60, 400, 9 / np.arange(1, 60) ** 0.7),
    }[data]()
    holed = with_holes(x)
    model = anypca.fit(holed, 3, missing="em", standardize=standardize)
    complete = anypca.fit(x, 3, standardize=standardize)
    np.testing.assert_allclose(model.explained_variance, complete.explained_variance, rtol=0.06)

    # The rival refills the holes from a truncated SVD until they settle.
    is_hole = np.isnan(holed)
    rival = np.where(is_hole, np.nanmean(holed, axis=0), x) / model.scale
    for _ in range(30):
        u, s, vh = np.linalg.svd(rival - rival.mean(0), full_matrices=False)
        rival[is_hole] = (rival.mean(0) + u[:, :3] * s[:3] @ vh[:3])[is_hole]
    error = np.linalg.norm((model.impute(holed) - x) / model.scale)
    assert error <= np.linalg.norm(rival - x / model.scale)


def test_em_with_nothing_missing_is_the_ordinary_fit():
    model = anypca.fit(FULL, 2, missing="em")
    np.testing.assert_array_equal(model.components, anypca.fit(FULL, 2).components)
    np.testing.assert_array_equal(model.impute(X), anypca.fit(FULL, 2).impute(X))
    assert np.isfinite(model.transform(X)).all()


@pytest.mark.parametrize("k", [2, 3, 6])
def test_em_recovers_data_of_low_rank(k):
    x = np.column_stack([planted(200, 12, [3, 1]), np.full(200, 0.1)])
    holed = with_holes(x)
    np.testing.assert_allclose(anypca.fit(holed, k, missing="em").impute(holed), x, atol=1e-4)


@pytest.mark.parametrize(("gain", "shift"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_em_is_the_same_in_any_units(gain, shift):
    moved = anypca.fit(X * gain + shift, 2, missing="em").impute(X * gain + shift)
    expected = anypca.fit(X, 2, missing="em").impute(X)
    np.testing.assert_allclose((moved - shift) / gain, expected, atol=1e-5)


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_weights_repeat_rows(missing):
    x = np.where(WEIGHTS[:, None] == 0, np.inf, X)
    options = {"missing": missing, "standardize": True}
    model = anypca.fit(x, 2, weights=WEIGHTS, **options)
    repeated = anypca.fit(np.repeat(X, WEIGHTS, axis=0), 2, **options)
    np.testing.assert_allclose(model.transform(X), repeated.transform(X), atol=1e-8)
    np.testing.assert_allclose(model.explained_variance, repeated.explained_variance)


def test_em_takes_proportions_for_weights():
    model = anypca.fit(X, 2, missing="em", weights=np.full(len(X), 1 / len(X)), ddof=0)
    expected = anypca.fit(X, 2, missing="em", ddof=0)
    np.testing.assert_allclose(model.explained_variance, expected.explained_variance)
    np.testing.assert_allclose(model.impute(X), expected.impute(X))


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_holes_come_in_any_container(missing):
    names = list("abcdefg")
    expected = anypca.fit_transform(X, 2, missing=missing)[1]
    for x in (
        pd.DataFrame(X, columns=names).astype("Float64"),
        pl.DataFrame(X, names).fill_nan(None),
        np.ma.masked_array(FULL, np.isnan(X)),
        da.from_array(X, chunks=(50, 4)),
    ):
        scores = anypca.fit_transform(x, 2, missing=missing)[1]
        np.testing.assert_allclose(np.asarray(scores), expected, atol=1e-8)
    cube = X.reshape(10, 12, 7).transpose(0, 2, 1)
    scores = anypca.fit_transform(cube, 2, missing=missing, feature_axis=1)[1]
    np.testing.assert_allclose(scores.transpose(0, 2, 1).reshape(-1, 2), expected, atol=1e-8)


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_every_map_remembers(missing, tmp_path):
    model = anypca.fit(X, 3, missing=missing)
    filled = model.impute(X)
    for made in (model, model.truncate(2), model.whitening(), model.rotate("promax")):
        expected = made.transform(filled)
        if missing == "drop":
            expected[~IS_COMPLETE] = np.nan
        anypca.save(made, tmp_path / "map")
        copies = [anypca.load(tmp_path / "map"), pickle.loads(pickle.dumps(made))]
        for copy in (made, made.to(np.empty(0, np.float32)), *copies):
            assert copy.missing == missing
            np.testing.assert_allclose(copy.transform(X), expected, atol=1e-4)
    for method in (model.reconstruction_error, model.hotelling_t2, model.remove):
        expected = method(filled)
        if missing == "drop":
            expected[~IS_COMPLETE] = np.nan
        elif method == model.remove:
            expected[np.isnan(X)] = np.nan
        np.testing.assert_allclose(method(X), expected, atol=1e-9)


def test_drop_is_the_fit_of_the_complete_rows(lib):
    model, scores = anypca.fit_transform(lib(X), 2, missing="drop")
    assert_contract(lib, model, X[IS_COMPLETE])
    assert model.n_samples == IS_COMPLETE.sum()
    assert (np.isnan(lib.read(scores)) == ~IS_COMPLETE[:, None]).all()


def test_drop_in_streams_stacks_and_sparse_data():
    expected = anypca.fit(X[IS_COMPLETE], 2).transform(FULL)
    expected[~IS_COMPLETE] = np.nan
    batches = [X[:5], X[5:6], X[6:6], X[6:]]
    for model in (
        anypca.fit_stream(batches, 2, missing="drop"),
        anypca.fit_stream(batches, 2, missing="drop", reread=True, solver="randomized"),
        sum(anypca.moments(batch, missing="drop") for batch in batches).fit(2),
        anypca.fit(np.stack([FULL, X]), 2, missing="drop", stacked=True)[1],
        anypca.fit(scipy.sparse.csr_array(X), 2, missing="drop"),
    ):
        np.testing.assert_allclose(model.transform(X), expected, atol=1e-8)


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_infinity_is_still_an_error(missing):
    model, x = anypca.fit(X, 2, missing=missing), X.copy()
    x[5, 3] = -np.inf
    for call in (lambda x: anypca.fit(x, 2, missing=missing), model.transform, model.impute):
        with pytest.raises(ValueError, match=r"infinity.*row 5, column 3"):
            call(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: anypca.fit(X), "NaN.*missing="),
        (lambda: anypca.fit(FULL).transform(X), "NaN.*missing="),
        (lambda: anypca.fit(X, missing="mean"), "unknown missing"),
        (lambda: anypca.fit(X, 0.9, missing="em"), "needs a count"),
        (lambda: anypca.fit(X[None], 2, missing="em", stacked=True), "stack"),
        (lambda: anypca.fit(scipy.sparse.csr_array(X), 2, missing="em"), "dense"),
        (lambda: anypca.fit_stream([X], 2, missing="em"), "not possible for batches"),
        (lambda: anypca.moments(X, missing="em"), "not possible for batches"),
        (lambda: anypca.fit(X[~IS_COMPLETE], 2, missing="drop"), "leaves fewer"),
        (lambda: anypca.fit(pd.DataFrame(X).assign(age=np.nan), 2, missing="em"), "column 'age'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_gradients_pass_through_holes_but_not_through_em():
    import torch

    x = torch.tensor(X, requires_grad=True)
    with pytest.raises(ValueError, match="differentiated"):
        anypca.fit(x, 2, missing="em")
    model, is_hole = anypca.fit(x.detach(), 2, missing="em"), x[:4].isnan()
    rows = torch.tensor(FULL[:4], requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda rows: model.transform(rows.masked_fill(is_hole, torch.nan)), rows
    )
    anypca.fit(x, 2, missing="drop").explained_variance.sum().backward()
    assert ((x.grad != 0).all(dim=1).numpy() == IS_COMPLETE).all()
    assert x.grad.isfinite().all()


@pytest.mark.only("jax")
def test_drop_and_a_fitted_model_work_under_jit(lib):
    import jax

    model = jax.jit(lambda x: anypca.fit(x, 2, missing="drop"))(lib(X))
    assert_contract(lib, model, X[IS_COMPLETE])
    model = anypca.fit(X, 2, missing="em")
    lib.assert_close(jax.jit(anypca.Model.impute)(model.to(lib(X)), lib(X)), model.impute(X))
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda x: anypca.fit(x, 2, missing="em"))(lib(X))


def test_em_does_not_settle_on_the_traces_of_filled_holes():
    x = load_breast_cancer().data  # Its largest columns nearly agree.
    holed = with_holes(x, seed=0)
    variances = anypca.fit(holed, 5, missing="em", ddof=0).explained_variance
    values = np.linalg.eigvalsh(ideal(holed)[1])[::-1]
    np.testing.assert_allclose(variances, values[:5], rtol=0.06)


@pytest.mark.parametrize("shape", [(40_000, 60), (70, 30_000)])
def test_em_over_many_blocks(shape):
    x = planted(*shape, [9, 5, 0.1, 0.1])
    holed = with_holes(x)
    model = anypca.fit(holed, 2, missing="em")
    np.testing.assert_allclose(model.explained_variance, [81, 25], rtol=1e-3)
    assert np.linalg.norm(model.impute(holed) - x) < 0.01 * np.linalg.norm(x)


@pytest.mark.parametrize("copies", [1, 3000])
def test_a_plot_leaves_out_the_rows_that_were_dropped(copies):
    ax = anypca.plot.scores(anypca.fit(X, 2, missing="drop"), np.tile(X, (copies, 1)))
    ax.figure.canvas.draw()
    if copies == 1:
        assert len(ax.collections[0].get_offsets()) == IS_COMPLETE.sum()
    else:
        assert np.isfinite(ax.images[0].get_extent()).all()
    plt.close(ax.figure)


def test_em_finds_a_column_that_is_the_sum_of_two_others():
    x = planted(200, 6, [3, 2, 1, 0.5, 0.4, 0.3])
    x = np.column_stack([x, x[:, 0] + x[:, 1]])
    variances = anypca.fit(with_holes(x, seed=0), 7, missing="em").explained_variance
    assert variances[-1] < 1e-8 * variances[-2]


@pytest.mark.only("jax", "torch")
@pytest.mark.single
def test_em_in_small_blocks_is_the_same(lib, monkeypatch):
    x = lib(X[:, :5])
    expected = anypca.fit(X[:, :5], 2, missing="em").impute(X[:, :5])
    monkeypatch.setattr(type(backend_of(x)), "block_rows", lambda *_, **__: 32)
    lib.assert_close(anypca.fit(x, 2, missing="em").impute(x), expected, factor=10)


def test_the_methods_of_a_model_with_holes_compile():
    import torch

    x = torch.tensor(X)
    model = anypca.fit(x, 2, missing="em")
    for method in (model.transform, model.impute, model.log_likelihood):
        compiled = torch.compile(method, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), method(x))
