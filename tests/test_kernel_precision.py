"""Kernel PCA where centring cancels most of K, against the definition in float64.

ANYPCA_KERNEL_PROBLEMS sets the length of the random search.
"""

import os
import pickle

import numpy as np
import pytest
from oracle import everyday
from scipy.spatial.distance import cdist

import anypca
from anypca._kernel.exact import Operator

rng = np.random.default_rng
KERNELS = ["rbf", "poly", "cosine", "linear", "sigmoid", "laplacian"]
NOISE = rng(0).normal(size=(600, 5))
WILD = NOISE * [3, 2.5, 2, 1.5, 1]
WILD[7, 2] = 99999
HARD = {
    "cosine": NOISE + 1000,
    "poly": NOISE + 1000,
    "sigmoid": NOISE + 1000,
    "rbf": WILD,
    "linear": NOISE * [2e4, 10, 1, 0.3, 0.05],
}


def single(x):
    return x.astype(np.float32).astype(float)


def kernel_matrix(kernel, a, b, gamma, origin):
    if kernel == "rbf":
        return np.exp(-gamma * cdist(a, b, "sqeuclidean"))
    if kernel == "laplacian":
        return np.exp(-gamma * cdist(a, b, "cityblock"))
    if kernel == "cosine":
        return 1 - cdist(a, b, "cosine")
    if kernel == "linear":
        return (a - origin) @ (b - origin).T
    return (gamma * a @ b.T + 1) ** 3 if kernel == "poly" else np.tanh(gamma * a @ b.T + 1)


def assert_right(lib, model, x, new, has_landmarks=False):
    """Every component that float64 can tell from its rounding has the right variance and scores."""
    n, k = len(x), model.n_components
    gamma = None if model.gamma is None else float(model.gamma)
    both = np.concatenate([x, new])

    def between(a, b):
        return kernel_matrix(model.kernel, a, b, gamma, x.mean(0))

    if has_landmarks:
        rows = lib.read(model.rows)
        values, vectors = np.linalg.eigh(between(rows, rows))
        is_kept = abs(values) > 2.0**-51 * abs(values).max()
        features = between(both, rows) @ vectors[:, is_kept]
        matrix = features / values[is_kept] @ features[:n].T
    else:
        matrix = between(both, x)
    norm = np.linalg.norm(matrix[:n])
    matrix = matrix - matrix[:n].mean(0)
    matrix -= matrix.mean(1, keepdims=True)
    values, vectors = np.linalg.eigh(matrix[:n])
    values, vectors = values[::-1], vectors[:, ::-1]

    tol = 1e-4 if lib.dtype == np.float32 else 1e-8
    if has_landmarks:
        tol *= 10  # The pseudo-inverse cuts the landmarks' own matrix at its rounding.
    errors = tol * abs(values[:k]) + 2.0**-46 * norm
    variances = lib.read(model.explained_variance) * (n - 1)
    np.testing.assert_array_less(abs(variances - np.maximum(values[:k], 0)), errors + 1e-300)

    fitted, transformed = lib.read(model.scores), lib.read(model.transform(lib(both)))
    for j in np.flatnonzero(values[:k] > 100 * errors):
        gap = abs(np.delete(values, j) - values[j]).min()
        expected = matrix @ vectors[:, j] / np.sqrt(values[j])
        expected *= np.sign(expected[:n] @ fitted[:, j])
        if gap > errors[j]:  # Tied components may come in any rotation.
            allowed = np.sqrt(errors[j] / gap) * np.linalg.norm(expected)
            assert np.linalg.norm(transformed[:, j] - expected) <= allowed
        allowed = 10 * errors[j] / values[j] * np.linalg.norm(expected)
        assert np.linalg.norm(transformed[:n, j] - fitted[:, j]) <= allowed


