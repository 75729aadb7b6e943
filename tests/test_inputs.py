"""Data as people hold it, and data that must be refused."""

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import assert_contract, everyday

import anypca

X = everyday()


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "hold",
    [
        np.asfortranarray,
        read_only,
        np.ndarray.tolist,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x.astype(np.longdouble),
        lambda x: x.view(np.matrix),
    ],
)
@pytest.mark.parametrize("solver", ["covariance", "svd", "gram"])
def test_any_layout_gives_the_same_result(hold, solver):
    _, scores = anypca.fit_transform(hold(X), 4, solver=solver)
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(scores, anypca.fit_transform(X, 4)[1], atol=1e-11)


@pytest.mark.single
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int16, np.int32, np.float16])
@pytest.mark.usefixtures("both_routes")
def test_narrow_dtypes(lib, dtype):
    if dtype == np.float16 and lib.name.startswith("strict"):
        pytest.skip("the standard has no half precision")
    x = X > 1 if dtype is bool else (abs(X) * 15).astype(dtype)
    model, scores = anypca.fit_transform(lib(x, dtype), 4, solver="covariance")
    precision = np.float64 if dtype == np.int32 and lib.has_float64 else np.float32
    assert_contract(lib, model, x, precision)
    expected = (x - x.mean(0, dtype=float)) @ lib.read(model.components, precision).T
    actual = lib.read(scores, dtype if dtype == np.float16 else precision)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("both_routes")
def test_integer_timestamps_keep_their_digits(lib):
    dtype, start = (
        (np.int64, 1_700_000_000 * 10**9) if lib.has_float64 else (np.int32, 1_700_000_000)
    )
    offsets = (X * 20).astype(dtype)
    model = anypca.fit(lib(offsets + start, dtype), 4)
    assert_contract(lib, model, offsets, np.float64 if lib.has_float64 else np.float32)


OFFSETS, START = (X * 20).astype(np.int64), 1_700_000_000 * 10**9 + 77


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("fit", [anypca.fit, lambda x, **o: anypca.moments(x).fit(**o)])
def test_a_centre_of_timestamps_keeps_its_digits(lib, fit):
    model = fit(lib(OFFSETS + START, np.int64), center=[START] * X.shape[1])
    exact = np.linalg.svd(OFFSETS.astype(float), compute_uv=False)
    assert lib.to_numpy(model.singular_values) == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize("solver", ["covariance", "svd", "gram", "randomized"])
def test_sparse_timestamps_keep_their_digits(solver):
    offsets = OFFSETS * (np.arange(OFFSETS.size).reshape(X.shape) % 5 < 2)
    x = scipy.sparse.csr_array(offsets + START * (np.arange(X.shape[1]) == 3))
    scores = anypca.fit_transform(x, 4, solver=solver)[1]
    np.testing.assert_allclose(scores, anypca.fit_transform(offsets, 4)[1], atol=1e-6)


def test_a_layer_keeps_the_digits_of_timestamps():
    x = torch.from_numpy(OFFSETS + START)
    scores = anypca.torch.PCA(X.shape[1], 4).fit(x)(x)
    np.testing.assert_allclose(scores, anypca.fit_transform(OFFSETS, 4)[1], atol=1e-4)


def test_a_kernel_refuses_timestamps_that_floats_would_blur():
    with pytest.raises(ValueError, match=r"column 0 .* subtract its first value"):
        anypca.fit_kernel(OFFSETS + START, 2)
    seconds = anypca.fit_kernel(10**9 * OFFSETS + START, 2)
    np.testing.assert_allclose(seconds.scores, anypca.fit_kernel(OFFSETS, 2).scores, atol=1e-6)


@pytest.mark.parametrize("solver", ["covariance", "svd", "gram", "randomized"])
def test_input_is_neither_changed_nor_kept(lib, solver):
    x = lib(X)
    model = anypca.fit(x, 4, solver=solver, center=False, standardize=True)
    model.inverse_transform(model.transform(x))
    np.testing.assert_array_equal(lib.read(x), X)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_values_are_located(lib, value, word):
    x = X.copy()
    x[[17, 90], [5, 2]] = value
    model = anypca.fit(lib(X), 4)
    for call in (anypca.fit, model.transform, model.reconstruction_error):
        with pytest.raises(ValueError, match=f"{word}.*row 17, column 5"):
            call(lib(x))


