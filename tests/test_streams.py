"""Moments and streams give the in-memory fit."""

import functools
import operator
import pickle

import backends
import numpy as np
import pytest
from hard_inputs import HARD
from oracle import assert_contract, everyday, planted, reference

import anypca

X = everyday()
SAME_SHAPE = [case for case, make in HARD.items() if make(np.float32)[0].shape == (3000, 60)]


@pytest.mark.parametrize("case", SAME_SHAPE)
@pytest.mark.parametrize("rows", [50, 1000])
def test_added_moments_meet_the_contract(lib, case, rows):
    x, k = HARD[case](lib.dtype)
    total = anypca.moments()
    for batch in np.split(x, len(x) // rows):
        total += anypca.moments(lib(batch))
    assert_contract(lib, total.fit(k), x)


@pytest.mark.only("numpy", "torch", "strict", "cupy")
@pytest.mark.parametrize("seed", range(4))
def test_a_stream_cut_anywhere_and_added_in_any_order(lib, seed):
    rng = np.random.default_rng(seed)
    batches = [lib(batch) for batch in np.split(X, np.sort([0, 1, 1, *rng.integers(0, 200, 9)]))]
    shuffled = [anypca.moments(batches[i]) for i in rng.permutation(len(batches))]
    variances, components = reference(X, 4)
    for model in (anypca.fit_stream(iter(batches), 4), sum(shuffled).fit(4)):
        lib.assert_close(model.explained_variance, variances)
        lib.assert_close(model.components, components)
        lib.assert_close(model.mean, X.mean(0))
        assert model.n_samples == 200


@pytest.mark.single
@pytest.mark.only("numpy", "strict")
def test_rounding_does_not_build_up_over_many_batches(lib):
    x = planted(6000, 4, [1, 1e-2, 1e-4, 1e-6], dtype=np.float32, mean=1e-2)
    total = functools.reduce(operator.add, (anypca.moments(lib(b)) for b in np.split(x, 1500)))
    assert_contract(lib, total.fit(), x)
    assert len(pickle.dumps(total.to(x))) < 10_000


def test_count_may_pass_two_to_the_31(lib):
    total = anypca.moments(lib(X))
    for _ in range(30):
        total += total
    model = total.fit(4, ddof=0)
    assert model.n_samples == 200 * 2**30
    lib.assert_close(model.explained_variance, reference(X, 4)[0] * 199 / 200)


@pytest.mark.parametrize("solver", ["auto", "svd"])
@pytest.mark.parametrize("options", [{"standardize": True}, {"center": False}])
def test_options(lib, options, solver):
    x = X.copy()
    x[:100, 3], x[:, 4] = 0, 7.7
    batches = [anypca.moments(lib(batch)) for batch in np.split(x, 2)]
    assert_contract(
        lib, sum(batches).fit(4, solver=solver, **options), x.astype(lib.dtype), **options
    )


def test_standardising_a_stream_with_columns_of_any_size(lib):
    x = (X * np.logspace(-28, 5, 12)).astype(lib.dtype)
    model = anypca.fit_stream([lib(x)], 4, standardize=True)
    assert_contract(lib, model, x, standardize=True)


def test_tuples_masks_and_feature_axis(lib):
    tokens, masks = X.reshape(5, 2, 20, 12), np.random.default_rng(0).random((5, 2, 20)) < 0.7
    masks[2] = False
    batches = [(lib(t.swapaxes(1, 2)), lib(m, bool)) for t, m in zip(tokens, masks, strict=True)]
    model = anypca.fit_stream(batches, 4, feature_axis=1, weights=lambda batch: batch[1])
    assert_contract(lib, model, X[masks.ravel()])
    assert model.transform(batches[0][0]).shape == (2, 4, 20)


def test_mean_and_covariance(lib):
    total = anypca.moments(lib(X[:100])) + anypca.moments(lib(X[100:]))
    lib.assert_close(total.mean, X.mean(0))
    lib.assert_close(total.covariance(), np.cov(X.T))


def test_moments_from_another_library_and_precision(lib):
    x = planted(400, 12, np.logspace(0, -3, 12), dtype=np.float32, mean=100)
    total = anypca.moments(lib(x[:40])) + anypca.moments(x[40:].astype(float))
    precision = np.float64 if lib.has_float64 else np.float32
    assert_contract(lib, total.fit(), x, precision, tol=1e-4)
    moved = anypca.moments(x).to(lib(x))
    assert_contract(lib, moved.fit(), x, np.float32)


def test_a_loader_may_reuse_its_buffer():
    def loader(buffer):
        for batch in np.split(X, 10):
            buffer[:] = batch
            yield buffer

    model = anypca.fit_stream(loader(np.empty((20, 12))), 4)
    assert_contract(backends.load("numpy", np.float64), model, X)


@pytest.mark.only("numpy", "torch", "cupy")
def test_a_long_stream_is_reduced_in_groups(lib, monkeypatch):
    monkeypatch.setattr("anypca._fitting.running.GROUP_BYTES", 50_000)
    x, k = HARD["sorted_rows"](lib.dtype)
    assert_contract(lib, anypca.fit_stream(map(lib, np.split(x, 100)), k), x)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.full((100, 12), np.nan), "batch 2: .*NaN.*row 0"),
        (X[:, :1], "batch 2: .*1 features.*12"),
    ],
)
def test_a_bad_batch_is_named_and_loses_nothing(lib, bad, message):
    batches = iter([lib(X[:100]), lib(X[100:]), lib(bad), lib(X)])
    with pytest.raises(ValueError, match=message) as caught:
        anypca.fit_stream(batches, 4)
    assert_contract(lib, caught.value.moments.fit(4), X)
    assert len(list(batches)) == 1


