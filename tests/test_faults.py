"""Ordinary inputs that a release has got wrong, each with the right value."""

import os
import threading
import time
import tracemalloc

import backends
import numpy as np
import pytest
from oracle import assert_contract, centred, planted, reference
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from threadpoolctl import threadpool_info, threadpool_limits

import anypca

rng = np.random.default_rng
CANCER = load_breast_cancer().data.astype(np.float32)
MIXED = (rng(0).normal(size=(5000, 4)) * [2e5, 10, 1, 0.05]).astype(np.float32)


def in_two_batches(x, k=None):
    half = x.shape[0] // 2
    return anypca.fit_stream([x[:half, :], x[half:, :]], k)


@pytest.mark.single
@pytest.mark.parametrize("fit", [anypca.fit, in_two_batches])
@pytest.mark.usefixtures("both_routes")
def test_whitening_keeps_small_columns_beside_large_ones(lib, fit):
    model = fit(lib(CANCER))
    assert_contract(lib, model, CANCER)
    white = lib.read(model.whitening("pca").transform(lib(CANCER)))
    np.testing.assert_allclose(white.var(0, ddof=1), 1, rtol=1e-3)


@pytest.mark.single
@pytest.mark.parametrize("fit", [anypca.fit, in_two_batches])
@pytest.mark.usefixtures("both_routes")
def test_distances_and_densities_keep_small_columns_too(lib, fit):
    model, exact = fit(lib(MIXED)), anypca.fit(MIXED.astype(float))
    assert lib.read(model.hotelling_t2(lib(MIXED))).mean() == pytest.approx(4, rel=1e-3)
    lib.assert_close(model.log_likelihood(lib(MIXED)), exact.log_likelihood(MIXED.astype(float)))
    lib.assert_close(
        model.truncate(2).log_likelihood(lib(MIXED)),
        exact.truncate(2).log_likelihood(MIXED.astype(float)),
    )
    assert (
        fit(lib(CANCER), "mle").n_components == anypca.fit(CANCER.astype(float), "mle").n_components
    )


def test_layers_and_estimators_keep_small_columns():
    import torch

    x = torch.from_numpy(CANCER)
    whitening = anypca.torch.BatchWhitening(30, eps=0, momentum=None, affine=False)
    for white in (
        anypca.torch.PCA(30, whiten="pca").fit(x)(x),
        whitening(x),
        whitening.eval()(x),
        anypca.sklearn.PCA(whiten=True).fit_transform(CANCER),
        anypca.sklearn.IncrementalPCA(30, whiten=True).fit_transform(CANCER),
    ):
        np.testing.assert_allclose(np.cov(np.asarray(white).T), np.eye(30), atol=2e-3)


@pytest.mark.single
@pytest.mark.usefixtures("both_routes")
def test_one_large_column_hides_no_variance(lib):
    for seed in range(70, 76):
        x = rng(seed).normal(size=(600, 200)).astype(np.float32)
        x[:, 100] *= 1000
        variances = lib.read(anypca.fit(lib(x), 5).explained_variance)
        assert variances == pytest.approx(reference(x, 5)[0], rel=1e-4)


@pytest.mark.single
@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_a_small_spike_under_two_huge_ones_is_found(lib, solver):
    values = np.r_[1e4, 1e4, 1.2, np.ones(396)]
    x = lib(planted(400, 1200, values, mean=0))
    for seed in range(9):
        model = anypca.fit(x, 3, solver=solver, seed=seed)
        assert lib.read(model.explained_variance)[2] == pytest.approx(1.2**2, rel=0.05)


@pytest.mark.single
@pytest.mark.parametrize("solver", ["auto", "randomized"])
@pytest.mark.parametrize("noise", [1e-3, 3e-4])
@pytest.mark.usefixtures("both_routes")
def test_faint_noise_is_measured(lib, solver, noise):
    r = rng(0)
    x = r.normal(size=(5000, 10)) @ r.normal(size=(10, 200)) + noise * r.normal(size=(5000, 200))
    x = x.astype(np.float32)
    model = anypca.fit(lib(x), 10, solver=solver)
    assert lib.read(model.noise_variance) == pytest.approx(reference(x)[0][10:].mean(), rel=0.01)
    assert np.isfinite(lib.read(model.log_likelihood(lib(x)))).all()


