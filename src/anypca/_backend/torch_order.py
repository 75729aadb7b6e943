"""Torch's part of the derivative rule: linear solves, and refusing the orders that it lacks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anypca._backend.portable import HIGHEST_ORDER, SECOND_ORDER_ONLY

_NESTED_FORWARD = (
    "torch cannot differentiate a fit twice in forward mode; use reverse mode for one of the two, "
    "as torch.func.hessian does"
)


class SelfAdjoint(torch.autograd.Function):
    """`function(rows, *constants)`, which is linear in the rows and is its own transpose."""

    @staticmethod
    def forward(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        return function(*tensors)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.function, _, *constants = inputs
        context.save_for_backward(*constants)
        context.save_for_forward(*constants)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        constants = context.saved_tensors
        result = SelfAdjoint.apply(context.function, gradient, *constants)
        return None, result, *(None for _ in constants)

    @staticmethod
    def jvp(context: Any, _: None, tangent: torch.Tensor, *others: Any) -> torch.Tensor:
        return SelfAdjoint.apply(context.function, tangent, *context.saved_tensors)

    @staticmethod
    def vmap(
        info: Any, axes: Any, function: Any, rows: torch.Tensor, *constants: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        """The function may read values, so it takes each in turn. No constant is ever mapped."""
        results = [SelfAdjoint.apply(function, each, *constants) for each in rows.unbind(axes[1])]
        return torch.stack(results), 0


def vanishing(x: torch.Tensor, order: int = 0) -> torch.Tensor:
    """Zeros, as the derivative of this order of a function whose third derivative raises."""
    if order > HIGHEST_ORDER:
        raise NotImplementedError(SECOND_ORDER_ONLY)
    return _Vanishing.apply(x, order, itertools.count())


class _Vanishing(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, order: int, forward_passes: Iterator[int]) -> torch.Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        x, context.order, context.forward_passes = inputs
        context.save_for_backward(x)
        context.save_for_forward(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient * vanishing(context.saved_tensors[0], context.order + 1), None, None

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor, *others: Any) -> torch.Tensor:
        # Torch hides what a `jvp` method computes from any forward mode around it.
        if next(context.forward_passes):
            raise NotImplementedError(_NESTED_FORWARD)
        return tangent * vanishing(context.saved_tensors[0], context.order + 1)
