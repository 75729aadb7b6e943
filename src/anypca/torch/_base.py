"""What the layers share."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch

from anypca._backend import backend_of
from anypca._input.axes import is_integer
from anypca.torch._tracing import is_placeholder

Buffers = dict[str, torch.Tensor]

FEWEST_ROWS = 2  # That have a covariance.
# torch has a channels-last format for batches of images and of volumes.
_CHANNELS_LAST_NDIMS = (4, 5)


class Layer(torch.nn.Module):
    """A module on one feature axis, whose buffers stay at float32 or better."""

    _same_buffers: Buffers

    def __init__(self, in_features: int, feature_axis: int) -> None:
        super().__init__()
        if not is_integer(feature_axis):
            raise TypeError(
                f"a layer takes one feature_axis, not {feature_axis!r}; flatten several into one"
            )
        self.in_features = in_features
        self.feature_axis = int(feature_axis)
        self._real = SimpleNamespace()  # Not a dict, in which export would look for tensors.

    @property
    def _buffers(self) -> Buffers:
        """torch reads this to list, save, move or export buffers, and offers no hook for that."""
        if torch.compiler.is_dynamo_compiling():
            return self._same_buffers  # torch 2.11 would take the line below for this property.
        buffers = self.__dict__["_buffers"]
        self._refresh_buffers()
        for name, buffer in buffers.items():
            if not is_placeholder(buffer):
                setattr(self._real, name, buffer)
        return buffers

    @_buffers.setter
    def _buffers(self, buffers: Buffers) -> None:
        self.__dict__.update(_buffers=buffers, _same_buffers=buffers)

    def _refresh_buffers(self) -> None:
        """Do any work on the buffers that was put off."""

    def _real_buffers(self) -> Buffers:
        """The buffers with their values, even while export has put placeholders in their stead."""
        return {name: getattr(self._real, name, seen) for name, seen in self._buffers.items()}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, buffer in self._buffers.items():
            if buffer.is_floating_point() and buffer.dtype != buffer_dtype(buffer.dtype):
                self._buffers[name] = before[name].to(buffer.device, torch.float32)
        self._real = SimpleNamespace()  # Or it would keep the old tensors alive.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_real": None, "_same_buffers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_real": SimpleNamespace()})
        self._buffers = state["_buffers"]

    def _feature_axis_of(self, x: torch.Tensor, width: int) -> int:
        """The feature axis of `x`, after checking its size."""
        axis = self.feature_axis if x.ndim > 1 else -1
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"the input, of shape {tuple(x.shape)}, has no feature_axis={axis}")
        if x.shape[axis] != width:
            raise ValueError(_wrong_width(tuple(x.shape), axis, width))
        return axis

    def _features_last(self, x: torch.Tensor, width: int) -> torch.Tensor:
        axis = self._feature_axis_of(x, width)
        if axis == -1:
            return x
        return _moved(x, axis, -1)

    def _like_input(self, rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Rows with their features last, in the dtype, axis order and memory format of `x`."""
        if x.is_floating_point() and rows.dtype != x.dtype:
            rows = rows.to(x.dtype)
        if self.feature_axis != -1 and x.ndim > 1:
            rows = _moved(rows, -1, self.feature_axis)
        if x.ndim in _CHANNELS_LAST_NDIMS and x.stride(1) == 1 and not x.is_contiguous():
            return _moved(_moved(rows, 1, -1).contiguous(), -1, 1)
        return rows.contiguous()


def buffer_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of the buffers in a layer of this dtype."""
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """rows·weightᵀ in the precision of `rows`, even under autocast or TF32.

    `weight` is one matrix, or a stack with one for each matrix of `rows`.
    """
    if weight.dtype != rows.dtype:
        weight = weight.to(rows.dtype)
    kind = rows.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return _product(rows, weight.transpose(-2, -1))
    return _product(rows, weight.transpose(-2, -1))


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return rows @ matrix  # A graph must not depend on the settings of this process.
    ops = backend_of(rows)
    if rows.ndim == matrix.ndim:
        return ops.matmul(rows, matrix)
    product = ops.matmul(rows.reshape(-1, rows.shape[-1]), matrix)
    return product.reshape(*rows.shape[:-1], matrix.shape[-1])


def _moved(x: torch.Tensor, source: int, destination: int) -> torch.Tensor:
    """`movedim`, whose negative axes the TorchScript exporter would write into an ONNX file."""
    return x.movedim(source % x.ndim, destination % x.ndim)


def _wrong_width(shape: tuple[int, ...], axis: int, width: int) -> str:
    message = (
        f"the input, of shape {shape}, has {shape[axis]} features along axis {axis}, "
        f"but the layer needs {width}"
    )
    # The first axis counts samples, so it is not suggested.
    if width in shape[1:]:
        likely = shape.index(width, 1)
        message += f". If axis {likely} holds them, make the layer with feature_axis={likely}"
    return message
