"""What a GPU needs, checked without one."""

import copy
import re

import backends
import numpy as np
import pytest
import torch
from hard_inputs import HARD
from oracle import assert_contract, everyday
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import anypca

X = everyday()


@pytest.fixture(params=["cuda", "mps"])
def as_gpu(request, monkeypatch):
    """torch on the CPU, making the choices that it would make on this kind of device."""
    from anypca._backend import backend_of
    from anypca._backend.torch import TorchBackend

    lib, real = backends.load("torch"), backend_of(torch.zeros(1))
    pretend = copy.copy(TorchBackend(torch.device(request.param)))
    for name, value in vars(pretend).items():
        if name != "device":
            monkeypatch.setattr(real, name, value)
    with Watch() as lib.watch:
        yield lib
    if request.param == "mps":
        assert not lib.watch.saw_float64


class Watch(TorchFunctionMode):
    """Counts the reads of values, each of which would wait for the device."""

    reads, saw_float64 = 0, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("__bool__", "__float__", "__int__", "__index__", "item", "numpy", "tolist")
        self.reads += function.__name__ in names
        result = function(*args, **(kwargs or {}))
        self.saw_float64 |= isinstance(result, torch.Tensor) and result.dtype == torch.float64
        return result

    def reads_in(self, function, *args, **options):
        before = self.reads
        function(*args, **options)
        return self.reads - before


@pytest.mark.parametrize("case", HARD)
def test_the_gpu_routes_meet_the_contract(as_gpu, case):
    x, k = HARD[case](np.float32)
    assert_contract(as_gpu, anypca.fit(as_gpu(x), k), x)


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("solver", ["covariance", "randomized"])
def test_sparse_data_on_the_gpu_routes(as_gpu, solver):
    x = X * (np.random.default_rng(0).random(X.shape) < 0.3)
    assert_contract(as_gpu, anypca.fit(as_gpu(x).to_sparse_csr(), 3, solver=solver), x)


def test_streams_kernels_and_layers_on_the_gpu_routes(as_gpu):
    x, k = HARD["ill_conditioned_tall"](np.float32)
    assert_contract(as_gpu, sum(map(anypca.moments, as_gpu(x).split(500))).fit(k), x)
    as_gpu.assert_close(anypca.fit_kernel(as_gpu(X), 3).scores, anypca.fit_kernel(X, 3).scores)
    as_gpu.assert_close(
        anypca.torch.PCA(12, 3).fit(as_gpu(X))(as_gpu(X)), anypca.fit_transform(X, 3)[1]
    )


@pytest.mark.parametrize(
    "case", ["outlier_columns", "large_mean", "constant_columns", "ill_conditioned_tall"]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_covariance_fit_reads_at_most_four_values(as_gpu, case, weighted, monkeypatch):
    x, k = HARD[case](np.float32)
    x, weights = as_gpu(np.tile(x, (30, 1))), torch.ones(90_000) if weighted else None
    for name in ("block_bytes", "most_block_bytes"):
        monkeypatch.setattr(anypca._backend.backend_of(x), name, 2**18)
    assert as_gpu.watch.reads_in(anypca.fit, x, k, weights=weights) <= 4


def test_reads_per_krylov_pass_and_per_batch(as_gpu, monkeypatch):
    from anypca._view.dense import DenseView

    passes, product = [], DenseView.product
    monkeypatch.setattr(DenseView, "product", lambda *args: passes.append(1) or product(*args))
    x = as_gpu(HARD["pure_noise"](np.float32)[0])
    assert as_gpu.watch.reads_in(anypca.fit, x, 10, solver="randomized") <= len(passes) + 4
    assert as_gpu.watch.reads_in(anypca.fit_stream, as_gpu(X).split(2), 3) <= 100 + 8
    assert as_gpu.watch.reads_in(anypca.fit(x, 3).transform, x) == 1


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
