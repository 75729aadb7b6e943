"""PyTorch, on any of its devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import array_api_compat.torch as xp
import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from anypca._backend.portable import MEGABYTE, Array, Backend, DType, has_rows
from anypca._backend.torch_order import FirstOrder

T = TypeVar("T")

_PANEL = 128
_LARGE_PRODUCT = 2**23  # Multiplications past which a product's kernel matters more than its call.


_backends: dict[torch.device, "TorchBackend"] = {}  # torch.compile would ignore functools.cache.


def torch_backend(device: torch.device) -> "TorchBackend":
    if device not in _backends:
        _backends.setdefault(device, TorchBackend(device))
    return _backends[device]


class TorchBackend(Backend):
    block_bytes = 4 * MEGABYTE
    most_block_bytes = 30 * MEGABYTE  # Past 32, glibc maps fresh pages for each block.
    product_rows = 2048

    def __init__(self, device: torch.device) -> None:
        super().__init__(xp, device)
        self.on_gpu = device.type != "cpu"
        self.factorises = device.type != "mps"
        self.wide = torch.float32 if device.type == "mps" else torch.float64
        self._has_avx512 = not self.on_gpu and torch.backends.cpu.get_cpu_capability() == "AVX512"
        if self.on_gpu:
            self.block_bytes = self.most_block_bytes = 256 * MEGABYTE

    def is_float(self, dtype: DType) -> bool:
        return dtype.is_floating_point

    def is_integer(self, dtype: DType) -> bool:
        return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)

    def bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize

    def cast(self, a: Array, dtype: DType) -> Array:
        return a.to(dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        return (a.float() if a.dtype == torch.bfloat16 else a).numpy(force=True)

    def from_numpy(self, a: np.ndarray, dtype: DType) -> Array:
        native = np.array(a, dtype=a.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(native).to(dtype).to(self.device)

    def adopt(self, a: Array, source: Backend, dtype: DType) -> Array:
        if not isinstance(source, TorchBackend):
            return super().adopt(a, source, dtype)
        # Narrow before the move and widen after it: either device may lack float64.
        return (
            a.to(self.device).to(dtype) if dtype == torch.float64 else a.to(dtype).to(self.device)
        )

    def copy(self, a: Array) -> Array:
        return a.clone(memory_format=torch.contiguous_format)

    def session(self) -> contextlib.AbstractContextManager[Any]:
        kind = self.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def is_traced(self, a: Array) -> bool:
        if not isinstance(a, torch.Tensor):
            return False
        *_, innermost = _wrappings(a)
        return innermost.ndim > a.ndim or a.is_meta or isinstance(innermost, FakeTensor)

    def is_capturing(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def stop_gradient(self, a: Array) -> Array:
        return a.detach()

    def may_differentiate(self, a: Array) -> bool:
        return isinstance(a, torch.Tensor) and _carries_gradient(a)

    def differentiable(self, plain: Callable[..., T], ruled: Callable[..., T], *inputs: Array) -> T:
        return ruled(*(FirstOrder.apply(a) if _carries_gradient(a) else a for a in inputs))

    def working_on(self, size: int) -> contextlib.AbstractContextManager[Any]:
        if size > self.block_bytes and not self.on_gpu:
            # Once glibc has freed a buffer this large, it stops mapping each block anew.
            torch.empty(31 * MEGABYTE, dtype=torch.uint8, device="cpu")
        return super().working_on(size)

    def blocks(self, operands: Sequence[Array], rows: int) -> list[Callable[[], list[Array]]]:
        if not getattr(operands[0], "requires_grad", False):
            return super().blocks(operands, rows)
        # The backward pass of each slice would allocate the whole array; that of a split does once.
        split = [a.split(rows, dim=-2) if has_rows(a) else None for a in operands]

        def cut(i: int) -> list[Array]:
            return [parts[i] if parts else a for a, parts in zip(operands, split, strict=True)]

        return [functools.partial(cut, i) for i in range(len(split[0] or ()))]

    def map_blocks(
        self, function: Callable[..., Array], operands: Sequence[Array], rows: int
    ) -> Array:
        if self.is_capturing():  # The loop would be unrolled, and compiled anew for each length.
            return function(*operands)
        return super().map_blocks(function, operands, rows)

    def can_assemble(self, block: Array) -> bool:
        return _is_plain(block)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.dtype == torch.float32 and self.lowers_precision():
            # The switch is process-wide and not ours to change, but it leaves float64 alone.
            return (a.double() @ b.double()).float()
        if self._suits_onednn(a, b):
            return _convolve(a, b)
        if a.ndim > 2 and not self.on_gpu and 8 * b.shape[-1] < a.shape[-2]:
            return (b.mT @ a.mT).mT  # Over a stack, MKL is quicker with the short factor first.
        return a @ b

    def compact(self, a: Array) -> Array:
        if not self._has_avx512:
            return a
        return a.contiguous() if a.stride(-1) == 1 else a.mT.contiguous().mT

    def lowers_precision(self) -> bool:
        return self.factorises and _matmul_precision(self.device.type) in ("tf32", "bf16")

    def _suits_onednn(self, a: Array, b: Array) -> bool:
        return (
            self._has_avx512
            and not self.is_capturing()
            and a.ndim == b.ndim == 2
            and a.numel() * b.shape[1] >= _LARGE_PRODUCT
            and min(*a.shape, b.shape[1]) >= 16
            and a.dtype == torch.float32
            and torch.backends.mkldnn.enabled
            and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")
            and _is_plain(a)
            and _is_plain(b)
        )

    def gram(self, a: Array) -> Array:
        width = a.shape[-1]
        if self.on_gpu or a.ndim > 2 or not _is_plain(a):
            return super().gram(a)
        is_convolved = self._suits_onednn(a.mT, a)
        if width < (4 if is_convolved and a.stride(1) == 1 else 2) * _PANEL:
            return super().gram(a)
        # torch has no symmetric product, so compute panels of the lower triangle and mirror them.
        columns = _transposed(a) if is_convolved else a.mT
        result = a.new_empty((width, width))
        for start in range(0, width, _PANEL):
            stop = start + _PANEL
            panel = self.inner(columns[start:].mT, columns[start:stop].mT)
            result[start:, start:stop] = panel
            result[start:stop, stop:] = panel[_PANEL:].mT
        return result

    def column_sums(self, a: Array) -> Array:
        return a.sum(dim=-2, keepdim=True)  # Already summed as a tree.

    def exp(self, scratch: Array) -> Array:
        return scratch.exp_()

    def manhattan(self, a: Array, b: Array) -> Array:
        return torch.cdist(a, b, p=1)

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        if self.is_traced(a):
            a = a.nan_to_num(0, 0, 0)  # LAPACK would raise. The fit puts the NaN back.
        if name == "svd" and self.device.type == "cuda":
            options["driver"] = "gesvd"  # The default, Jacobi's method, is less accurate.
        if self.factorises:
            return getattr(torch.linalg, name)(a, **options)
        result = getattr(torch.linalg, name)(a.cpu(), **options)
        if isinstance(result, tuple):
            return tuple(part.to(self.device) for part in result)
        return result.to(self.device)

    def is_definite(self, a: Array) -> bool:
        return bool(self.holds(self.factorise("cholesky_ex", a)[1] == 0))

    def _triangle(self, a: Array) -> Array:
        return self.factorise("qr", a, mode="r")[1]


def _matmul_precision(device_type: str) -> str:
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision


# As torch.compiler.assume_constant_result does, without the second that it takes to import.
vars(_matmul_precision)["_dynamo_marked_constant"] = True


def _convolve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a·b as a 1×1 convolution, or its gradient, which go to oneDNN. MKL avoids AVX-512 on AMD."""
    if a.stride(1) == 1:
        return torch.conv2d(_as_pixels(a), b.mT[:, :, None, None])[0, :, :, 0].mT
    if b.shape[1] > 4 * _PANEL:
        return torch.conv2d(a.mT.contiguous()[None, :, :, None], b.mT[:, :, None, None])[
            0, :, :, 0
        ].mT
    shape = (a.shape[0], b.shape[1], 1, 1)
    return torch.nn.grad.conv2d_weight(_as_pixels(b), shape, _as_pixels(a.mT))[:, :, 0, 0]