@pytest.mark.single
@pytest.mark.parametrize("landmarks", [None, 60])
@pytest.mark.parametrize("kernel", HARD)
def test_components_far_below_the_norm_of_the_matrix(lib, kernel, landmarks):
    if lib.name == "jax" and (kernel, landmarks) not in [("rbf", None), ("cosine", 60)]:
        pytest.skip("each kernel is slow to compile, and all share the route to float64")
    x, new = np.split(single(HARD[kernel]), [580])
    model = anypca.fit_kernel(lib(x), 4, kernel=kernel, landmarks=landmarks)
    assert lib.read(model.explained_variance).all()
    assert_right(lib, model, x, new, landmarks is not None)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", range(int(os.environ.get("ANYPCA_KERNEL_PROBLEMS", 24))))
def test_random_problem(lib, seed):
    random = rng(seed)
    n, d = random.choice([60, 250, 450]), random.choice([2, 5, 30])
    x = random.normal(size=(n + 10, d)) * 10 ** (random.choice([0, 1, 4]) * random.random(d))
    x += random.choice([0, 0, 3, 30, 1e3, 1e5]) * x.std(0)
    if random.random() < 0.3:
        x[random.integers(n), 0] += random.choice([30, 1e3, 1e5]) * x[:, 0].std()
    x, new = np.split(single(x), [n])
    kernel, landmarks = KERNELS[seed % len(KERNELS)], random.choice([None, None, 40])
    options = {"kernel": kernel, "landmarks": landmarks}
    if kernel not in ("cosine", "linear") and random.random() < 0.5:
        usual = anypca.fit_kernel(x[:60], 1, kernel=kernel).gamma
        options["gamma"] = float(usual * 10 ** random.uniform(-4, 1.5))
    model = anypca.fit_kernel(lib(x), int(random.choice([1, 3, 8, 30])), **options)
    assert_right(lib, model, x, new, landmarks is not None)


@pytest.mark.single
@pytest.mark.only("numpy", "torch")
def test_everyday_fits_stay_in_float32(lib):
    for kernel in ("rbf", "poly"):
        assert anypca.fit_kernel(lib(everyday(580, 5)), 4, kernel=kernel).remainders is None


@pytest.mark.single
@pytest.mark.only("numpy", "torch")
def test_all_components_of_a_precomputed_matrix_or_a_function(lib):
    x = single(NOISE[:100] + 300)
    matrix = single((x @ x.T) ** 2)
    expected = anypca.fit_kernel(matrix, kernel="precomputed")
    model = anypca.fit_kernel(lib(matrix), kernel="precomputed").truncate(8)
    assert lib.read(model.explained_variance) == pytest.approx(expected.explained_variance[:8])
    np.testing.assert_allclose(
        lib.read(model.transform(lib(matrix))), expected.scores[:, :8], rtol=1e-3, atol=1e-3
    )
    expected = anypca.fit_kernel(x, 5, kernel="linear")
    model = anypca.fit_kernel(lib(x), 5, kernel=lambda a, b: a @ b.T)
    lib.assert_close(model.transform(lib(x)), expected.scores)


@pytest.mark.single
@pytest.mark.only("torch")
@pytest.mark.parametrize("k", [3, None])
def test_a_function_that_is_bound_to_float32_is_not_silently_wrong(lib, k):
    weights = lib(np.eye(5))
    with pytest.warns(anypca.AccuracyWarning, match="float64"):
        anypca.fit_kernel(lib(NOISE + 1000), k, kernel=lambda a, b: a @ weights @ b.T)
    model = anypca.fit_kernel(lib(NOISE[:5]), k, kernel=lambda a, b: a @ weights @ b.T)
    lib.assert_close(model.explained_variance, np.linalg.eigvalsh(np.cov(NOISE[:5].T))[::-1][:k])


@pytest.mark.single
@pytest.mark.only("torch", "jax")
def test_a_traced_function_must_follow_the_dtype_of_its_rows(lib):
    import jax
    import torch

    def cast(a, dtype):
        return a.to(dtype) if torch.is_tensor(a) else a.astype(dtype)

    def variances(kernel):
        vmap = torch.func.vmap if torch.is_tensor(weights) else jax.vmap
        fit = vmap(lambda x: anypca.fit_kernel(x, 3, kernel=kernel).explained_variance)
        return lib.read(fit(lib(x[None])))[0]

    x, weights = single(NOISE[:100] + 1000), lib(np.eye(5))
    with pytest.raises(ValueError, match="must also work in float64"):
        variances(lambda a, b: cast(a, weights.dtype) @ weights @ cast(b, weights.dtype).T)
    expected = np.linalg.eigvalsh(np.cov(x.T))[::-1][:3]
    assert variances(lambda a, b: a @ cast(weights, a.dtype) @ b.T) == pytest.approx(expected, 1e-4)