@pytest.mark.usefixtures("both_routes")
def test_scores_of_small_data_are_exact(lib):
    x = planted(512, 384, np.arange(1, 385) ** -0.4, dtype=np.float32)
    scores = anypca.fit_transform(lib(x), 3)[1]
    lib.assert_close(
        scores, centred(x) @ reference(x, 3)[1].T, 1 if lib.dtype == np.float32 else 1e3
    )


@pytest.mark.single
def test_a_fraction_keeps_no_null_component(lib):
    for seed in range(20):
        x = np.tile(rng(seed).normal(size=(300, 5)), 2)
        assert anypca.fit(lib(x), 0.9999999).n_components == 5


@pytest.mark.only("numpy", "torch", "strict", "cupy")
def test_complementary_indicators_get_the_same_signs_from_every_solver(lib):
    flags = rng(0).random((600, 100)) < np.linspace(0.5, 0.02, 100) ** 2
    x = lib(np.hstack([flags, ~flags]))
    exact = lib.read(anypca.fit(x, 10, solver="covariance").components)
    for seed in range(4):
        components = lib.read(anypca.fit(x, 10, solver="randomized", seed=seed).components)
        assert ((components * exact).sum(1) > 0.9).all()


def test_a_fraction_that_needs_too_many_components_is_refused_early(monkeypatch):
    from anypca._data.operator import Centred

    widths, product = [], Centred.product
    monkeypatch.setattr(Centred, "product", lambda x, v: widths.append(len(v)) or product(x, v))
    with pytest.raises(MemoryError, match=r"limit is 16,384.*components"):
        anypca.fit(sparse.random_array((20_000, 20_000), density=2e-4, rng=0), 0.9)
    assert sum(widths) < 1000


