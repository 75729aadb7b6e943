"""Kernel PCA, against scikit-learn's dense float64 solver and the definition."""

import contextlib

import numpy as np
import pytest
from oracle import everyday, reference
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import anypca

X, NEW = np.split(everyday(230, 6), [200])
KERNELS = ["rbf", "poly", "cosine", "linear", "sigmoid", "laplacian"]


def assert_matches(lib, model, x, new, factor=1, **options):
    if options.get("kernel") == "laplacian":
        gamma = options["gamma"]
        options = {"kernel": "precomputed"}
        x, new, rows = laplacian_kernel(x, gamma=gamma), laplacian_kernel(new, x, gamma=gamma), new
    else:
        rows = new
    exact = KernelPCA(model.n_components, eigen_solver="dense", **options).fit(x)
    variances = exact.eigenvalues_ / (len(x) - 1)
    tol = 1e-4 if lib.dtype == np.float32 else 1e-8
    assert lib.read(model.explained_variance) == pytest.approx(variances, rel=tol)
    lib.assert_close(model.scores, exact.transform(x), factor)
    lib.assert_close(model.transform(lib(rows)), exact.transform(new), factor)


def centred_eigenvalues(matrix):
    matrix = matrix - matrix.mean(0)
    return np.linalg.eigvalsh(matrix - matrix.mean(1, keepdims=True))[::-1]


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel(lib, kernel):
    options = {"kernel": kernel, "gamma": 0.02, "degree": 2, "coef0": 0.5}
    assert_matches(lib, anypca.fit_kernel(lib(X), 4, **options), X, NEW, **options)


@pytest.mark.parametrize("stored", [True, False])
def test_top_components_alone_of_a_larger_matrix(lib, stored, monkeypatch):
    if not stored:
        monkeypatch.setattr("anypca._kernel.exact.STORED_BYTES", 0)
    x = everyday(1000, 6)
    model = anypca.fit_kernel(lib(x), 4, gamma=0.05)
    assert model.solver == "randomized"
    # An iterative solver's directions are right to the root of its tolerance.
    factor = (
        {np.float32: 100, np.float64: 1e6}[lib.dtype]
        if not stored
        else 1e1
        if lib.dtype == np.float32
        else 1e3
    )
    assert_matches(lib, model, x, NEW, factor, kernel="rbf", gamma=0.05)
    lib.assert_close(model.transform(lib(x)), lib.read(model.scores))


def test_precomputed_and_callable(lib):
    expected = KernelPCA(4, kernel="poly", gamma=1, degree=2).fit(X).transform(NEW)
    model = anypca.fit_kernel(lib((X @ X.T + 1) ** 2), 4, kernel="precomputed")
    lib.assert_close(model.transform(lib((NEW @ X.T + 1) ** 2)), expected)
    model = anypca.fit_kernel(
        lib(X), 4, kernel=lambda a, b: ((a[:, None, :] * b) @ lib(np.ones(6)) + 1) ** 2
    )
    lib.assert_close(model.transform(lib(NEW)), expected)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly", "sigmoid"])
def test_default_gamma_makes_units_irrelevant(lib, kernel):
    size = {"rbf": X.var(0, ddof=1).sum(), "laplacian": abs(X - X.mean(0)).sum(1).mean()}
    model = anypca.fit_kernel(lib(X), 4, kernel=kernel)
    lib.assert_close(model.gamma, 1 / size.get(kernel, (X**2).sum(1).mean()))
    for factor in (1e-24, 1e24):
        scaled = anypca.fit_kernel(lib(X * factor), 4, kernel=kernel)
        lib.assert_close(scaled.scores, lib.read(model.scores))


def test_linear_kernel_is_plain_pca_with_null_components_beyond_the_rank(lib):
    x = (X + 1000).astype(lib.dtype)
    model = anypca.fit_kernel(lib(x), 9, kernel="linear")
    variances = np.append(reference(x)[0], np.zeros(3))
    lib.assert_close(model.explained_variance, variances)
    lib.assert_close(model.explained_variance_ratio, variances / variances.sum())
    assert not lib.read(model.transform(lib(x)))[:, 6:].any()
    points = lib.read(model.inverse_transform(model.scores))
    np.testing.assert_allclose(points, x, rtol=0, atol=1e-3 if lib.dtype == np.float32 else 1e-9)


@pytest.mark.parametrize("landmarks", [None, 200])
def test_negative_eigenvalues_become_null(lib, landmarks):
    model = anypca.fit_kernel(lib(X), 200, kernel="sigmoid", gamma=0.3, landmarks=landmarks)
    values = centred_eigenvalues(np.tanh(0.3 * X @ X.T + 1))
    assert values[-1] < -1
    lib.assert_close(model.explained_variance, np.maximum(values, 0) / 199)
    assert not lib.read(model.transform(lib(NEW)))[:, -1].any()


@pytest.mark.parametrize("offset", [0, 1e3])
def test_rings_are_separated_wherever_they_lie(lib, offset):
    x, labels = datasets.make_circles(400, factor=0.3, noise=0.05, random_state=0)
    first = lib.read(anypca.fit_kernel(lib(x + offset), 2, gamma=4).scores)[:, 0]
    assert (
        first[labels == 0].max() < first[labels == 1].min()
        or first[labels == 1].max() < first[labels == 0].min()
    )


@pytest.mark.parametrize("distance", [1e2, 1e6])
def test_clusters_far_apart_beside_the_bandwidth(lib, distance):
    x = (X + distance * (np.arange(200) % 2)[:, None]).astype(lib.dtype)
    exact = centred_eigenvalues(np.exp(-0.1 * cdist(x, x, "sqeuclidean")))
    lib.assert_close(anypca.fit_kernel(lib(x), 4, gamma=0.1).explained_variance, exact[:4] / 199)