@pytest.mark.single
@pytest.mark.only("jax")
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_function_of_jax_gets_float64_and_keeps_its_gradient(lib, is_jitted):
    import jax

    x = single(NOISE[:100] + 1000)

    def fit(gain, x):
        model = anypca.fit_kernel(x, 3, kernel=lambda a, b: gain * jax.numpy.dot(a, b.T))
        return model.explained_variance, model.transform(x)

    wrap = jax.jit if is_jitted else lambda function: function
    variances, scores = wrap(fit)(lib(np.array(4.0)), lib(x))
    expected, expected_scores = anypca.fit_transform(2 * x, 3)
    assert lib.read(variances) == pytest.approx(expected.explained_variance, rel=1e-4)
    lib.assert_close(abs(scores), abs(expected_scores))

    # The variances are in proportion to the gain.
    near = lib(NOISE[:100])
    value, slope = jax.value_and_grad(lambda gain: wrap(fit)(gain, near)[0].sum())(4.0)
    assert float(slope) == pytest.approx(float(value) / 4, rel=1e-4)


@pytest.mark.single
@pytest.mark.only("jax")
def test_a_function_of_jax_keeps_float64_under_vmap_and_for_numpy_rows(lib):
    import jax

    def linear(a, b):
        return jax.numpy.dot(a, b.T)

    x = single(NOISE[:100] + 1000)
    expected, scores = anypca.fit_transform(x, 3)
    fit = jax.vmap(jax.jit(lambda x: anypca.fit_kernel(x, 3, kernel=linear).explained_variance))
    variances = lib.read(fit(lib([x, 2 * x])))
    assert variances == pytest.approx(np.outer([1, 4], expected.explained_variance), rel=1e-4)
    model = anypca.fit_kernel(lib(x), 3, kernel=linear)
    np.testing.assert_allclose(abs(model.transform(x.astype(np.float32))), abs(scores), atol=1e-3)


@pytest.mark.single
@pytest.mark.only("jax")
def test_a_function_that_draws_its_features_never_becomes_another_kernel(lib):
    import jax

    def features(rows):
        return jax.numpy.cos(rows @ jax.random.normal(jax.random.key(0), (5, 8), rows.dtype))

    def fit(x):
        model = anypca.fit_kernel(x, 12, kernel=lambda a, b: features(a) @ features(b).T)
        return model.explained_variance[:8]

    x = lib(NOISE[:100])
    with pytest.warns(anypca.AccuracyWarning):  # It has only eight features.
        lib.assert_close(fit(x), np.linalg.eigvalsh(np.cov(lib.read(features(x)).T))[::-1])
    with pytest.raises(ValueError, match="random numbers outside"):
        jax.jit(fit)(x)
    with jax.enable_x64(True):
        assert np.isnan(jax.jit(fit)(x)).all()


def test_the_last_bit_of_a_score_does_not_move_its_pre_image():
    model = anypca.fit_kernel(everyday(200, 5).astype(np.float32), 3, gamma=0.05)
    points = model.inverse_transform(model.scores)
    nudged = model.inverse_transform(np.nextafter(model.scores, np.float32(1)))
    assert abs(nudged - points).max() < 1e-4


@pytest.mark.parametrize("kernel", HARD)
def test_precision_survives_conversion_and_saving(kernel, tmp_path):
    x = HARD[kernel][:200].astype(np.float32)
    double = anypca.fit_kernel(HARD[kernel][:200], 4, kernel=kernel)
    model = anypca.fit_kernel(x, 4, kernel=kernel)
    anypca.save(model, tmp_path / "model")
    for actual, expected in [
        (double.transform(x), double.transform(x.astype(float))),
        (double.to(x).transform(x), double.transform(x.astype(float))),
        (model.transform(x.astype(float)), model.scores),
        (model.to(np.empty(0)).to(x).transform(x), model.scores),
        (model.truncate(3).transform(x), model.scores[:, :3]),
        (pickle.loads(pickle.dumps(model)).transform(x), model.scores),
        (anypca.load(tmp_path / "model").transform(x), model.scores),
    ]:
        assert (abs(actual - expected) <= 1e-4 * abs(expected).max(0)).all()