def test_a_heavy_dense_row_leaves_a_sparse_matrix_sparse():
    x = sparse.vstack(
        [np.ones((1, 1000)), sparse.random_array((19_999, 1000), density=1e-3, rng=0)]
    )
    weights = np.r_[40_000, np.ones(19_999)]
    tracemalloc.start()
    model = anypca.fit(x.tocsr(), 3, weights=weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # Half of what the dense matrix would take.
    mean = weights @ x / weights.sum()
    scatter = (x.T @ sparse.diags_array(weights) @ x).toarray() - weights.sum() * np.outer(
        mean, mean
    )
    np.testing.assert_allclose(model.singular_values**2, np.linalg.eigvalsh(scatter)[:-4:-1], 1e-8)


def blas_threads():
    return [blas["num_threads"] for blas in threadpool_info() if blas["user_api"] == "blas"]


def fit_in_many_blocks(monkeypatch, before_block):
    from anypca._data import rows

    subtract = rows.subtract
    monkeypatch.setattr(rows, "subtract", lambda *args: before_block() or subtract(*args))
    anypca.fit(np.tile(MIXED, (400, 8)), 2)


def test_an_interrupt_ends_the_threads_and_restores_the_limit(monkeypatch):
    interrupted, later_blocks = threading.Event(), []

    def interrupt():
        if threading.current_thread() is threading.main_thread():
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait(10)
        later_blocks.append(time.sleep(0.02))

    with threadpool_limits(2):
        before = blas_threads(), threading.active_count()
        with pytest.raises(KeyboardInterrupt):
            fit_in_many_blocks(monkeypatch, interrupt)
        assert (blas_threads(), threading.active_count()) == before
    assert len(later_blocks) < 20  # Of over a hundred in that thread's share.


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_fit_has_its_threads_back(monkeypatch):
    codes = []

    def fork_once():
        if codes or threading.current_thread() is not threading.main_thread():
            return
        if not (child := os.fork()):
            os._exit(int(blas_threads() != before))
        codes.append(os.waitpid(child, 0)[1])

    with threadpool_limits(2):
        before = blas_threads()
        fit_in_many_blocks(monkeypatch, fork_once)
    assert codes == [0]


@pytest.mark.parametrize("seed", range(4))
def test_weights_give_sparse_data_no_false_variance(seed):
    r = rng(seed)
    x = (r.normal(size=(300, 2)) @ r.normal(size=(2, 20)) + 5).astype(np.float32)
    x[:, 2], weights = 3.3, r.uniform(0.5, 2, 300)
    assert anypca.fit(sparse.csr_array(x), weights=weights, standardize=True).scale[2] == 1
    total = anypca.moments(sparse.csr_array(x), weights=weights)
    assert total.fit("mle").n_components == total.fit("mle", standardize=True).n_components == 2


@pytest.mark.parametrize(("n", "levels"), [(5000, 3), (30_000, 3), (4000, 10), (500, 30)])
def test_one_hot_columns_have_a_null_direction(lib, n, levels):
    for seed in range(5):
        x = np.eye(levels)[np.random.default_rng(seed).integers(0, levels, n)]
        assert_contract(lib, anypca.fit(lib(x)), x)


@pytest.mark.usefixtures("both_routes")
def test_small_negative_integers_gain_no_variance():
    x = np.random.default_rng(0).integers(-3, 4, (300, 2)) @ [[1, 0, 1], [0, 1, 1]]
    assert_contract(backends.load("numpy", np.float64), anypca.fit(x), x)


@pytest.mark.only("jax")
def test_a_fit_under_the_switches_for_debugging(lib):
    import jax

    x = np.array([[0, 5, 2], [3, 0, 2], [9, 7, 2], [4, 4, 2]])
    for switch in (jax.disable_jit, jax.debug_nans):
        for standardize in (False, True):
            with switch(True):
                model = anypca.fit(lib(x, np.int32), 1, standardize=standardize)
            assert_contract(lib, model, x, standardize=standardize)


def test_a_nan_in_a_large_batch_is_found_at_once(lib):
    good = np.random.default_rng(0).normal(size=(256, 64))
    bad = good.copy()
    bad[5, 3] = np.nan
    with pytest.raises(ValueError, match=r"batch 3.*row 5, column 3") as caught:
        anypca.fit_stream(map(lib, [good, good, good, bad, good]), 2)
    assert caught.value.moments.n_samples == 768


def test_a_stream_of_two_precisions_gains_no_component():
    x = np.round(rng(0).normal(size=(4000, 2)) * 200) @ [[1, 0, 1, 1], [0, 1, -1, 1]]
    assert anypca.fit_stream([x[:1000].astype(np.float32), x[1000:]], "mle").n_components == 2


@pytest.mark.usefixtures("both_routes")
def test_noise_just_above_the_floor_of_a_steep_spectrum():
    r = rng(0)
    x = (r.normal(size=(2000, 3)) * [1e4, 1, 1]) @ r.normal(size=(3, 60))
    x += 1e-9 * r.normal(size=x.shape)
    assert anypca.fit(x, 3).noise_variance == pytest.approx(1e-18, rel=0.02, abs=0)


def test_labels_may_come_with_a_later_batch():
    import pandas as pd

    frame = pd.DataFrame(MIXED, columns=list("abcd"))
    assert anypca.fit_stream([MIXED[:2000], frame[2000:]]).feature_names == tuple("abcd")


def test_a_massive_first_token_costs_no_second_pass(monkeypatch):
    from anypca._data import statistics

    monkeypatch.setattr(statistics, "_carefully", lambda *_: pytest.fail("it was read again"))
    tokens = rng(0).normal(size=(128, 128, 8)).astype(np.float32)
    tokens[:, 0, 3] = 1000
    model = anypca.fit(tokens, 1, feature_axis=-1)
    assert model.explained_variance[0] == pytest.approx(tokens[..., 3].var(dtype=float), rel=1e-3)