def _as_pixels(a: torch.Tensor) -> torch.Tensor:
    """A one-pixel-wide image with a channel for each column."""
    return a.contiguous()[None, :, None, :].permute(0, 3, 1, 2)


def _transposed(a: torch.Tensor) -> torch.Tensor:
    """A contiguous aᵀ. In strips the copy stays in cache, and runs on all threads."""
    return (
        a.mT.contiguous()
        if a.stride(0) == 1
        else torch.cat([part.mT for part in a.split(128)], dim=1)
    )


def _wrappings(a: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor, and the tensors inside it under each `torch.func` transform."""
    yield a
    if (inner := torch.func.debug_unwrap(a, recurse=False)) is not a:
        yield from _wrappings(inner)


def _carries_gradient(a: torch.Tensor) -> bool:
    layers = list(_wrappings(a))
    if torch.is_grad_enabled() and any(layer.requires_grad for layer in layers):
        return True
    if len(layers) == 1:
        return forward_ad.unpack_dual(a).tangent is not None
    # `vmap` adds an axis. Any other transform takes a derivative.
    return len(layers) - 1 > layers[-1].ndim - a.ndim


def _is_plain(a: torch.Tensor) -> bool:
    return torch.func.debug_unwrap(a, recurse=False) is a and not _carries_gradient(a)