def test_non_finite_value_in_a_large_stack_is_located():
    stack = np.ones((300, 200, 100), np.float32)
    stack[250, 7, 3] = np.nan
    with pytest.raises(ValueError, match="row 7, column 3 of problem 250"):
        anypca.fit(stack, 2, stacked=True)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (X + 1j, TypeError, "complex.*not supported"),
        (np.ma.masked_less(X, 0), TypeError, "masked.*not supported"),
        ([["a", "b"], ["c", "d"]], TypeError, "text.*not supported"),
        (np.array([[1, "2"], [3, 4]], dtype=object), TypeError, "text.*not supported"),
        ([[1, None], [3, 4]], ValueError, "NaN.*row 0, column 1"),
        ([[1, 2], [3]], ValueError, "equal length"),
        (X[:1], ValueError, r"\(1, 12\).*at least 2 rows"),
        (X[:0], ValueError, r"\(0, 12\).*at least 2 rows"),
        (X[:, :0], ValueError, r"\(200, 0\).*d ≥ 1"),
        (X[0], ValueError, r"\(12,\).*\(n, d\)"),
        (X.reshape(10, 20, 12), ValueError, "feature_axis.*stacked"),
    ],
)
def test_bad_data(x, error, message):
    with pytest.raises(error, match=message):
        anypca.fit(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 13}, "between 1 and.*12"),
        ({"n_components": 0}, "between 1 and.*12"),
        ({"n_components": -1}, "between 1 and.*12"),
        ({"n_components": 2.5}, "count.*fraction"),
        ({"n_components": True}, "count.*fraction"),
        ({"solver": "arpack"}, "'arpack'.*'covariance', 'svd'"),
        ({"tol": 0}, "tol"),
        ({"feature_axis": 2}, "feature_axis=2"),
        ({"weights": -np.ones(200)}, "negative"),
        ({"weights": np.full(200, np.nan)}, "NaN"),
        ({"weights": np.ones(199)}, r"\(199,\).*\(200,\)"),
        ({"weights": np.full(200, 1 / 200)}, "proportions need ddof=0"),
        ({"weights": np.zeros(200), "ddof": 0}, "sum to 0"),
        ({"weights": np.full(200, 1e-30), "ddof": 0}, "rescale"),
        ({"center": np.ones(3)}, "12 features"),
        ({"standardize": np.zeros(12)}, "positive"),
    ],
)
def test_bad_arguments(lib, options, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(lib(X), **options)


def test_a_stack_needs_a_count():
    with pytest.raises(ValueError, match="shape of the result would depend on the data"):
        anypca.fit(X.reshape(2, 100, 12), 0.9, stacked=True)


@pytest.mark.parametrize("width", [1, 11])
def test_wrong_number_of_features(lib, width):
    with pytest.raises(ValueError, match=f"{width} features.*12"):
        anypca.fit(lib(X), 4).transform(lib(X[:, :width]))


@pytest.mark.parametrize("solver", ["auto", "covariance", "svd", "gram"])
def test_a_job_past_the_limit_is_refused_at_once(solver):
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6))
    with pytest.raises(MemoryError, match=r"1,000,000 × 1,000,000.*randomized"):
        anypca.fit(huge, solver=solver)


def test_a_list_of_rows_stays_in_its_library(lib):
    rows = [lib(row) for row in X[:20]]
    model, scores = anypca.fit_transform(rows, 4)
    assert_contract(lib, model, X[:20])
    lib.assert_close(scores, anypca.fit_transform(X[:20], 4)[1])
    with pytest.raises(ValueError, match="equal length"):
        anypca.fit([*rows, lib(X[0, :5])])
    if lib.name != "numpy":
        with pytest.raises(TypeError, match="one library"):
            anypca.fit([*rows, X[0]])


def test_batches_are_pointed_to_fit_stream():
    from torch.utils.data import DataLoader

    batches = iter([X, X])
    for x in (DataLoader(X, 50), batches, [X, X], [X, X[:9]], [(X, X[:, 0])] * 2):
        with pytest.raises((TypeError, ValueError), match="fit_stream"):
            anypca.fit(x)
    assert len(list(batches)) == 2


def test_an_unknown_object_is_refused_unread():
    class Table:
        shape = X.shape

        def __len__(self):
            return 200

        def __getitem__(self, index):
            raise AssertionError("it was read")

    with pytest.raises(TypeError, match="of type Table"):
        anypca.fit(Table())
    with pytest.raises(TypeError, match=r"of type dict.*one of its arrays"):
        anypca.fit({"x": X})


def test_an_anndata_is_pointed_to_its_matrix():
    import anndata

    with pytest.raises(TypeError, match=r"AnnData.*\.X"):
        anypca.fit(anndata.AnnData(X))
