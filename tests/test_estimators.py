"""The scikit-learn estimators, against the classes that they replace."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracle import everyday
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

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
    for method in ("transform", "fit_transform", "score_samples", "score"):
        close(getattr(ours, method)(x), getattr(theirs, method)(x))
    close(ours.get_covariance(), theirs.get_covariance())
    close(ours.get_precision(), theirs.get_precision())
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


def test_attributes_that_a_program_sets_are_used():
    ours, theirs = PCA(4).fit(X), decomposition.PCA(4).fit(X)
    for estimator in (ours, theirs):
        estimator.components_ = -estimator.components_[:2]
    close(ours.transform(X), theirs.transform(X))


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


def test_a_bad_batch_leaves_incremental_pca_as_it_was():
    ours = IncrementalPCA(4).fit(X[:100])
    with pytest.raises(ValueError, match="NaN"):
        ours.partial_fit(np.full((5, 12), np.nan))
    close(ours.partial_fit(X[100:]).components_, PCA(4).fit(X).components_)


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
    pipeline = make_pipeline(cls(), LogisticRegression())
    search = GridSearchCV(pipeline, {f"{name}__n_components": [1, 3]}, cv=2)
    assert search.fit(frame, scores.iloc[:, 2] > 0).best_params_ == {f"{name}__n_components": 3}
    with pytest.raises(ValueError, match="feature names should match"):
        search.predict(frame.iloc[:, ::-1])
