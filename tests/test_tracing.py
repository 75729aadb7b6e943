"""jit, vmap, autocast and half precision."""

import contextlib

import numpy as np
import pytest
from hard_inputs import HARD
from oracle import assert_contract, centred, contract_error, everyday

import anypca

pytestmark = pytest.mark.only("torch", "jax")

X = everyday()
SAME_SHAPE = [
    make
    for make in HARD.values()
    if (make(np.float32)[0].shape, make(np.float32)[1]) == ((3000, 60), 10)
]


def vmap(lib, function):
    if lib.name.startswith("torch"):
        import torch

        return torch.func.vmap(function)
    import jax

    return jax.jit(jax.vmap(function))


@pytest.mark.parametrize("wide", [False, True])
def test_the_contract_holds_under_vmap(lib, wide):
    stack = np.stack([make(lib.dtype)[0].T if wide else make(lib.dtype)[0] for make in SAME_SHAPE])

    def fit(x):
        model = anypca.fit(x, 10)
        return model.singular_values, model.components

    values, components = map(lib.read, vmap(lib, fit)(lib(stack)))
    for i, x in enumerate(stack):
        assert contract_error(values[i], components[i], x, lib.dtype) <= 1


@pytest.mark.only("jax")
@pytest.mark.x64
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_the_contract_holds_under_jit(lib, solver):
    import jax

    fit = jax.jit(lambda x: anypca.fit(x, 10, solver=solver))
    for make in SAME_SHAPE:
        x = make(lib.dtype)[0]
        assert_contract(lib, fit(lib(x)), x)


@pytest.mark.only("jax")
def test_auto_gives_up_a_slow_iteration_under_jit(lib):
    import jax

    fit = jax.jit(lambda x: anypca.fit(x, 2))
    noise = np.random.default_rng(0).normal(size=(2200, 1900)).astype(np.float32)
    for x in (noise, noise / np.arange(1, 1901, dtype=np.float32)):
        model = fit(lib(x))
        assert model.solver == ("covariance" if lib.name == "jax-gpu" else "randomized")
        assert_contract(lib, model, x)


@pytest.mark.only("jax")
@pytest.mark.filterwarnings("error::UserWarning")
def test_float64_steps_survive_a_vmap_of_compiled_code(lib):
    import jax

    def fit(x):
        return anypca.fit(x, 3), (anypca.moments(x[:300]) + anypca.moments(x[300:])).fit(3)

    x = everyday(500, 300)
    x[:, 7] *= 1e5
    for models in jax.vmap(jax.jit(fit))(lib(x[None])):
        assert_contract(lib, models[0], x.astype(lib.dtype))


def test_methods_whitening_and_kernels_under_vmap(lib):
    def results(x):
        model, kernel = anypca.fit(x, 4, standardize=True), anypca.fit_kernel(x, 3)
        return (
            model.inverse_transform(model.transform(x)),
            model.log_likelihood(x) + model.hotelling_t2(x) + model.reconstruction_error(x),
            anypca.whiten(x, eps=0.1),
            kernel.transform(x),
            anypca.fit_kernel(x, 3, landmarks=200).explained_variance,
        )

    together = vmap(lib, results)(lib(np.stack([X, everyday(seed=1)])))
    for actual, expected in zip(together, results(X), strict=True):
        lib.assert_close(actual[0], expected)


@pytest.mark.only("jax")
def test_models_are_pytrees(lib):
    import jax

    x = everyday(1000, 6)
    for fit in (
        lambda x: anypca.fit(x, 4),
        lambda x: anypca.fit(x).whitening(),
        lambda x: anypca.fit_kernel(x, 4),
    ):
        model = jax.jit(fit)(lib(x))
        lib.assert_close(
            jax.jit(lambda m, x: m.transform(x))(model, lib(x)), fit(x).transform(x), 10
        )


