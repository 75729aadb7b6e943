"""A running covariance in two floats, and its whitening matrix, solved once for each value.

float32 rounds away a variance below 1e-7 of its columns' own, though a fit of float32 rows finds
it. So the covariance comes with a remainder: what rounding took from it.
"""

import dataclasses
import math
import weakref

import torch

from anypca._backend import backend_of
from anypca._fitting.from_covariance import model_of_covariance

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


@dataclasses.dataclass(frozen=True)
class _Solved:
    statistics: list[torch.Tensor]
    eps: float
    matrix: torch.Tensor

    def is_for(self, statistics: list[torch.Tensor], eps: float) -> bool:
        # Values are compared, since a write through `.data` leaves no other sign.
        return eps == self.eps and all(map(torch.equal, statistics, self.statistics))


# Each entry lives as long as the memory of its covariance.
_solved: weakref.WeakKeyDictionary[torch.UntypedStorage, _Solved] = weakref.WeakKeyDictionary()


def widened(a: torch.Tensor) -> torch.Tensor:
    """`a` in the widest dtype of its device."""
    return a.to(backend_of(a).wide)


def joined(covariance: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """The sum of both parts. A remainder left from an overwritten covariance is not added."""
    belongs = torch.all(remainder.abs() <= _FLOAT32_EPSILON * covariance.abs())
    return widened(covariance) + torch.where(belongs, remainder, 0)


# As an operator it is one step of a compiled graph, and so follows the buffers there too.
@torch.library.custom_op(
    "anypca::whitening_matrix", mutates_args=(), tags=torch.Tag.cudagraph_unsafe
)
def whitening_matrix(
    mean: torch.Tensor, covariance: torch.Tensor, remainder: torch.Tensor, eps: float
) -> torch.Tensor:
    """The ZCA matrix of a covariance (d, d), or of each in a stack (groups, size, size)."""
    statistics, key = [mean, covariance, remainder], covariance.untyped_storage()
    solved = _solved.get(key)
    if solved is None or not solved.is_for(statistics, eps):
        matrix = _solve(mean, covariance, remainder, eps)
        solved = _solved[key] = _Solved([a.clone() for a in statistics], eps, matrix)
    return solved.matrix.clone()  # A compiled graph may write over an operator's result.


@whitening_matrix.register_fake
def _placeholder(
    mean: torch.Tensor, covariance: torch.Tensor, remainder: torch.Tensor, eps: float
) -> torch.Tensor:
    return covariance.new_empty(covariance.shape)


def _solve(
    mean: torch.Tensor, covariance: torch.Tensor, remainder: torch.Tensor, eps: float
) -> torch.Tensor:
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        return covariance.new_full(covariance.shape, math.nan)
    whole = joined(covariance, remainder)
    rounding = torch.finfo(covariance.dtype).eps
    if torch.any(whole != covariance):
        rounding = min(rounding, _FLOAT32_EPSILON**2)
    size = covariance.shape[-1]
    groups = zip(mean.reshape(-1, size), whole.reshape(-1, size, size), strict=True)
    models = [model_of_covariance(*group, rounding) for group in groups]
    matrices = [model.whitening("zca", eps).matrices()[0] for model in models]
    return torch.stack(matrices).reshape(covariance.shape).to(covariance.dtype)
