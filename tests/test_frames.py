"""pandas, polars and Arrow."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from oracle import everyday

import anypca
from anypca.sklearn import PCA, IncrementalPCA, KernelPCA

X = everyday(200, 4)
NAMES = ["height", "<b>weight</b>", "$cost$", "age"]
SCORES = anypca.fit_transform(X, 2)[1]


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def make(request):
    return request.param


@pytest.fixture
def frame(make):
    return make(dict(zip(NAMES, X.T, strict=True)))


def test_a_frame_in_gives_a_frame_out(frame):
    model, scores = anypca.fit_transform(frame, 2)
    assert model.feature_names == tuple(NAMES)
    assert (type(scores), list(scores.columns)) == (type(frame), ["PC1", "PC2"])
    np.testing.assert_allclose(scores.to_numpy(), SCORES, atol=1e-12)
    points = model.inverse_transform(scores[["PC2", "PC1"]])
    assert list(points.columns) == NAMES
    np.testing.assert_allclose(points.to_numpy(), model.inverse_transform(SCORES))
    assert list(anypca.whiten(frame).columns) == NAMES
    assert model.hotelling_t2(frame).name == "hotelling_t2"


def test_columns_are_matched_by_name(make, frame):
    other = make({"id": ["a"] * 200, **{name: frame[name] for name in reversed(NAMES)}})
    np.testing.assert_allclose(anypca.fit(frame, 2).transform(other).to_numpy(), SCORES, atol=1e-12)
    kernel = anypca.fit_kernel(frame, 2)
    np.testing.assert_allclose(kernel.transform(other).to_numpy(), kernel.scores, atol=1e-12)
    first, second = frame[:90], frame[90:][NAMES[::-1]]
    added = anypca.moments(first) + anypca.moments(second)
    for model in (added.fit(2), anypca.fit_stream([first, second], 2)):
        assert model.feature_names == tuple(NAMES)
        np.testing.assert_allclose(model.transform(X), SCORES, atol=1e-8)


def test_the_index_is_kept_and_a_row_is_matched_by_its_labels():
    frame = pd.DataFrame(X, columns=[3, 2, 1, 0], index=pd.date_range("2020", periods=200))
    model, scores = anypca.fit_transform(frame, 2)
    assert scores.index.equals(frame.index)
    np.testing.assert_allclose(model.transform(frame.iloc[7].sort_index()), SCORES[7])
    shifted = anypca.fit(frame, 2, center=frame.mean().sort_index())
    np.testing.assert_allclose(shifted.mean, X.mean(0))


def test_integer_boolean_and_nullable_columns(make):
    columns = {"count": (9 * X[:, 0]).astype(int), "flag": X[:, 1] > X[0, 1], "size": X[:, 2]}
    frame = make(columns)
    expected = anypca.fit(np.column_stack(list(columns.values()))).singular_values
    for held in [frame, frame.convert_dtypes()] if make is pd.DataFrame else [frame]:
        np.testing.assert_allclose(anypca.fit(held).singular_values, expected)


START = 1_700_000_000 * 10**9 + 77
TICKS = np.random.default_rng(0).permutation(200)
SIZES = TICKS / 50 + X[:, 0]
TIMED = {
    "pandas": lambda time: pd.DataFrame({"time": time, "size": SIZES}),
    "polars": lambda time: pl.DataFrame({"time": time, "size": SIZES}),
    "arrow": lambda time: pa.table({"time": time, "size": SIZES}),
    "negative": lambda time: pd.DataFrame({"time": -time, "size": SIZES}),
    "unsigned": lambda time: pd.DataFrame({"time": time, "end": (time + TICKS % 7).astype("u8")}),
    "narrower": lambda time: pl.DataFrame({"time": time, "day": (TICKS % 7).astype("i4")}),
    "int128": lambda time: TIMED["polars"](time).cast({"time": pl.Int128}),
    "decimal": lambda time: TIMED["polars"](time).cast({"time": pl.Decimal(38, 0)}),
    "last": lambda time: pa.record_batch({"size": SIZES, "time": time}),
    "nullable": lambda time: TIMED["pandas"](time).convert_dtypes(),
    "backed": lambda time: TIMED["pandas"](time).convert_dtypes(dtype_backend="pyarrow"),
    "lists": lambda time: [list(row) for row in zip(time.tolist(), SIZES, strict=True)],
    "objects": lambda time: np.array(TIMED["lists"](time), object),
}


def assert_same_far_from_zero(function, make, rtol=1e-9):
    far, near = (np.asarray(function(make(TICKS + start))) for start in (START, 0))
    assert far.dtype == near.dtype
    np.testing.assert_allclose(far, near, rtol=0, atol=rtol * np.nanmax(abs(near)))


def batches(x, size=3):
    return [x[start : start + size] for start in range(0, len(x), size)]


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize("kind", TIMED)
def test_timestamps_keep_their_digits_beside_other_columns(kind):
    for function in (
        lambda x: anypca.fit(x).explained_variance,
        lambda x: anypca.fit_transform(x, standardize=True)[1],
        lambda x: anypca.fit_transform(x, "parallel")[1],
        lambda x: anypca.fit(x, center=x[:1]).transform(x),
        lambda x: anypca.fit_stream(batches(x)).transform(x),
        lambda x: sum(map(anypca.moments, batches(x, 70))).covariance(),
        lambda x: anypca.fit(x).hotelling_t2(x),
        lambda x: anypca.fit(x, 1).log_likelihood(x),
        lambda x: anypca.fit(x, 1).reconstruction_error(x),
        anypca.whiten,
        PCA().fit_transform,
        IncrementalPCA().fit_transform,
        lambda x: (
            functools.reduce(IncrementalPCA.partial_fit, batches(x, 70), IncrementalPCA()).var_
        ),
    ):
        assert_same_far_from_zero(function, TIMED[kind])


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_a_stream_of_timestamps_has_their_variance(kind):
    total = sum(map(anypca.moments, batches(TIMED[kind](TICKS + START))))
    np.testing.assert_allclose(total.covariance(), np.cov(TICKS, SIZES), rtol=1e-9)


def test_estimators_keep_the_digits_of_a_column_of_objects():
    assert_same_far_from_zero(
        PCA().fit_transform, lambda time: TIMED["pandas"](time).astype({"time": object})
    )


@pytest.mark.parametrize("solver", ["covariance", "svd", "gram", "randomized"])
def test_timestamps_beside_floats_in_every_solver(solver):
    def scores(x):
        return anypca.fit_transform(x, solver=solver, weights=1 + TICKS % 3)[1]

    assert_same_far_from_zero(scores, TIMED["pandas"])


def test_timestamps_in_a_sparse_frame_and_in_a_row():
    def sparse(time):
        return TIMED["pandas"](time).apply(pd.arrays.SparseArray, fill_value=0)

    assert_same_far_from_zero(lambda x: anypca.fit_transform(x)[1], sparse)
    assert_same_far_from_zero(
        lambda x: anypca.fit(x).transform(x.astype(object).iloc[5]), TIMED["pandas"]
    )


@pytest.mark.parametrize("missing", ["drop", "em"])
def test_timestamps_with_nulls_keep_their_digits(make, missing):
    def with_nulls(time):
        time = [None if i % 9 == 0 else tick for i, tick in enumerate(time.tolist())]
        size = np.where(TICKS % 11 == 0, np.nan, SIZES)
        time = pd.array(time, "Int64") if make is pd.DataFrame else time
        return make({"time": time, "size": size})

    for function in (
        lambda x: anypca.fit_transform(x, 1, missing=missing)[1],
        lambda x: anypca.fit(x, 1, missing=missing).log_likelihood(x),
        lambda x: anypca.fit(x, 1, missing=missing).impute(x)["size"],
    ):
        assert_same_far_from_zero(function, with_nulls)
    with pytest.raises(ValueError, match=r"NaN.*row 0, column 0 \('time'\)"):
        anypca.fit(with_nulls(TICKS + START))


@pytest.mark.parametrize("kind", ["pandas", "polars", "unsigned", "lists"])
def test_a_kernel_refuses_only_timestamps_too_close_for_floats(kind):
    for scores in (lambda x: anypca.fit_kernel(x, 1).transform(x), KernelPCA(1).fit_transform):
        with pytest.raises(ValueError, match=r"column ('time'|0).*subtract its first value"):
            scores(TIMED[kind](10**5 * TICKS + START))
        assert_same_far_from_zero(scores, lambda time: TIMED[kind](time + 10**12 * TICKS))


def test_errors_name_the_column(make, frame):
    with pytest.raises(TypeError, match="column 'city'"):
        anypca.fit(make({"a": [1, 2, 3], "city": ["x", "y", "z"]}))
    with pytest.raises(ValueError, match=r"missing value.*row 1, column 1 \('b'\)"):
        anypca.fit(make({"a": [1, 2, 3], "b": [1, None, 2]}))
    with pytest.raises(ValueError, match="missing column 'age'"):
        anypca.fit(frame, 2).transform(frame[NAMES[:3]])


def test_weights_with_another_index_are_refused():
    frame = pd.DataFrame(X, index=np.arange(200)[::-1])
    weights = pd.Series(np.arange(200) % 3, index=frame.index)
    assert anypca.fit(frame, weights=weights).n_samples == weights.sum()
    for call in (anypca.fit, anypca.moments):
        with pytest.raises(ValueError, match="another index"):
            call(frame, weights=weights.sort_index())


def test_loadings_and_summary_are_labelled(frame):
    model = anypca.fit(frame, 2)
    loadings = model.loadings
    assert list(loadings.index if isinstance(frame, pd.DataFrame) else loadings["feature"]) == NAMES
    np.testing.assert_allclose(loadings["PC2"], anypca.fit(X, 2).loadings[:, 1])
    strongest = NAMES[abs(model.components[0]).argmax()]
    assert str(model.summary()).splitlines()[1].split()[4] == strongest + ","
    assert "&lt;b&gt;weight" in model.summary()._repr_html_()
    assert "<b>" not in model.summary()._repr_html_()


@pytest.mark.parametrize(
    "labels",
    [
        pd.RangeIndex(4),
        pd.Index([0.5, 0.1, 2.0, 1e-9], name="wavelength"),
        pd.Index(["a", 1, 2.5, ("b", 2)]),
        pd.date_range("2020", periods=4),
        pd.MultiIndex.from_product([["x", "y"], [1, 2]], names=["site", "depth"]),
    ],
    ids=["integer", "float", "mixed", "date", "levels"],
)
def test_labels_come_back_as_they_were(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    fitted = anypca.fit(frame)
    anypca.save(fitted, tmp_path / "model")
    for model in (fitted, anypca.load(tmp_path / "model"), anypca.fit_stream([frame])):
        assert model.feature_names == tuple(map(str, labels))
        for mapping in (model, model.whitening("pca"), model.whitening("zca"), model.rotate()):
            points = mapping.inverse_transform(mapping.transform(frame.iloc[:, ::-1]))
            pd.testing.assert_frame_equal(points, frame)
        assert model.loadings.index.equals(labels)
        assert model.remove(frame).columns.equals(labels)


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_arrow(make):
    table = make(dict(zip(NAMES, X.T, strict=True)))
    model = anypca.fit_stream((table[i : i + 64] for i in range(0, 200, 64)), 2)
    scores = model.transform(table.select(NAMES[::-1]))
    assert (type(scores), scores.column_names) == (pa.Table, ["PC1", "PC2"])
    np.testing.assert_allclose(scores.to_pandas(), SCORES, atol=1e-9)
    points = model.inverse_transform(scores.select(["PC2", "PC1"]))
    assert points.column_names == model.loadings["feature"].to_pylist() == NAMES
    np.testing.assert_allclose(points.to_pandas(), model.inverse_transform(SCORES))
    assert len(model.hotelling_t2(table)) == 200
    mixed = make({"time": [2**60 + 1, 0, 0], "flag": [True, False, False], "size": [1.5, 0, 0]})
    np.testing.assert_allclose(anypca.fit(mixed).mean, [2**60 / 3, 1 / 3, 0.5])
    with pytest.raises(ValueError, match=r"missing value.*\('b'\)"):
        anypca.fit(make({"a": [1, 2, 3], "b": [True, None, False]}))


@pytest.mark.parametrize(
    "kinds",
    [
        [pd.SparseDtype(float, 0)] * 4,
        [
            pd.SparseDtype(float, 0),
            "Sparse[int64, 0]",
            "Sparse[bool]",
            pd.SparseDtype("float32", 0),
        ],
        ["float64", "Int64", "Sparse[bool]", "Sparse[float64]"],
        [pd.SparseDtype(float, 1)] * 4,
    ],
)
def test_sparse_columns(kinds):
    x = np.random.default_rng(0).random((50, 4)) < [0.5, 0.3, 0.2, 0.1]
    frame = pd.DataFrame(x.astype(float)).astype(dict(enumerate(kinds)))
    expected = anypca.fit_transform(x.astype(float), 2)[1]
    np.testing.assert_allclose(anypca.fit_transform(frame, 2)[1], expected, atol=1e-9)
    assert list(frame.dtypes) == list(map(pd.api.types.pandas_dtype, kinds))


def test_sparse_columns_stay_sparse():
    frame = pd.get_dummies(np.minimum(np.arange(100_000) ** 0.5 // 1, 299), sparse=True)
    tracemalloc.start()
    model = anypca.fit(frame, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frame.size / 2
    assert model.mean[-1] == pytest.approx(1 - 299**2 / 100_000)


def test_errors_name_all_the_bad_columns(make):
    names = [f"c{i}" for i in range(8)]
    listed = ", ".join(map(repr, names))
    with pytest.raises(TypeError, match=listed):
        anypca.fit(make({"a": [1, 2], **{name: ["x", "y"] for name in names}}))
    with pytest.raises(ValueError, match=f"columns {listed}$"):
        anypca.fit(make({"a": [1, 2], **{name: [1, None] for name in names}}))
    with pytest.raises(ValueError, match=f"missing column {listed};"):
        anypca.fit(make({name: [1, 2] for name in names})).transform(make({"a": [1, 2]}))