@pytest.mark.only("jax")
def test_a_model_from_vmap_is_a_stack(lib):
    stack = np.stack([X, everyday(seed=1)])
    model = vmap(lib, lambda x: anypca.fit(x, 4))(lib(stack))
    lib.assert_close(model.transform(lib(stack)), anypca.fit_transform(stack, 4, stacked=True)[1])
    lib.assert_close(
        model.explained_variance, anypca.fit(stack, 4, stacked=True).explained_variance
    )


def test_nan_comes_out_under_tracing(lib):
    stack = np.stack([X, X])
    stack[1, 3, 3] = np.nan
    for fit in (anypca.fit, anypca.fit_kernel):
        variances = lib.read(vmap(lib, lambda x, fit=fit: fit(x, 4).explained_variance)(lib(stack)))
        assert np.isfinite(variances[0]).all()
        assert np.isnan(variances[1]).all()


@pytest.mark.parametrize("k", [0.9, "mle"])
def test_a_count_from_the_data_is_refused_under_tracing(lib, k):
    with pytest.raises(ValueError, match="shape of the result would depend on the data"):
        vmap(lib, lambda x: anypca.fit(x, k).mean)(lib(X[None]))


@pytest.mark.only("torch")
def test_randomized_is_refused_under_torch_vmap(lib):
    with pytest.raises(ValueError, match="randomized"):
        vmap(lib, lambda x: anypca.fit(x, 2, solver="randomized").mean)(lib(everyday(60, 30)[None]))


@pytest.mark.only("torch")
def test_torch_func_gradients_under_vmap(lib):
    import torch

    def loss(x):
        return (anypca.whiten(x, eps=0.1) ** 3).sum()

    x = lib(X).requires_grad_()
    loss(x).backward()
    lib.assert_close(torch.func.vmap(torch.func.grad(loss))(lib(X[None]))[0], lib.read(x.grad), 10)


@pytest.mark.single
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision(lib, name):
    import array_api_compat

    x = lib(everyday(70_000, 40) * 50)
    xp = array_api_compat.array_namespace(x)
    half = xp.astype(x, getattr(xp, name))
    exact = lib.read(xp.astype(half, xp.float32))
    model, scores = anypca.fit_transform(half, 5)
    assert_contract(lib, model, exact)
    assert scores.dtype == model.inverse_transform(scores).dtype == half.dtype
    expected = centred(exact) @ lib.read(model.components).T
    np.testing.assert_allclose(
        lib.read(xp.astype(scores, xp.float32)), expected, rtol=2**-8, atol=1e-3
    )


@contextlib.contextmanager
def lowered_precision(how, device):
    import torch

    if how == "autocast":
        with torch.autocast(device.type, torch.bfloat16):
            yield
        return
    library, setting = (
        (torch.backends.cuda, "tf32") if device.type == "cuda" else (torch.backends.mkldnn, "bf16")
    )
    before, library.matmul.fp32_precision = library.matmul.fp32_precision, setting
    try:
        yield
        assert library.matmul.fp32_precision == setting
    finally:
        library.matmul.fp32_precision = before


@pytest.mark.only("torch")
@pytest.mark.single
@pytest.mark.parametrize("how", ["autocast", "switch"])
@pytest.mark.parametrize("solver", ["auto", "gram", "randomized"])
def test_lowered_matmul_precision_is_not_felt(lib, how, solver):
    x = everyday(900, 300)
    with lowered_precision(how, lib(x).device):
        model, scores = anypca.fit_transform(lib(x), 10, solver=solver)
        layer_scores = anypca.torch.PCA.from_model(model)(lib(x))
        kernel_scores = anypca.fit_kernel(lib(x), 3).transform(lib(x))
    assert_contract(lib, model, x)
    for actual in (scores, layer_scores):
        lib.assert_close(actual, centred(x) @ lib.read(model.components).T, 0.1)
    lib.assert_close(kernel_scores, anypca.fit_kernel(x, 3).scores, 10)
