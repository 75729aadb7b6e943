"""What the layers share."""

from collections.abc import Callable
from typing import Self

import torch

from anypca._backend import backend_of


class Layer(torch.nn.Module):
    """A module on one feature axis, whose buffers stay at float32 or better."""

    def __init__(self, in_features: int, feature_axis: int) -> None:
        super().__init__()
        self.in_features, self.feature_axis = in_features, feature_axis

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, buffer in self._buffers.items():
            if buffer.is_floating_point() and buffer.dtype.itemsize < 4:
                self._buffers[name] = before[name].to(buffer.device, torch.float32)
        return self

    def _features_last(self, x: torch.Tensor, width: int) -> torch.Tensor:
        axis = self.feature_axis if x.ndim > 1 else -1
        if x.shape[axis] != width:
            raise ValueError(
                f"the input, of shape {tuple(x.shape)}, has {x.shape[axis]} features along axis "
                f"{axis}, but the layer needs {width}"
            )
        return x if axis == -1 else x.movedim(axis, -1)

    def _like_input(self, rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point() and rows.dtype != x.dtype:
            rows = rows.to(x.dtype)
        return (
            rows if self.feature_axis == -1 or x.ndim == 1 else rows.movedim(-1, self.feature_axis)
        )


def buffer_dtype(dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`functional.linear` in the precision of `rows`, even under autocast or TF32."""
    dtype, kind = rows.dtype, rows.device.type
    if not torch.compiler.is_compiling() and backend_of(weight).lowers_precision():  # type: ignore[attr-defined]
        rows = rows.double()
    if rows.dtype != weight.dtype:
        weight, bias = weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype)
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return torch.nn.functional.linear(rows, weight, bias).to(dtype)
    return torch.nn.functional.linear(rows, weight, bias).to(dtype)
