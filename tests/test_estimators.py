"""The scikit-learn estimators, against the classes that they replace."""

import io
import pickle
import tracemalloc

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import assert_contract, everyday, planted
from scipy import sparse
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

import anypca
from anypca._fitting.sketch import sketch_of
from anypca.sklearn import PCA, IncrementalPCA, KernelPCA

X = everyday()
ATTRIBUTES = [
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_features_in_",
]


def close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-8)


@parametrize_with_checks(
    [PCA(), PCA(1, whiten=True), IncrementalPCA(), KernelPCA(), KernelPCA(2, kernel="rbf")]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("x", "k"),
    [(X, None), (X, 0), (X, 4), (X, 0.8), (X, "mle"), (X.T, 4), ((9 * X).astype(np.int8), 4)],
)
def test_pca_gives_the_same_results(x, k, whiten):
    ours, theirs = (cls(k, whiten=whiten).fit(x) for cls in (PCA, decomposition.PCA))
    for name in [*ATTRIBUTES, "n_samples_"]:
        close(getattr(ours, name), getattr(theirs, name))
    for method in ("transform", "fit_transform"):
        close(getattr(ours, method)(x), getattr(theirs, method)(x))
    # Whitening changes the scores, and not the density. scikit-learn's own gets that wrong.
    plain = decomposition.PCA(k).fit(x)
    for method in ("score_samples", "score"):
        close(getattr(ours, method)(x), getattr(plain, method)(x))
    close(ours.get_covariance(), plain.get_covariance())
    close(ours.get_precision(), plain.get_precision())
    if k != 0:
        scores = theirs.transform(x)
        close(ours.inverse_transform(scores), theirs.inverse_transform(scores))


@pytest.mark.parametrize("solver", ["full", "covariance_eigh", "arpack", "randomized"])
def test_solver_names(solver):
    ours = PCA(4, svd_solver=solver, random_state=np.random.RandomState(0)).fit(X)
    close(ours.components_, decomposition.PCA(4).fit(X).components_)


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA])
def test_extreme_scales_and_timestamps(cls):
    for factor in (1e-24, 1e24):
        white = cls(2, whiten=True).fit_transform((X * factor).astype(np.float32))
        np.testing.assert_allclose(white.std(0, ddof=1), 1, rtol=1e-4)
    offsets = (20 * X).astype(np.int64)
    close(cls(2).fit_transform(offsets + 17 * 10**17), cls(2).fit_transform(offsets))


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA])
def test_the_whitened_covariance_is_that_of_the_data(cls):
    estimator = cls(whiten=True).fit(X)
    close(estimator.get_covariance(), np.cov(X.T))
    close(estimator.get_precision(), np.linalg.inv(np.cov(X.T)))


def test_a_singular_covariance_has_no_density():
    x = np.hstack([X, X[:, :1]])
    estimator = PCA().fit(x)
    assert estimator.score_samples(x).tolist() == [-np.inf] * len(x)
    with pytest.raises(np.linalg.LinAlgError):
        estimator.get_precision()


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA])
def test_the_core_model_is_at_hand(lib, cls):
    assert not hasattr(cls(), "model_")
    estimator = cls(4, whiten=True).fit(lib(X))
    assert isinstance(estimator.model_, anypca.Model)
    assert estimator.model_ is estimator.model_
    assert estimator.model_.n_samples == len(X)
    assert_contract(lib, estimator.model_, X)


def test_the_variances_of_moments(lib):
    moments = anypca.moments(lib(X[:100])) + anypca.moments(lib(X[100:]))
    lib.assert_close(moments.variance(), X.var(0, ddof=1))
    lib.assert_close(moments.variance(ddof=0), X.var(0))


def flip(estimator):
    estimator.components_[0] *= -1


def move(estimator):
    estimator.mean_ = np.zeros(12)


def cut(estimator):
    estimator.components_ = estimator.components_[1:3]
    estimator.explained_variance_ = estimator.explained_variance_[1:3]


def stretch(estimator):
    estimator.explained_variance_[1:] *= 3


def lower_the_noise(estimator):
    estimator.noise_variance_ /= 2


