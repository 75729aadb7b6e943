"""The accuracy contract, on the inputs that make it hard."""

import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hard_inputs import HARD
from oracle import assert_contract, everyday, planted, reference

import anypca

SOLVERS = ["auto", "covariance", "svd", "gram", "randomized"]


@pytest.mark.x64
@pytest.mark.parametrize("case", HARD)
@pytest.mark.usefixtures("both_routes")
def test_default_fit_meets_the_contract(lib, case):
    x, k = HARD[case](lib.dtype)
    model = anypca.fit(lib(x), k)
    assert_contract(lib, model, x)
    assert model.solver in SOLVERS[1:]
    assert np.isfinite(lib.read(model.explained_variance_ratio)).all()


@pytest.mark.parametrize("case", [case for case in HARD if case not in ("two_rows", "one_column")])
@pytest.mark.parametrize("solver", ["squared", "svd", "randomized"])
def test_named_solver_meets_the_contract_or_warns(lib, solver, case):
    x, k = HARD[case](lib.dtype)
    if lib.name.startswith("jax") and (x.shape, k) != ((3000, 60), 10):
        pytest.skip("each shape is compiled anew, and the other backends cover this one")
    if solver == "squared":
        solver = "covariance" if x.shape[0] > x.shape[1] else "gram"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", anypca.AccuracyWarning)
        model = anypca.fit(lib(x), k, solver=solver)
    assert model.solver == solver
    if caught:
        assert solver in ("covariance", "gram")
        assert caught[0].filename == __file__
    else:
        assert_contract(lib, model, x)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(200, 12), (12, 200)])
def test_solvers_agree_with_signs(lib, solver, shape):
    x = everyday(*shape)
    model = anypca.fit(lib(x), 4, solver=solver)
    variances, components = reference(x, 4)
    lib.assert_close(model.explained_variance, variances)
    lib.assert_close(model.components, components)


@pytest.mark.parametrize("solver", SOLVERS)
def test_fraction_gives_the_fewest_components(lib, solver):
    x = planted(400, 300, 1 / np.arange(1, 301) ** 0.6, dtype=lib.dtype)
    variances, _ = reference(x)
    model = anypca.fit(lib(x), 0.85, solver=solver)
    assert model.n_components == np.searchsorted(np.cumsum(variances) / variances.sum(), 0.85) + 1
    assert_contract(lib, model, x)


@pytest.mark.parametrize(
    ("n", "d", "varying", "k"),
    [(90, 1500, 3, 90), (90, 1500, 45, 90), (90, 1500, 89, 90), (2300, 1900, 3, 8)],
)
def test_directions_in_empty_columns_have_no_variance(lib, n, d, varying, k):
    if lib.name.startswith("jax") and varying != 45:
        pytest.skip("each shape is compiled anew, and the other backends cover this one")
    rng = np.random.default_rng(0)
    x, places = np.zeros((n, d), lib.dtype), rng.permutation(d)[:varying]
    x[:, places] = rng.normal(size=(n, varying))
    model = anypca.fit(lib(x), k)
    assert_contract(lib, model, x)
    assert not lib.read(model.whitening("pca").transform(lib(x)))[:, varying:].any()


@pytest.mark.usefixtures("both_routes")
def test_two_rows_have_one_direction(lib):
    # The oracle's own SVD of equal columns is further than the floor from this zero.
    x = np.outer([0.3, -1.1], np.ones(700)).astype(lib.dtype)
    model = anypca.fit(lib(x))
    gap = x[0].astype(np.longdouble) - x[1]
    floor = 32 * np.finfo(lib.dtype).eps * np.linalg.norm(gap) / np.sqrt(2)
    assert lib.read(model.singular_values)[1] <= floor
    assert abs(gap @ lib.read(model.components)[1]) / np.sqrt(2) <= floor


def test_squaring_solver_warns_when_it_falls_short(lib):
    x, k = HARD["ill_conditioned_tall"](lib.dtype)
    with pytest.warns(anypca.AccuracyWarning, match="covariance"):
        anypca.fit(lib(x), k, solver="covariance")


def test_a_few_large_columns_need_no_refinement(lib):
    if not lib.has_float64:
        pytest.skip("a float32 eigh cannot resolve them")
    x, k = HARD["outlier_columns"](lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), k, solver="covariance"), x)


def test_tol_is_met_and_sharpens_directions(lib):
    x, k = HARD["pure_noise"](lib.dtype)
    exact = reference(x, k)[1]
    misses = []
    for tol in (1e-2, 1e-5):
        model = anypca.fit(lib(x), k, solver="randomized", tol=tol)
        assert_contract(lib, model, x, tol=tol)
        components = lib.read(model.components)
        misses.append(np.linalg.norm(components - components @ exact.T @ exact))
    assert misses[1] < misses[0] / 5


