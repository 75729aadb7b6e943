"""What a GPU needs, checked without one."""

import dataclasses
import re

import backends
import numpy as np
import problems
import pytest
import torch
from hard_inputs import HARD
from oracle import assert_contract, centred, everyday, planted
from pretend_cuda import PretendCuda
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import anypca
from anypca._backend import backend_of, torch_devices
from anypca._backend import torch as torch_backend

X = everyday()
SAME_SHAPE = [case for case, make in HARD.items() if make(np.float32)[0].shape == (3000, 60)]


@pytest.fixture(params=["plain", "tf32", "hidden-tf32"])
def gpu(request, monkeypatch):
    """torch on a stand-in for CUDA. With "mps" it makes the choices of Apple's devices."""
    monkeypatch.setattr(torch_backend, "_backends", {})
    switch = torch.backends.cuda.matmul
    before, switch.fp32_precision = (
        switch.fp32_precision,
        "tf32" if request.param == "tf32" else "ieee",
    )
    if request.param == "mps":
        monkeypatch.setitem(torch_devices.KINDS, "cuda", torch_devices.MpsBackend)
    with PretendCuda(hidden_tf32=request.param == "hidden-tf32") as device:
        lib = backends.load("torch-cuda")
        lib.meter = device.meter
        yield lib
    switch.fp32_precision = before


def on(*settings):
    return pytest.mark.parametrize("gpu", settings, indirect=True)


def tune(monkeypatch, **constants):
    cuda = torch_devices.CudaBackend
    monkeypatch.setattr(cuda, "profile", dataclasses.replace(cuda.profile, **constants))


def operations(work, kind):
    return sum(kernel[2] for kernel in work.kernels if kernel[3] == kind)


@on("plain", "tf32", "hidden-tf32", "mps")
@pytest.mark.parametrize("case", HARD)
@pytest.mark.usefixtures("both_routes")
def test_hard_inputs_meet_the_contract(gpu, case):
    x, k = HARD[case](np.float32)
    model, scores = anypca.fit_transform(gpu(x), k)
    assert_contract(gpu, model, x)
    gpu.assert_close(scores, centred(x) @ gpu.read(model.components).T, 0.1)


@on("plain", "hidden-tf32")
@pytest.mark.parametrize("case", SAME_SHAPE)
@pytest.mark.usefixtures("pipeline")
def test_hard_inputs_after_half_precision_products(gpu, case, monkeypatch):
    monkeypatch.setattr("anypca._solvers.covariance._half_pays", lambda *_: True)
    x, k = HARD[case](np.float32)
    for rows in (x, x.T.copy()):
        with gpu.meter() as work:
            model = anypca.fit(gpu(rows), k)
        assert operations(work, "half")
        assert_contract(gpu, model, rows)


@on("plain", "hidden-tf32")
@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.usefixtures("pipeline")
def test_a_first_pass_that_leaves_the_mean_in(gpu, is_half, monkeypatch, request):
    tune(monkeypatch, unshifted_entries=0)
    monkeypatch.setattr("anypca._solvers.covariance._half_pays", lambda *_: is_half)
    for case in SAME_SHAPE:
        x, k = HARD[case](np.float32)
        assert_contract(gpu, anypca.fit(gpu(x), k), x)
    for seed in range(600 if request.config.getoption("long") else 6):
        problem = problems.problem(seed, np.float32, problems.SMALL)
        options = {n: gpu(a) if n == "weights" else a for n, a in problem.options.items()}
        misses = problems.misses(gpu, anypca.fit(gpu(problem.x), problem.k, **options), problem)
        if is_half:  # Exact scores are promised for small data, which never takes this route.
            misses.pop("scores")
        assert {name for name, share in misses.items() if not share <= 1} == set(), problem.name


@on("plain")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mean", [0, 4, 100])
@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.usefixtures("pipeline")
def test_half_precision_data_is_summed_as_it_lies(gpu, dtype, mean, is_half, monkeypatch):
    tune(monkeypatch, unshifted_entries=0)
    monkeypatch.setattr("anypca._solvers.covariance._half_pays", lambda *_: is_half)
    x = gpu(centred(everyday(5000, 40)) + mean).to(dtype)
    assert_contract(gpu, anypca.fit(x, 5), gpu.read(x.float()))