def through_joblib(estimator):
    joblib.dump(estimator, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("change", [flip, move, cut, stretch, lower_the_noise])
@pytest.mark.parametrize("whiten", [False, True])
def test_attributes_that_a_program_sets_are_used(change, whiten):
    theirs = decomposition.PCA(4, whiten=whiten).fit(X)
    change(theirs)
    scores = theirs.transform(X)
    points = theirs.inverse_transform(scores)
    theirs.set_params(whiten=False)
    fitted, unsolved = PCA(4, whiten=whiten).fit(X), IncrementalPCA(4, whiten=whiten).partial_fit(X)
    for ours in (fitted, unsolved, through_joblib(fitted)):
        change(ours)
        for same in (ours, through_joblib(ours)):
            close(same.transform(X), scores)
            close(same.inverse_transform(scores), points)
            close(same.get_precision(), theirs.get_precision())
            close(same.model_.transform(X), theirs.transform(X))
            close(same.model_.explained_variance, theirs.explained_variance_)
    close(fitted.score_samples(X), theirs.score_samples(X))


def test_components_and_a_mean_are_enough_to_transform():
    ours, theirs = PCA(4).fit(X), decomposition.PCA(4).fit(X)
    for estimator in (ours, theirs):
        estimator.components_ = -estimator.components_[:2]
    close(ours.transform(X), theirs.transform(X))
    with pytest.raises(ValueError, match="components_ has 2 rows"):
        ours.set_params(whiten=True).transform(X)
    unfitted = PCA()
    unfitted.components_, unfitted.mean_ = theirs.components_, theirs.mean_
    close(unfitted.transform(X), theirs.transform(X))


def test_a_saved_estimator_holds_its_components_once():
    estimator = PCA(20).fit(everyday(40, 5000))
    joblib.dump(estimator, file := io.BytesIO())
    assert file.tell() < 1.5 * estimator.components_.nbytes


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (PCA, {"whiten": True, "svd_solver": "full"}),
        (IncrementalPCA, {"whiten": True, "batch_size": 7}),
        (KernelPCA, {"kernel": "rbf", "gamma": 0.1, "fit_inverse_transform": True}),
    ],
)
@pytest.mark.parametrize("width", [5, 5000])
def test_nothing_outlives_a_fit(cls, options, width):
    frame = pd.DataFrame(everyday(30, width, seed=1).astype(np.float32)).add_prefix("f")
    reused, fresh = cls(2, **options).fit(frame), cls(3).fit(X)
    reused.set_params(**fresh.get_params()).fit(X)
    assert vars(reused).keys() == vars(fresh).keys()
    for name in vars(fresh):
        if name.endswith("_") and name != "model_":
            np.testing.assert_array_equal(getattr(reused, name), getattr(fresh, name), strict=True)
    np.testing.assert_array_equal(reused.transform(X), fresh.transform(X))
    if cls is KernelPCA:
        with pytest.raises(NotFittedError):
            reused.set_params(fit_inverse_transform=True).inverse_transform(X[:, :3])
    if cls is IncrementalPCA:
        close(reused.partial_fit(2 * X).components_, fresh.partial_fit(2 * X).components_)

    with pytest.raises(ValueError, match="NaN"):
        reused.fit(np.full((9, 12), np.nan))
    for use in (check_is_fitted, lambda estimator: estimator.transform(X)):
        with pytest.raises(NotFittedError):
            use(reused)


COUNTS = (9 * X).astype(np.int8)
INPUTS = {
    "lists": X.tolist(),
    "objects": X.astype(object),
    "booleans": X > 1,
    "int8": COUNTS,
    "float16": X.astype(np.float16),
    "big-endian": X.astype(">f4"),
    "sparse int8": sparse.csc_array(COUNTS),
    "pandas int8": pd.DataFrame(COUNTS),
    "pandas booleans": pd.DataFrame(X > 1),
    "pandas nullable": pd.DataFrame(COUNTS).astype("Int8"),
    "polars int8": pl.DataFrame(COUNTS),
    "dask": da.from_array(X, (70, 5)),
    "dask int8": da.from_array(COUNTS, 70),
    "dask int64": da.from_array(COUNTS.astype(np.int64), 70),
    "dask of unknown length": da.from_array(X, 70)[da.arange(200, chunks=70) > 5],
}


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA, KernelPCA])
@pytest.mark.parametrize("kind", INPUTS)
def test_other_input_gives_the_results_of_float64(kind, cls):
    x = INPUTS[kind]
    dense = x.toarray() if sparse.issparse(x) else np.asarray(x)
    dense = dense.astype(np.float64)
    if isinstance(x, da.Array):
        x = x.copy()  # Finding its chunks' sizes changes it.
    exact = decomposition.KernelPCA if cls is KernelPCA else decomposition.PCA
    ours, theirs = cls(3).fit(x), exact(3).fit(dense)
    scores = np.asarray(ours.transform(x))
    assert scores.dtype == np.float64
    close(scores, theirs.transform(dense))
    if cls is PCA:
        close(ours.score(x), theirs.score(dense))
    if cls is IncrementalPCA:
        close(ours.partial_fit(x).singular_values_, 2**0.5 * theirs.singular_values_)