def test_identical_rows(lib):
    model = anypca.fit_kernel(lib(np.full((200, 6), 77.7)), 4)
    for result in (model.explained_variance_ratio, model.scores, model.transform(lib(X))):
        assert not lib.read(result).any()


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("n", [200, 1000])
def test_fraction_of_the_trace(lib, n):
    x = everyday(n, 6)
    values = centred_eigenvalues(rbf_kernel(x, gamma=0.02))
    expected = np.searchsorted(np.cumsum(values) / values.sum(), 0.93) + 1
    assert anypca.fit_kernel(lib(x), 0.93, gamma=0.02).n_components == expected


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("landmarks", [None, 50])
def test_model_outlives_changes_to_the_training_array(lib, landmarks):
    x = lib(X)
    model = anypca.fit_kernel(x, 4, landmarks=landmarks)
    with x.device if lib.name == "cupy" else contextlib.nullcontext():
        x[...] = 0
    lib.assert_close(model.transform(lib(X)), lib.read(model.scores))


def test_landmarks_approach_the_exact_fit_and_report_the_rest(lib):
    x = everyday(1000, 6)
    values = centred_eigenvalues(rbf_kernel(x, gamma=0.02))
    model = anypca.fit_kernel(lib(x), 4, gamma=0.02, landmarks=120)
    rows, left_out = lib.read(model.rows), lib.read(model.trace_left_out)
    across = rbf_kernel(x, rows, gamma=0.02)
    approximation = across @ np.linalg.solve(rbf_kernel(rows, gamma=0.02), across.T)
    lib.assert_close(model.explained_variance, centred_eigenvalues(approximation)[:4] / 999)
    assert left_out == pytest.approx(
        1 - centred_eigenvalues(approximation).sum() / values.sum(), rel=0.1
    )
    across = rbf_kernel(x, x[:120], gamma=0.02)
    by_chance = across @ np.linalg.solve(across[:120], across.T)
    assert np.trace(approximation) > np.trace(by_chance)
    assert lib.read(model.explained_variance_ratio) == pytest.approx(
        values[:4] / values.sum(), rel=0.01
    )
    assert abs(lib.read(model.scores).mean(0)).max() < 1e-5


def test_landmarks_find_a_rare_cluster():
    x = np.random.default_rng(0).normal(size=(400, 2)) * 0.01
    x[:4] += 5
    for seed in range(5):
        assert anypca.fit_kernel(x, 60, gamma=1, landmarks=50, seed=seed).trace_left_out < 1e-6


@pytest.mark.single
@pytest.mark.parametrize("landmarks", [None, 300])
def test_pre_images_denoise_digits_wherever_the_origin_is(lib, landmarks):
    digits = datasets.load_digits().data
    noise = np.random.default_rng(0).normal(scale=4, size=(200, 64))
    results = []
    for offset in (0, 1000):
        model = anypca.fit_kernel(lib(digits[200:] + offset), 48, landmarks=landmarks)
        scores = model.transform(lib(digits[:200] + noise + offset))
        results.append(lib.read(model.inverse_transform(scores)) - offset)
        assert ((results[-1] - digits[:200]) ** 2).mean() < (noise**2).mean() / 2
    if landmarks is None:
        np.testing.assert_allclose(*results, atol=0.02)


def test_truncate():
    model = anypca.fit_kernel(X, 6).truncate(3)
    expected = anypca.fit_kernel(X, 3)
    np.testing.assert_allclose(model.transform(NEW), expected.transform(NEW), atol=1e-12)
    np.testing.assert_allclose(
        model.inverse_transform(model.scores),
        expected.inverse_transform(expected.scores),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"kernel": "gauss"}, ValueError, "'gauss'.*'rbf', 'poly'"),
        (X, {"gamma": -1}, ValueError, "gamma"),
        (X, {"n_components": 201}, ValueError, "between 1 and n = 200"),
        (X, {"landmarks": 0}, ValueError, "landmarks"),
        (X, {"kernel": "precomputed"}, ValueError, r"\(n, n\).*\(200, 6\)"),
        (X[:6], {"kernel": "precomputed"}, ValueError, "not symmetric"),
        (X, {"kernel": lambda a, b: 1.0}, ValueError, "blocks of rows"),
        (X, {"kernel": "poly", "gamma": 1e200}, ValueError, "NaN or infinity"),
        (np.where(X[3, 2] == X, np.nan, X), {}, ValueError, "NaN.*row 3, column 2"),
        (np.broadcast_to(1.0, (10**6, 2)), {}, MemoryError, "1,000,000 × 1,000,000.*landmarks"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=message):
        anypca.fit_kernel(x, **{"n_components": 2, **options})


@pytest.mark.parametrize("kernel", KERNELS)
def test_infinity_in_new_rows_is_refused(kernel):
    with pytest.raises(ValueError, match="infinity"):
        anypca.fit_kernel(X, 2, kernel=kernel).transform([np.inf, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("kernel", ["rbf", "poly", "laplacian", "sigmoid"])
@pytest.mark.parametrize("gamma", [0, 1e-90])
def test_a_constant_kernel_gives_scores_of_zero(lib, kernel, gamma):
    model = anypca.fit_kernel(lib(X), 2, kernel=kernel, gamma=gamma, coef0=1)
    scores = lib.read(model.transform(lib(NEW, np.float32)), np.float32)
    np.testing.assert_allclose(scores, 0, atol=1e-30)