@on("tf32", "hidden-tf32")
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_under_tf32_a_stream_multiplies_float16_parts(gpu, size):
    x = np.random.default_rng(0).normal(size=(2200, 520)) * np.logspace(0, -3, 520)
    x = (size * x).astype(np.float32)
    with gpu.meter() as work:
        model = anypca.fit_stream(gpu(x).split(1100), 8)
    assert_contract(gpu, model, x)
    assert operations(work, "half") > 2 * x.size * 520


@on("plain")
def test_a_float32_eigh_that_falls_short_is_polished_without_float64(gpu, monkeypatch):
    sizes, eigh = [], torch.linalg.eigh

    def watched(matrix):
        sizes.append((matrix.dtype, matrix.shape[-1]))
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", watched)
    tune(monkeypatch, largest_float64_eigh=256)
    x = planted(3000, 400, np.arange(1, 401) ** -0.7, dtype=np.float32)
    assert_contract(gpu, anypca.fit(gpu(x)), x)
    assert [dtype for dtype, size in sizes if size == 400] == [torch.float32]
    assert (torch.float64, 32) in sizes


@on("plain", "tf32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_large_fit_runs_on_tensor_cores_with_little_float64(gpu, dtype):
    x = gpu(planted(4200, 1100, np.arange(1, 1101) ** -0.5)).to(dtype)
    with gpu.meter() as work:
        model = anypca.fit(x, 16)
    assert_contract(gpu, model, gpu.read(x.float()))
    product = 4200 * 1100**2
    assert operations(work, "half") > product
    assert operations(work, "float32") + operations(work, "tf32") / 3 < product / 2
    assert operations(work, "float64") < product / 50


@on("tf32", "hidden-tf32")
def test_under_tf32_thin_data_is_rounded_to_half_instead_of_split(gpu):
    x = everyday(400_000, 32)
    with gpu.meter() as work:
        model = anypca.fit(gpu(x), 4)
    assert_contract(gpu, model, gpu.read(gpu(x)))
    assert operations(work, "half") >= 2 * x.size * 32


@on("plain")
def test_a_small_fit_waits_only_for_its_eigh_and_its_verdict(gpu):
    x = gpu(X)
    with gpu.meter() as work:
        model = anypca.fit(x, 3)
    assert work.waits == 2
    assert_contract(gpu, model, gpu.read(x))


@on("plain")
def test_a_stack_is_solved_by_batched_kernels(gpu):
    stack = np.random.default_rng(0).normal(size=(40, 100, 140)) / np.arange(1, 141) ** 0.5
    with gpu.meter() as work:
        model = anypca.fit(gpu(stack), 3, stacked=True)
    exact = np.linalg.svd(stack - stack.mean(1, keepdims=True), compute_uv=False)
    assert gpu.read(model.singular_values) == pytest.approx(exact[:, :3], rel=5e-5)
    assert work.parts("H100")["factorisations"] < 40 * 100 * 12e-6 / 10


@on("plain", "mps")
@pytest.mark.parametrize("case", ["outlier_columns", "ill_conditioned_tall", "pure_noise"])
def test_krylov_iteration(gpu, case):
    x, k = HARD[case](np.float32)
    assert_contract(gpu, anypca.fit(gpu(x), k, solver="randomized"), x)


@on("plain", "tf32", "hidden-tf32", "mps")
def test_streams_kernels_and_layers(gpu):
    x, k = HARD["ill_conditioned_tall"](np.float32)
    assert_contract(gpu, sum(map(anypca.moments, gpu(x).split(500))).fit(k), x)
    gpu.assert_close(anypca.fit_kernel(gpu(X), 3).scores, anypca.fit_kernel(X, 3).scores)
    gpu.assert_close(anypca.torch.PCA(12, 3).fit(gpu(X))(gpu(X)), anypca.fit_transform(X, 3)[1])


@on("mps")
@pytest.mark.parametrize(("n", "levels"), [(5000, 3), (30_000, 3), (4000, 10)])
def test_one_hot_columns_where_the_cpu_takes_the_qr(gpu, n, levels):
    for seed in range(5):
        x = np.eye(levels)[np.random.default_rng(seed).integers(0, levels, n)]
        assert_contract(gpu, anypca.fit(gpu(x)), x)


@on("mps")
def test_apple_devices_are_given_no_float64(gpu):
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not (
                isinstance(result, torch.Tensor)
                and result.dtype == torch.float64
                and result.is_cuda
            )
            return result

    x, k = HARD["ill_conditioned_tall"](np.float32)
    with Watch():
        models = anypca.fit(gpu(x), k), anypca.fit_stream(gpu(x).split(500), k)
    for model in models:
        assert_contract(gpu, model, x)


def test_lowered_precision_is_noticed_whenever_it_begins(monkeypatch):
    monkeypatch.setattr(torch_backend, "_backends", {})
    x = everyday(300, 200)
    with PretendCuda() as device:
        gpu = backends.load("torch-cuda")
        model = anypca.fit(gpu(x), 5)
        device.hidden_tf32 = True
        gpu.assert_close(model.transform(gpu(x)), centred(x) @ gpu.read(model.components).T, 0.1)


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("solver", ["covariance", "randomized"])
def test_sparse_data_with_a_gpus_profile(solver, monkeypatch):
    monkeypatch.setattr(torch_devices.CpuBackend, "profile", torch_devices.CudaBackend.profile)
    lib, x = (
        backends.load("torch"),
        everyday(200, 40) * (np.arange(200 * 40).reshape(200, 40) % 7 < 2),
    )
    assert_contract(lib, anypca.fit(lib(x).to_sparse_csr(), 3, solver=solver), x)


@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize(("shape", "k"), [((4000, 600), 12), ((4000, 300), 300), ((600, 8000), 20)])
def test_torchs_products_for_either_kind_of_processor(convolves, shape, k, monkeypatch):
    lib, x = backends.load("torch"), everyday(*shape)
    monkeypatch.setattr(backend_of(lib(x)), "_convolves", convolves)
    model, scores = anypca.fit_transform(lib(x), k)
    assert_contract(lib, model, x)
    lib.assert_close(scores, centred(x) @ lib.read(model.components).T)


@on("plain")
@pytest.mark.parametrize("copies", [1, 30])
@pytest.mark.usefixtures("pipeline")
def test_a_covariance_fit_reads_four_values_and_waits_for_one_eigh(gpu, copies):
    # Columns of unlike size take one more, for the finer judgement.
    for x, waits in [(everyday(3000, 60), 5), (HARD["outlier_columns"](np.float32)[0], 6)]:
        x = gpu(np.tile(x, (copies, 1)))
        with gpu.meter() as work:
            anypca.fit(x, 10)
        assert work.waits == waits


@on("plain")
def test_a_batch_waits_once_and_a_transform_twice(gpu):
    x, model = gpu(X), anypca.fit(gpu(X), 3)
    with gpu.meter() as few:
        anypca.fit_stream(x.split(20), 3)
    with gpu.meter() as many:
        anypca.fit_stream(x.split(2), 3)
    assert many.waits - few.waits == 90
    with gpu.meter() as work:
        model.transform(x)
    assert work.waits == 2  # The probe of the products' precision, and the check for NaN.


def everything(x):
    model, scores = anypca.fit_transform(x, 4, standardize=True)
    kernel = anypca.fit_kernel(x, 2)
    return [
        model.components,
        model.inverse_transform(scores),
        model.log_likelihood(x),
        anypca.fit(x.T, 4, solver="gram").components,
        anypca.whiten(x, eps=0.1),
        kernel.inverse_transform(kernel.transform(x)),
        anypca.fit_kernel(x, 2, landmarks=50).scores,
    ]


def test_torch_work_stays_on_its_device_and_reads_nothing():
    for result in everything(torch.empty(300, 40, device="meta")):
        assert (result.device.type, result.dtype) == ("meta", torch.float32)
    with FakeTensorMode():
        assert anypca.fit(torch.empty(300, 40), 4).components.shape == (4, 40)


def test_arrays_past_two_to_the_31_elements_are_cut_into_bounded_blocks():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result._is_view():
                self.size = max(self.size, result.numel())
            return result

    x = torch.empty(2_200_000, 1024, dtype=torch.bfloat16, device="meta")
    with Largest() as largest:
        assert anypca.fit_transform(x, 16)[1].shape == (2_200_000, 16)
    assert largest.size <= 2**26


def test_no_jax_product_is_left_at_tf32():
    import jax

    def with_gradients(x):
        randomized = anypca.fit(x, 2, solver="randomized").components
        gradient = jax.grad(lambda x: anypca.whiten(x).max() + anypca.fit_kernel(x, 2).scores.max())
        return everything(x), randomized, gradient(x)

    traced = jax.jit(with_gradients).trace(jax.ShapeDtypeStruct((500, 40), np.float32))
    products = re.findall(r".*dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert len(products) > 20
    assert all("HIGHEST" in product for product in products)