def test_bad_streams():
    with pytest.raises(ValueError, match="no rows"):
        anypca.fit_stream([X[:0]], 2)
    with pytest.raises(ValueError, match="at least 2 rows"):
        anypca.moments(X[:1]).fit()
    with pytest.raises(ValueError, match=r"1 features.*12"):
        anypca.moments(X) + anypca.moments(X[:, :1])
    with pytest.raises(TypeError, match="single array to fit"):
        anypca.fit_stream(X, 2)
    with pytest.raises(TypeError, match="iterated again"):
        anypca.fit_stream(iter([X]), 2, reread=True)


def test_a_smaller_tol_than_the_moments_were_taken_for_warns():
    x = np.random.default_rng(0).normal(size=(200, 12)).astype(np.float32)
    with pytest.warns(anypca.AccuracyWarning, match="same tol"):
        anypca.moments(x).fit(2, tol=1e-6)
    assert anypca.moments(x, tol=1e-6).fit(2, tol=1e-6).n_components == 2


@pytest.mark.single
def test_a_very_wide_stream_needs_reread(lib):
    x = planted(60, 17_000, 1 / np.arange(1, 40), dtype=np.float32, mean=1e3)
    batches = [lib(batch) for batch in np.split(x, 3)]
    with pytest.raises(MemoryError, match=r"17,000 × 17,000.*reread=True"):
        anypca.fit_stream(batches, 3)
    assert_contract(lib, anypca.fit_stream(batches, 3, reread=True), x)


def test_a_broken_promise_to_reread_is_noticed():
    class Shrinking:
        rows = 200

        def __iter__(self):
            self.rows -= 1
            yield X[: self.rows]

    with pytest.raises(ValueError, match="same rows each time"):
        anypca.fit_stream(Shrinking(), 2, reread=True, solver="randomized")


def test_progress_is_silent_off_a_terminal_unless_asked_for(capsys):
    anypca.fit_stream([X], 2)
    assert capsys.readouterr() == ("", "")
    anypca.fit_stream([X], 2, progress=True)
    assert "batch" in capsys.readouterr().err


def test_every_layer_in_one_stream(lib):
    layers = np.stack([everyday(seed=seed) for seed in range(5)])
    mask = np.arange(200) % 7 > 0
    batches = [
        {"hidden": tuple(lib(x[rows]) for x in layers), "mask": lib(mask[rows], bool)}
        for rows in (slice(0, 100), slice(100, 200))
    ]
    options = {"stacked": True, "weights": lambda batch: batch["mask"]}
    models = anypca.fit_stream(batches, 3, select=lambda batch: batch["hidden"], **options)
    total = sum(anypca.moments(b["hidden"], weights=b["mask"], stacked=True) for b in batches)
    for i, x in enumerate(layers):
        assert_contract(lib, models[i], x[mask])
        assert_contract(lib, total.fit(3)[i], x[mask])
        lib.assert_close(total.covariance()[i, ...], np.cov(x[mask].T))
    lib.assert_close(models.n_samples, np.full(5, mask.sum()))


def test_the_layers_of_a_list_pool_their_other_axes():
    layers, mask = (X.reshape(10, 20, 12), 2 * X.reshape(10, 20, 12)), np.eye(10, 20) == 0
    options = {"stacked": True, "feature_axis": -1, "weights": lambda batch: mask}
    models = anypca.fit_stream([layers, layers], 3, **options)
    rows = np.tile(2 * X[mask.ravel()], (2, 1))
    assert_contract(backends.load("numpy", np.float64), models[1], rows)


def test_batches_that_are_ambiguous_point_the_way():
    with pytest.raises(ValueError, match=r"batch 0: .*13 arrays.*select.*stacked=True"):
        anypca.fit_stream([(X,) * 13], 2)
    with pytest.raises(TypeError, match=r"dict with the keys 'x', 'y'.*select"):
        anypca.fit_stream([{"x": X, "y": X[:, 0]}], 2)
    assert len(anypca.fit_stream([(X,) * 13], 2, stacked=True)) == 13
    assert anypca.fit_stream([(X, 2 * X)], 2).total_variance == pytest.approx(
        X.var(0, ddof=1).sum()
    )


@pytest.mark.only("jax")
def test_moments_are_carried_through_scan(lib):
    import jax

    x, k = HARD["ill_conditioned_tall"](lib.dtype)

    @jax.jit
    def gathered(batches):
        def add(total, batch):
            return total + anypca.moments(batch), None

        total = jax.lax.scan(add, anypca.moments(batches[0, :0]), batches)[0]
        return total, total.fit(k)

    total, model = gathered(lib(x.reshape(6, 500, 60)))
    assert jax.tree.structure(total) == jax.tree.structure(
        anypca.moments(lib(X[:3, :1].repeat(60, 1)))
    )
    assert total.n_samples == 3000
    assert_contract(lib, model, x)
    assert_contract(lib, jax.device_put(total, lib(x).device).fit(k), x)


def test_whitening_with_weights(lib):
    mask = np.arange(200) % 3 > 0
    white = anypca.whiten(lib(X), weights=lib(mask, bool))
    lib.assert_close(white, anypca.fit(X[mask]).whitening().transform(X))
