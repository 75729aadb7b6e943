"""What tracers and the transforms of `torch.func` have done to a tensor.

torch has no public call that says so. But a tensor that a transform has wrapped has no memory of
its own, and the memory of a fake one is on the meta device. That settles the usual cases quickly.
A wrapped tensor is then put to the test.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

_REAL, _HOLLOW, _WRAPPED = "real", "hollow", "wrapped"


def is_traced(a: torch.Tensor) -> bool:
    """Whether the values of `a` cannot be read."""
    if (memory := _memory(a)) is not _WRAPPED:
        return memory is _HOLLOW
    if a.is_meta or torch.compiler.is_exporting():  # An export would record the failed read.
        return True
    try:
        # The new tensor is mapped or fake if `a` is, and reading it waits for no device.
        return a.new_zeros((), dtype=torch.bool, device="cpu").item() is not False
    except RuntimeError:
        return True


def carries_gradient(a: torch.Tensor) -> bool:
    """Whether any mode of differentiation, at any depth of nesting, follows `a`."""
    if _memory(a) is not _WRAPPED:
        return _is_followed(a)
    is_recording = torch.is_grad_enabled()
    if is_recording and a.requires_grad:
        return True
    levels: list[bool] = []
    _Witness.apply(a, levels.append, is_recording)
    return any(levels)


def is_plain(a: torch.Tensor) -> bool:
    """Whether no compiler, transform or gradient follows `a`, so that any kernel may work on it."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return _memory(a) is not _WRAPPED and not _is_followed(a)


def _memory(a: torch.Tensor) -> str:
    try:
        storage = a.untyped_storage()
        if type(a) is not torch.Tensor:  # A subclass may keep its values elsewhere.
            return _HOLLOW if storage.device.type == "meta" else _REAL
        storage.data_ptr()  # Under `functionalize`, only this raises.
    except RuntimeError:
        if a.layout == torch.strided:  # A sparse tensor never has a storage.
            return _WRAPPED
    return _HOLLOW if a.is_meta else _REAL


def _is_followed(a: torch.Tensor) -> bool:
    if a.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad.unpack_dual(a).tangent is not None


class _Witness(torch.autograd.Function):
    """torch calls it at each level of nested transforms, and it reports any derivative there."""

    @staticmethod
    def forward(*inputs: Any) -> torch.Tensor:
        return torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        a, context.report, is_recording = inputs
        context.report(is_recording and a.requires_grad)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> torch.Tensor:
        context.report(True)
        return torch.empty(0, device="cpu")

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[torch.Tensor, None]:
        return _Witness.apply(*inputs), None