@pytest.mark.parametrize("landmarks", [None, 60])
def test_pre_images_beside_a_wild_cell(landmarks):
    x = single(WILD)
    double, model = (anypca.fit_kernel(a, 6, landmarks=landmarks) for a in (x, x.astype("f4")))
    points = model.inverse_transform(model.scores[10:])
    np.testing.assert_allclose(points, double.inverse_transform(double.scores[10:]), atol=0.05)


@pytest.mark.only("jax")
def test_under_jit_and_vmap(lib):
    import jax

    def scores(x):
        return anypca.fit_kernel(x, 4, kernel="cosine").transform(x)

    stack = single(np.stack([NOISE[:100], NOISE[:100] + 1000]))
    for x, actual in zip(stack, jax.jit(jax.vmap(scores))(lib(stack)), strict=True):
        lib.assert_close(actual, scores(x))


@pytest.mark.single
@pytest.mark.only("torch", "jax")
def test_gradient_of_scores_far_from_the_origin(lib):
    x = single(HARD["cosine"][:580])
    double = anypca.fit_kernel(x, 4, kernel="cosine")
    steps = 1e-2 * np.eye(5)
    expected = (double.transform(x[0] + steps) - double.transform(x[0] - steps))[:, 0] / 2e-2
    model, row = anypca.fit_kernel(lib(x), 4, kernel="cosine"), lib(x[0])
    transforms = pytest.importorskip("jax" if lib.name == "jax" else "torch.func")
    lib.assert_close(transforms.grad(lambda row: model.transform(row)[0])(row), expected, 10)


@pytest.mark.single
@pytest.mark.only("torch")
def test_gradient_of_a_fit_far_from_the_origin(lib):
    import torch

    x = lib(HARD["cosine"][:100]).requires_grad_()
    units = torch.nn.functional.normalize(x.double())
    exact = torch.linalg.eigvalsh(torch.cov(units.T))[-2:]
    variances = anypca.fit_kernel(x, 2, kernel="cosine").explained_variance
    (actual,), (expected,) = (torch.autograd.grad(v.sum(), x) for v in (variances, exact))
    lib.assert_close(actual, lib.read(expected))


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (rng(0).normal(size=(1200, 4)), {"kernel": "sigmoid", "gamma": 1, "coef0": 0}),
        *(
            (rng(0).normal(size=(700, 60)) * sizes, {"kernel": "linear"})
            for sizes in (
                np.logspace(0, 3, 60),
                10 ** rng(1).uniform(-4, 4, 60),
                np.where(np.arange(60) < 3, 300, 1),
                np.where(np.arange(60) < 3, 1e6, 1),
            )
        ),
    ],
)
def test_iteration_does_not_stall(lib, x, options, monkeypatch):
    passes, product = [], Operator.product
    monkeypatch.setattr(Operator, "product", lambda *args: passes.append(1) or product(*args))
    assert lib.read(anypca.fit_kernel(lib(x), 8, **options).explained_variance).all()
    assert len(passes) < 50


@pytest.mark.parametrize("stored", [True, False])
def test_one_asymmetric_entry_is_refused(lib, stored, monkeypatch):
    matrix = np.exp(-cdist(NOISE[:200], NOISE[:200]) / 5)
    matrix[150, 97] += 0.01
    if stored:
        x, kernel = lib(matrix), "precomputed"
    else:
        monkeypatch.setattr("anypca._kernel.exact.STORED_BYTES", 0)
        x, table = lib(np.eye(200)), lib(matrix)
        kernel = lambda a, b: a @ table @ b.mT  # noqa: E731
    with pytest.raises(ValueError, match="not symmetric"):
        anypca.fit_kernel(x, 2, kernel=kernel)
