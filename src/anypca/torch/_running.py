"""A running covariance in two floats, and its whitening matrix, solved once for each value.

float32 rounds away a variance below 1e-7 of its columns' own, though a fit of float32 rows finds
it. So the covariance comes with a remainder: what rounding took from it. In the widest dtype
there is none to be had, so a covariance that needs more digits comes with a square root of itself.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable

import torch

from anypca._backend import backend_of
from anypca._contract import default_tol
from anypca._fitting.from_covariance import model_of_covariance, model_of_factor
from anypca._linalg.eigen import square_root
from anypca._model.model import Model
from anypca.torch._base import linear

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_ROUNDINGS = 32  # Between two products of a factor with itself.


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


def is_widest(a: torch.Tensor) -> bool:
    return a.dtype == backend_of(a).wide


def needs_factor(covariance: torch.Tensor, eps: float) -> bool:
    """Whether its rounding would show in the whitening of some direction."""
    ops, epsilon = backend_of(covariance), torch.finfo(covariance.dtype).eps
    rounding = epsilon * covariance.diagonal(dim1=-2, dim2=-1)
    margin = covariance + torch.diag_embed(eps - rounding / default_tol(epsilon))
    return ops.holds(covariance.isfinite().all() & ~ops.cholesky(margin).isfinite().all()) is True


def moved_factor(
    factor: torch.Tensor, covariance: torch.Tensor, rows: torch.Tensor, share: float | torch.Tensor
) -> torch.Tensor:
    """The factor of a covariance that is moved by this share towards rowsᵀ·rows."""
    ops = backend_of(factor)
    with ops.session():
        if not _is_factor(factor, covariance):
            factor = square_root(covariance)
        return ops.triangle(torch.cat([(1 - share) ** 0.5 * factor, share**0.5 * rows], dim=-2))


def _is_factor(factor: torch.Tensor, covariance: torch.Tensor) -> bool:
    """It is not if it was left behind as needless, or if the covariance has been overwritten."""
    sizes = covariance.diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    allowed = _ROUNDINGS * torch.finfo(covariance.dtype).eps * sizes * sizes.mT
    return bool(torch.all((linear(factor.mT, factor.mT) - covariance).abs() <= allowed))


# As an operator it is one step of a compiled graph, and so follows the buffers there too.
@torch.library.custom_op(
    "anypca::whitening_matrix", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def whitening_matrix(
    mean: torch.Tensor,
    covariance: torch.Tensor,
    remainder: torch.Tensor,
    factor: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    """The ZCA matrix of a covariance (d, d), or of each in a stack (groups, size, size)."""
    statistics, key = [mean, covariance, remainder], covariance.untyped_storage()
    if is_widest(covariance):
        statistics.append(factor)
    solved = _solved.get(key)
    if solved is None or not solved.is_for(statistics, eps):
        matrix = _solve(mean, covariance, remainder, factor, eps)
        solved = _solved[key] = _Solved([a.clone() for a in statistics], eps, matrix)
    return solved.matrix.clone()  # A compiled graph may write over an operator's result.


@whitening_matrix.register_fake
def _placeholder(
    mean: torch.Tensor,
    covariance: torch.Tensor,
    remainder: torch.Tensor,
    factor: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    return covariance.new_empty(covariance.shape)


def _solve(
    mean: torch.Tensor,
    covariance: torch.Tensor,
    remainder: torch.Tensor,
    factor: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        return covariance.new_full(covariance.shape, math.nan)
    whole = joined(covariance, remainder)
    rounding = torch.finfo(covariance.dtype).eps
    if torch.any(whole != covariance):
        rounding = min(rounding, _FLOAT32_EPSILON**2)
    size = covariance.shape[-1]
    model_of: Callable[..., Model] = functools.partial(model_of_covariance, rounding=rounding)
    if is_widest(covariance) and _is_factor(factor, covariance):
        model_of, whole = model_of_factor, factor
    models = map(model_of, mean.reshape(-1, size), whole.reshape(-1, size, size))
    matrices = [model.whitening("zca", eps).matrices()[0] for model in models]
    return torch.stack(matrices).reshape(covariance.shape).to(covariance.dtype)
