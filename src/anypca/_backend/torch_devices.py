"""What torch does differently on a CPU, on CUDA and on Apple's MPS."""

import contextlib
import functools
from typing import Any

import torch

from anypca import _tuning
from anypca._backend.portable import PRODUCT_TERMS, Array, DType
from anypca._backend.torch import TorchBackend
from anypca._backend.torch_transforms import is_plain

_LARGE_PRODUCT = 2**22  # Multiplications past which a product's kernel matters more than its call.
_NARROWEST_CONVOLUTION = 8
_NARROWEST_WEIGHT_GRADIENT = 16
_WIDEST_WEIGHT_GRADIENT = 512
_WORTH_A_COPY = 96  # Columns of a product, for which an operand is made contiguous.
_LARGEST_REUSED = 31 * _tuning.MEGABYTE
_STRIP_ROWS = 128
_HALF_NORM = 2.0**15  # No entry of a column of this length overflows float16.
_NORM_TERMS = 128  # Unlike a sum, a norm may add its terms in order.
_HALVES = torch.float16, torch.bfloat16  # A kernel widens these as it reads them.


class CudaBackend(TorchBackend):
    profile = _tuning.TENSOR_CORES

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._rounds_unseen: bool | None = None

    def session(self) -> contextlib.AbstractContextManager[Any]:
        self._rounds_unseen = None  # A driver's override shows in no switch, so probe again.
        return super().session()

    def rounds_products(self) -> bool:
        if _matmul_precision("cuda") == "tf32":
            return True
        if self._rounds_unseen is None and self._can_probe():
            with super().session():
                self._rounds_unseen = self.probe(self.product)
        return bool(self._rounds_unseen)

    def _can_probe(self) -> bool:
        """Reading a value would stop a compiler, or the recording of a CUDA graph."""
        if self.is_capturing() or self.is_traced(torch.empty(0, device=self.device)):
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def product(self, a: Array, b: Array) -> Array:
        if a.dtype != torch.float16:
            return a @ b
        if torch.backends.cuda.matmul.allow_fp16_accumulation:  # Then torch refuses `out_dtype`.
            return a.float() @ b.float()
        if a.ndim == 2:
            return torch.mm(a, b, out_dtype=torch.float32)
        products = torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32)
        return products.unflatten(0, a.shape[:-2])

    def gram(self, a: Array) -> Array:
        is_large = min(a.shape[-2:]) >= self.profile.quick_panel_width
        if not (is_large and self.would_round(a) and is_plain(a)):
            return super().gram(a)
        # float16 has TF32's eleven bits at twice the speed, if the columns are brought in range.
        units = self.nonzero(self.column_dots(a, a).sqrt()) / _HALF_NORM
        gains = 1 / units
        high = self.affine(a, gains, None, torch.float16)
        excess = torch.addcmul(high, a, -gains, out=torch.empty_like(high))
        return self._gram_of_parts(high, excess) * units * units.mT

    def subtract(self, x: Array, origin: Array) -> Array:
        if x.dtype in _HALVES:
            return x - origin
        return super().subtract(x, origin)

    def column_moments(self, a: Array) -> tuple[Array, Array]:
        if not is_plain(a):
            return super().column_moments(a)
        variances, means = torch.var_mean(a, dim=-2, keepdim=True, correction=0)  # One pass.
        return a.shape[-2] * means, a.shape[-2] * torch.addcmul(variances, means, means)

    def column_dots(self, a: Array, b: Array) -> Array:
        if b is a and is_plain(a):
            return self.column_moments(a)[1]
        return super().column_dots(a, b)

    def moments_in(self, x: Array, dtype: DType) -> tuple[Array, Array]:
        if x.dtype not in _HALVES:
            return super().moments_in(x, dtype)
        pieces, rest = self._pieces(x, _NORM_TERMS)
        norms = torch.linalg.vector_norm(pieces, dim=-2, dtype=dtype)
        squares = self.column_sums(norms * norms)
        if rest is not None:
            squares += self.column_sums(rest.to(dtype) ** 2)
        return x.sum(dim=-2, keepdim=True, dtype=dtype), squares

    def affine(self, x: Array, gains: Array, offsets: Array | None, dtype: DType) -> Array:
        if not (is_plain(x) and is_plain(gains)):
            return super().affine(x, gains, offsets, dtype)
        x = x if x.dtype in _HALVES else x.to(gains.dtype)
        result = torch.empty_like(x, dtype=dtype)  # Written in one pass.
        if offsets is None:
            return torch.mul(x, gains, out=result)
        return torch.addcmul(offsets, x, gains, out=result)

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        if name == "svd":
            options["driver"] = "gesvd"  # The default, Jacobi's method, is less accurate.
        return super().factorise(name, a, **options)