def test_identical_rows_give_exact_zeros(lib):
    x, k = HARD["identical_rows"](lib.dtype)
    model = anypca.fit(lib(x), k)
    for result in (model.singular_values, model.explained_variance_ratio, model.transform(lib(x))):
        assert not lib.read(result).any()


def test_scores_keep_their_digits_far_from_the_origin(lib):
    x, k = HARD["large_mean"](lib.dtype)
    model = anypca.fit(lib(x), k)
    shifted = x.astype(np.longdouble) - x[0]
    expected = (shifted - shifted.mean(0)) @ lib.read(model.components).T
    lib.assert_close(model.transform(lib(x)), expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_signs_of_two_standardised_columns_do_not_flip(lib, solver):
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(50, 2)) @ [[2, 1], [0, 1]]
        model = anypca.fit(lib(x), standardize=True, solver=solver)
        lib.assert_close(model.components, np.array([[1, 1], [1, -1]]) / np.sqrt(2))


def test_same_call_gives_the_same_result_and_leaves_random_state(lib):
    x, k = HARD["pure_noise"](lib.dtype)
    before = pickle.dumps((np.random.get_state(), random.getstate())), torch.get_rng_state()
    first, second = (anypca.fit(lib(x), k, solver="randomized") for _ in range(2))
    np.testing.assert_array_equal(lib.read(first.components), lib.read(second.components))
    assert pickle.dumps((np.random.get_state(), random.getstate())) == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize(
    ("shape", "k"), [((9000, 600), 20), ((300, 20_000), 5), ((1300, 1200), 8), ((70_000, 80), 80)]
)
def test_data_of_many_blocks(lib, shape, k):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=shape) / np.arange(1, shape[1] + 1) ** 0.7 + 0.05).astype(lib.dtype)
    model, scores = anypca.fit_transform(lib(x), k)
    assert_contract(lib, model, x)
    lib.assert_close(scores, (x - x.mean(0, dtype=float)) @ lib.read(model.components).T)


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@pytest.mark.parametrize("rank", [36, 45, 60])
@pytest.mark.parametrize("decades", [3, 5, 7])
def test_iterating_on_a_steep_spectrum_whose_rank_is_just_above_k(lib, rank, decades):
    x = planted(500, 300, np.logspace(0, -decades, rank), rank, lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), 30, solver="randomized"), x)


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@pytest.mark.parametrize("tol", [1e-2, 1e-4])
def test_iterating_finds_a_variance_just_above_a_flat_spectrum(lib, tol):
    x = np.linalg.qr(np.random.default_rng(0).normal(size=(900, 700)))[0].T
    x[:3] *= 1 + 1.5 * tol
    assert_contract(lib, anypca.fit(lib(x), 1, solver="randomized", tol=tol), x, tol=tol)


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@pytest.mark.parametrize("seed", range(3))
def test_iterating_gives_a_null_last_component_for_few_rows(lib, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(40, 90)) * 10 ** rng.uniform(-3, 3, 90)).astype(lib.dtype)
    assert_contract(lib, anypca.fit_stream([lib(x)], solver="randomized", reread=True), x)


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("solver", ["covariance", "randomized"])
@pytest.mark.parametrize("width", [1e-6, 1e-3, 0.9])
def test_a_cluster_of_variances_across_the_last_kept(lib, solver, width):
    values = 1 / np.sqrt(np.arange(1, 601))
    values[35:100] = values[35] * (1 - width * np.linspace(0, 1, 65))
    x = planted(700, 600, values, dtype=lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), 50, solver=solver), x)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize(("first", "copies"), [(0, 17), (5, 30), (33, 17), (45, 60)])
@pytest.mark.parametrize("rank", [40, 520])
def test_iterating_finds_more_copies_of_a_variance_than_a_block_has_rows(lib, first, copies, rank):
    values = 1 / np.sqrt(np.arange(1, 521))
    values[first : first + copies] = values[first]
    x = planted(600, 520, values[:rank], dtype=lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), 50, solver="randomized"), x)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize(
    "case", [case for case, make in HARD.items() if make(np.float32)[0].shape == (3000, 60)]
)
def test_hard_inputs_of_many_blocks(lib, case):
    """Repeating the rows 24 times is weighting them by 24, which keeps the oracle small."""
    x, k = HARD[case](lib.dtype)
    for solver in ("auto", "randomized"):
        model = anypca.fit(lib(np.repeat(x, 24, axis=0)), k, solver=solver)
        assert_contract(lib, model, x, weights=np.full(3000, 24))


@pytest.mark.only("numpy", "torch")
def test_a_sample_of_the_rows_may_mislead(lib):
    x = everyday(1024 * 80, 60)
    x[::80] += 1000
    x = x.astype(lib.dtype)
    assert_contract(lib, anypca.fit(lib(x), 10), x)
