"""PyTorch, on any of its devices."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import array_api_compat.torch as xp
import numpy as np
import torch

from anypca import _tuning
from anypca._backend.portable import ELEVEN_BITS, Array, Backend, DType, has_rows
from anypca._backend.torch_order import SelfAdjoint, vanishing
from anypca._backend.torch_transforms import carries_gradient, is_plain, is_traced
from anypca._backend.trees import map_arrays

T = TypeVar("T")

_WITH_AUTOCAST = ("cpu", "cuda", "mps")  # The compiler of torch 2.11 cannot ask.

_backends: dict[torch.device, "TorchBackend"] = {}  # torch.compile would ignore functools.cache.


def torch_backend(device: torch.device) -> "TorchBackend":
    if device not in _backends:
        from anypca._backend.torch_devices import KINDS

        _backends.setdefault(device, KINDS.get(device.type, TorchBackend)(device))
    return _backends[device]


class TorchBackend(Backend):
    """What torch's devices share. An accelerator of another kind gets this as it is."""

    profile = _tuning.GPU
    wide = torch.float64

    def __init__(self, device: torch.device) -> None:
        super().__init__(xp, device)

    def is_float(self, dtype: DType) -> bool:
        return dtype.is_floating_point

    def is_integer(self, dtype: DType) -> bool:
        return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)

    def bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize

    def cast(self, a: Array, dtype: DType) -> Array:
        return a.to(dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        a = (a.float() if a.dtype == torch.bfloat16 else a).detach()
        if is_plain(a) or self.is_capturing():
            return a.numpy(force=True)
        # Inside `torch.func` it has no memory for NumPy to share.
        return np.array(a.tolist(), str(a.dtype).removeprefix("torch.")).reshape(a.shape)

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

    def describe(self, a: Array) -> str:
        return f"{super().describe(a)} on {self.device}".removesuffix(" on cpu")

    @property
    def host(self) -> Backend:
        return torch_backend(torch.device("cpu"))

    def copy(self, a: Array) -> Array:
        return a.clone(memory_format=torch.contiguous_format)

    def session(self) -> contextlib.AbstractContextManager[Any]:
        kind = self.device.type
        has_autocast = kind in _WITH_AUTOCAST or torch.amp.is_autocast_available(kind)
        if has_autocast and torch.is_autocast_enabled(kind):
            return torch.autocast(kind, enabled=False)
        return contextlib.nullcontext()

    def is_traced(self, a: Array) -> bool:
        return isinstance(a, torch.Tensor) and is_traced(a)

    def holds(self, flags: Array) -> bool | None:
        return None if self.is_traced(flags) else bool(flags.all())

    def is_capturing(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def stop_gradient(self, a: Array) -> Array:
        return a.detach()

    def may_differentiate(self, a: Array) -> bool:
        return isinstance(a, torch.Tensor) and carries_gradient(a)

    def self_adjoint(
        self, function: Callable[[T, Array], Array], constants: T, rows: Array
    ) -> Array:
        # `torch.func` needs to see every tensor as an argument.
        tensors: list[Array] = []
        map_arrays(tensors.append, constants)

        def of_tensors(rows: Array, *tensors: Array) -> Array:
            rest = iter(tensors)
            return function(map_arrays(lambda _: next(rest), constants), rows)

        return SelfAdjoint.apply(of_tensors, rows, *tensors)

    def up_to_second_order(self, a: Array) -> Array:
        return a + vanishing(a)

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
        return is_plain(block)

    def leading_bits(self, a: Array) -> Array:
        return (a.detach().view(torch.int32) & ELEVEN_BITS).view(torch.float32)

    def column_sums(self, a: Array) -> Array:
        return a.sum(dim=-2, keepdim=True)  # Already summed as a tree.

    def first_where(self, flags: Array, values: Array) -> Array:
        return values.gather(-1, flags.max(dim=-1, keepdim=True).indices)

    def finite(self, a: Array) -> Array:
        return a.nan_to_num(0, 0, 0)

    def nonzero(self, a: Array) -> Array:
        return a + (a == 0)

    def root(self, a: Array) -> Array:
        if not is_plain(a):
            return super().root(a)
        return a.clamp(min=0).sqrt_()

    def exp(self, scratch: Array) -> Array:
        return scratch.exp_()

    def manhattan(self, a: Array, b: Array) -> Array:
        return torch.cdist(a, b, p=1)

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        if not self.is_capturing() and self.is_traced(a):
            a = self.finite(a)  # The fit puts the NaN back.
        return getattr(torch.linalg, name)(a, **options)

    def cholesky(self, a: Array) -> Array:
        factor, failure = self.factorise("cholesky_ex", a)  # Unlike `cholesky`, it does not wait.
        return factor.masked_fill(failure[..., None, None] != 0, torch.nan)

    def inverse_cholesky(self, a: Array) -> Array:
        factor, identity = self.factorise("cholesky_ex", a)[0], self.eye(a.shape[-1], a.dtype)
        return torch.linalg.solve_triangular(factor, identity, upper=False)

    def _triangle(self, a: Array) -> Array:
        return self.factorise("qr", a, mode="r")[1]