@pytest.mark.parametrize("cls", [PCA, KernelPCA])
def test_float32_is_widened_where_scikit_learn_widens_it(cls):
    single = X.astype(np.float32)
    pairs = [(x, x) for x in (single, pd.DataFrame(single), pl.DataFrame(single))]
    for fitted, given in [*pairs, (X, single), (single, X), (single, COUNTS)]:
        ours, theirs = cls(3).fit(fitted), getattr(decomposition, cls.__name__)(3).fit(fitted)
        assert ours.transform(given).dtype == theirs.transform(given).dtype


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float16", ">f4", "float32"])
def test_a_memory_map_is_not_copied(dtype, tmp_path):
    x = np.memmap(tmp_path / "rows", dtype, "w+", shape=(100_000, 100))
    x[:] = np.random.default_rng(0).integers(4, size=x.shape, dtype=np.uint8)
    x = np.memmap(tmp_path / "rows", dtype, "r", shape=x.shape)
    for cls in (PCA, IncrementalPCA):
        with threadpool_limits(1):  # Each thread has blocks of its own.
            assert peak_bytes(lambda cls=cls: cls(1).fit_transform(x)) < 0.75 * x.size


@pytest.mark.parametrize("x", [X, everyday(40, 5000)], ids=["tall", "wide"])
def test_incremental_pca_is_exact(x):
    exact, ours = decomposition.PCA(4, svd_solver="full").fit(x), IncrementalPCA(4)
    for batch in np.split(x, [1, 3, 20]):
        ours = pickle.loads(pickle.dumps(ours.partial_fit(batch)))
    for fitted in (ours, IncrementalPCA(4).fit(x)):
        close(fitted.transform(x), exact.transform(x))
        for name in ATTRIBUTES:
            close(getattr(fitted, name), getattr(exact, name))
        close(fitted.var_, x.var(0))
        assert fitted.n_samples_seen_ == len(x)
        assert fitted.discarded_variance_ratio_ == 0


@pytest.mark.parametrize("x", [X, everyday(40, 5000)], ids=["tall", "wide"])
def test_a_bad_batch_leaves_incremental_pca_as_it_was(x):
    ours = IncrementalPCA(4).fit(x[:20])
    with pytest.raises(ValueError, match="NaN"):
        ours.partial_fit(x[:5] * np.nan)
    close(ours.partial_fit(x[20:]).components_, PCA(4, svd_solver="full").fit(x).components_)


# So wide that a summary for two components keeps 20 directions, and is full at 41 rows.
WIDE = 50_000


def images(n, decay):
    return planted(n, WIDE, np.arange(1, n) ** -decay)


@pytest.mark.parametrize(("decay", "edges"), [(0.1, range(10, 100, 10)), (1.0, [3, 60])])
def test_a_summary_is_nearer_than_scikit_learns_and_bounds_its_error(decay, edges):
    x = images(100, decay)
    ours, theirs = IncrementalPCA(2), decomposition.IncrementalPCA(2)
    for batch in np.split(x, edges):
        ours.partial_fit(batch)
        theirs.partial_fit(batch)
    centred = x - x.mean(0)
    squares = np.linalg.eigvalsh(centred @ centred.T)[::-1]

    def shortfalls(estimator):
        captured = ((centred @ estimator.components_.T) ** 2).sum()
        return [squares[:2].sum() - captured, *(squares[:2] - estimator.singular_values_**2)]

    assert np.all(np.abs(shortfalls(ours)) < shortfalls(theirs))
    missed = squares[:2] / squares.sum() - ours.explained_variance_ratio_
    assert missed.min() > -1e-12
    assert missed.max() < ours.discarded_variance_ratio_
    assert squares[41:].sum() / squares.sum() < ours.discarded_variance_ratio_
    close(ours.model_.total_variance / x.var(0, ddof=1).sum(), 1.0)
    close(ours.var_ / x.var(0), np.ones(WIDE))
    close(ours.mean_, x.mean(0))


