"""Refusing second derivatives in torch, since the derivative rule is right only to first order."""

from typing import Any

import torch

from anypca._backend.portable import FIRST_ORDER_ONLY


class FirstOrder(torch.autograd.Function):
    """The identity, with a gradient that raises if it is differentiated in turn."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(*inputs)
        context.save_for_forward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return gradient
        return gradient + _Refusal.apply(*context.saved_tensors)

    @staticmethod
    def jvp(context: Any, tangent: torch.Tensor) -> torch.Tensor:
        return tangent.view_as(tangent)


class _Refusal(torch.autograd.Function):
    """Zero, with no derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(())

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError(FIRST_ORDER_ONLY)

    jvp = backward