class MpsBackend(TorchBackend):
    """It has no float64, `eigh` or `svd`, so factorisations run on the CPU."""

    profile = _tuning.MPS
    wide = torch.float32

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        result = super().factorise(name, a.cpu(), **options)
        if isinstance(result, tuple):
            return tuple(part.to(self.device) for part in result)
        return result.to(self.device)


class CpuBackend(TorchBackend):
    profile = _tuning.TORCH_CPU

    @functools.cached_property
    def _convolves(self) -> bool:
        """MKL avoids AVX-512 on AMD, and oneDNN does not. But it may have been told to round."""
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # No Intel processor has it.
        return has_avx512 and is_amd and not self.probe(_convolve)

    def working_on(self, size: int) -> contextlib.AbstractContextManager[Any]:
        if size > self.profile.block_bytes:
            # Once glibc has freed a buffer this large, it stops mapping each block anew.
            torch.empty(_LARGEST_REUSED, dtype=torch.uint8, device="cpu")
        return super().working_on(size)

    def product(self, a: Array, b: Array) -> Array:
        if a.dtype == torch.float32 and _matmul_precision("mkldnn") in ("tf32", "bf16"):
            # The switch is process-wide and not ours to change, but it leaves float64 alone.
            return (a.double() @ b.double()).float()
        if self._suits_onednn(a, b):
            return _convolve(a, b)
        if a.ndim > 2 and 8 * b.shape[-1] < a.shape[-2]:
            return (b.mT @ a.mT).mT  # Over a stack, MKL is quicker with the short factor first.
        return a @ b

    matmul = product

    def gram(self, a: Array) -> Array:
        """torch has no symmetric product, so compute panels of a triangle and mirror them."""
        width, panel = a.shape[-1], int(self.profile.panel_width)
        if width < 2 * panel or a.ndim > 2 or not is_plain(a):
            return self.inner(a, a)
        if len(a) > 2 * PRODUCT_TERMS:  # Its pieces would make a stack, which oneDNN is not given.
            return self.reduce_blocks(self.gram, [a], PRODUCT_TERMS)
        is_convolved = self._suits_onednn(a.mT, a)
        if is_convolved and a.stride(1) == 1 and width < 4 * panel:  # The copy would not pay.
            return self.inner(a, a)
        columns = _transposed(a) if is_convolved else a.mT
        result = a.new_empty((width, width))
        for start in range(0, width, panel):
            stop = start + panel
            strip = self.inner(columns[start:].mT, columns[start:stop].mT)
            result[start:, start:stop] = strip
            result[start:stop, stop:] = strip[panel:].mT
        return result

    def _suits_onednn(self, a: Array, b: Array) -> bool:
        return (
            not self.is_capturing()
            and a.ndim == b.ndim == 2
            and a.numel() * b.shape[1] >= _LARGE_PRODUCT
            and min(*a.shape, b.shape[1]) >= _NARROWEST_CONVOLUTION
            and (b.shape[1] >= _WORTH_A_COPY or a.is_contiguous() or a.mT.is_contiguous())
            and a.dtype == torch.float32
            and torch.backends.mkldnn.enabled
            and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")
            and is_plain(a)
            and is_plain(b)
            and not self.is_traced(a)
            and self._convolves
        )


KINDS = {"cpu": CpuBackend, "cuda": CudaBackend, "mps": MpsBackend}


def _matmul_precision(library: str) -> str:
    if torch.compiler.is_dynamo_compiling():  # It cannot read the switch.
        from anypca._backend.torch_constant import as_constant

        return as_constant(_matmul_precision, library)
    return getattr(torch.backends, library).matmul.fp32_precision


def _convolve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a·b as a 1×1 convolution, or its gradient, which go to oneDNN."""
    filters = b.mT[:, :, None, None]
    if a.stride(1) == 1:
        return torch.conv2d(_as_pixels(a), filters)[0, :, :, 0].mT
    if b.shape[1] < _NARROWEST_WEIGHT_GRADIENT:
        return (b.mT @ a.mT).mT
    if b.shape[1] > _WIDEST_WEIGHT_GRADIENT:
        return torch.conv2d(a.mT.contiguous()[None, :, :, None], filters)[0, :, :, 0].mT
    shape = (a.shape[0], b.shape[1], 1, 1)
    return torch.nn.grad.conv2d_weight(_as_pixels(b), shape, _as_pixels(a.mT))[:, :, 0, 0]


def _as_pixels(a: torch.Tensor) -> torch.Tensor:
    """A one-pixel-wide image with a channel for each column."""
    return a.contiguous()[None, :, None, :].permute(0, 3, 1, 2)


def _transposed(a: torch.Tensor) -> torch.Tensor:
    """A contiguous aᵀ. In strips the copy stays in cache, and runs on all threads."""
    if a.stride(0) == 1:
        return a.mT.contiguous()
    return torch.cat([strip.mT for strip in a.split(_STRIP_ROWS)], dim=1)