@pytest.mark.single
def test_a_summary_loses_nothing_of_low_rank_rows(lib):
    x = planted(90, WIDE, [900, 600, 300, 100], mean=10).astype(lib.dtype)
    ours = IncrementalPCA(2).fit(lib(x[:45])).partial_fit(lib(x[45:]))
    assert_contract(lib, ours.model_, x)
    lib.assert_close(ours.var_, x.var(0, dtype=float))
    assert ours.discarded_variance_ratio_ < 1e-6


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, da.from_array])
def test_a_wide_fit_is_exact_and_can_be_added_to(convert):
    random = np.random.default_rng(0)
    x = ((random.random((50, WIDE)) < 0.01) * np.arange(50, 0, -1)[:, None]).astype(np.uint8)
    ours, exact = IncrementalPCA(2).fit(convert(x[:45])), decomposition.PCA(svd_solver="full")
    exact.fit(x[:45])
    close(ours.components_, exact.components_[:2])
    close(ours.explained_variance_ratio_, exact.explained_variance_ratio_[:2])
    close(ours.discarded_variance_ratio_, exact.explained_variance_ratio_[20:].sum())
    close(ours.var_, x[:45].var(0))
    close(ours.partial_fit(convert(x[45:])).var_, x.var(0))


def test_a_summary_converts_each_batch_once(monkeypatch):
    x = sparse.random_array((45, WIDE), density=0.01, format="coo", rng=0)
    converted, tocsr = [], x.tocsr
    monkeypatch.setattr(x, "tocsr", lambda: converted.append(x) or tocsr())
    assert sketch_of(x, 2).plus(x).count == 90
    assert len(converted) == 2


def test_a_summary_does_not_grow_with_the_rows():
    random, ours = np.random.default_rng(0), IncrementalPCA(2)

    def feed():
        for _ in range(30):
            ours.partial_fit(random.integers(256, size=(10, WIDE), dtype=np.uint8))

    row_bytes = 8 * WIDE
    assert peak_bytes(feed) < 200 * row_bytes
    assert len(pickle.dumps(ours)) < 45 * row_bytes


def bump(a, b, width):
    return np.exp(-((a - b) ** 2).sum() / width)


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": None},
        {"kernel": "rbf"},
        {"kernel": "poly", "degree": 2, "alpha": 0.1},
        {"kernel": "cosine"},
        {"kernel": bump, "kernel_params": {"width": 30}},
    ],
)
def test_kernel_pca_gives_the_same_results(options):
    options = {"n_components": 4, "fit_inverse_transform": True, **options}
    ours, theirs = (cls(**options).fit(X[:50]) for cls in (KernelPCA, decomposition.KernelPCA))
    for name in ("eigenvalues_", "eigenvectors_", "gamma_", "X_fit_", "dual_coef_"):
        close(getattr(ours, name), getattr(theirs, name))
    scores = theirs.transform(X[50:70])
    close(pickle.loads(pickle.dumps(ours)).transform(X[50:70]), scores)
    close(ours.inverse_transform(scores), theirs.inverse_transform(scores))


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA, KernelPCA])
def test_tensors_stay_on_their_device(lib, cls):
    estimator = cls(4).fit(lib(X))
    lib.assert_close(estimator.transform(lib(X)), cls(4).fit_transform(X))
    if cls is PCA:
        lib.assert_close(estimator.get_precision(), PCA(4).fit(X).get_precision())
        lib.assert_close(estimator.score_samples(lib(X)), PCA(4).fit(X).score_samples(X))


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA, KernelPCA])
def test_pipelines_frames_and_errors(cls):
    frame, name = pd.DataFrame(X, index=range(5, 205)).add_prefix("f"), cls.__name__.lower()
    with pytest.raises(NotFittedError):
        cls().transform(X)
    scores = cls(3).set_output(transform="pandas").fit_transform(frame)
    assert list(scores.columns) == [f"{name}{i}" for i in range(3)]
    assert scores.index.equals(frame.index)
    lazy = da.from_array(X, 70)
    close(cls(3).set_output(transform="polars").fit(lazy).transform(lazy), scores)
    pipeline = make_pipeline(cls(), LogisticRegression())
    search = GridSearchCV(pipeline, {f"{name}__n_components": [1, 3]}, cv=2)
    assert search.fit(frame, scores.iloc[:, 2] > 0).best_params_ == {f"{name}__n_components": 3}
    with pytest.raises(ValueError, match="feature names should match"):
        search.predict(frame.iloc[:, ::-1])
