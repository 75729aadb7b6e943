"""What each method costs on a kind of device, in operations of a large product."""

import functools
import math

from anypca import _tuning
from anypca._data.rows import Source, relative_cost
from anypca._linalg import chebyshev, krylov
from anypca._solvers.problem import Goal
from anypca._tuning import Profile

_WIDE = 1.5  # With this many features for each row, it pays to work on the transpose.
_BASIS_WORK = 60  # Times size·width²: orthogonalising a Krylov block against a basis of a few.
_BASIS_BLOCKS = 2  # On average.
_FLOAT64_WORK = 2  # For each operation in float32, at the least.
_SCATTER_PASSES = 4  # Over XᵀX, to scale, correct and judge it.
# In passes over the data: rounding it to float16, and splitting it into high and low parts.
_ROUNDING_PASSES, _SPLITTING_PASSES = 0.6, 3
_CHOLESKY_WORK = 12  # Times size·width²: Cholesky QR in float64, for each step of a filter.
_READING_SHARE = 1 / 3  # Of the cost of reading and centring an entry.
_SCALING_WORK = 30  # Times size·width: the recurrence between its products.


def is_wide(n: int, d: int) -> bool:
    return d > _WIDE * n


def half_products_pay(source: Source, goal: Goal) -> bool:
    """They cost a copy, and perhaps a thin product that measures the result."""
    ops, short = source.ops, min(source.shape[-2:])
    profile, width = ops.profile, krylov.block_width(goal.count, short)
    saved = (profile.scatter_cost - profile.half_scatter_cost) * short
    if saved > 0 and ops.rounds_products():
        saved += _SPLITTING_PASSES * profile.entry_cost
    measuring = 2 * width + profile.entry_cost + source.read_cost
    measuring += profile.eigh_cost(width) / math.prod(source.shape[-2:])
    # The more directions are wanted, the likelier it is that one is in doubt.
    return saved > _ROUNDING_PASSES * profile.entry_cost + width / short * measuring


def narrowest_block(source: Source) -> float:
    """Narrow Krylov blocks take more passes, so they suit only one problem that is in memory."""
    is_quick_to_read = len(source.shape) == 2 and not source.read_cost
    return source.ops.profile.narrowest_block if is_quick_to_read else math.inf


def slowdown(stride: int, width: int) -> float:
    """How many passes of a narrow Krylov block do as much as one of the full width."""
    return math.sqrt(width / stride)


def passes_worth_direct(source: Source, count: int) -> float:
    """How many Krylov passes for `count` components cost as much as XᵀX and its eigenpairs."""
    *stack, n, d = source.shape
    profile, problems, density = source.ops.profile, math.prod(stack), relative_cost(source)
    long, short = max(n, d), min(n, d)
    width = krylov.block_width(count, short)
    stride = krylov.narrow_width(count, short, narrowest_block(source))

    entry_cost = profile.entry_cost + source.read_cost
    one_pass = long * short * density * (profile.thin_cost * stride + entry_cost)
    one_pass *= slowdown(stride, width)
    one_pass += _BASIS_WORK * short * width**2 + profile.eigh_cost(_BASIS_BLOCKS * width)
    if is_wide(n, d):
        one_pass *= _tuning.COLUMN_BLOCK_COST

    rate = profile.scatter_cost
    if source.filled is None and source.dtype == source.ops.xp.float32:
        rate = min(rate, profile.half_scatter_cost)
    share = min(density, density**2)
    if source.filled is not None and not profile.quick_float64:
        share = _FLOAT64_WORK * density  # One of the two operands is then made dense.
    product = long * short * share * (rate * short + entry_cost)
    product += _SCATTER_PASSES * short**2 * profile.entry_cost
    shape = (*stack, short, short)
    filtering = _tuning.USUAL_FILTER_STEPS * _filter_step(
        profile, shape, chebyshev.block_width(count, short)
    )
    solve = min(problems * profile.eigh_cost(short), filtering)
    return (problems * product + solve) / (problems * one_pass + profile.step_cost)


def most_worth_iterating(source: Source, count: int) -> int:
    """The most components, from `count` up, for which Krylov iteration is the quicker."""
    while passes_worth_direct(source, 2 * count) >= _tuning.USUAL_PASSES:
        count *= 2
    return count


def filter_budget(profile: Profile, shape: tuple[int, ...], width: int) -> float:
    """How many steps of Chebyshev iteration cost as much as all the eigenpairs of a matrix."""
    problems = math.prod(shape[:-2])
    saved = problems * profile.eigh_cost(shape[-1]) - profile.eigh_cost(width)
    return saved / _filter_step(profile, shape, width)


@functools.cache
def most_worth_filtering(profile: Profile, shape: tuple[int, ...]) -> int:
    """The most eigenpairs of a matrix for which Chebyshev iteration is the quicker."""
    size = count = shape[-1]
    while count:
        width = chebyshev.block_width(count, size)
        if (
            2 * width <= size
            and filter_budget(profile, shape, width) >= profile.worthwhile_filter_steps
        ):
            break
        count = count * 7 // 8
    return count


def _filter_step(profile: Profile, shape: tuple[int, ...], width: int) -> float:
    *stack, _, size = shape
    each = size**2 * (2 * width + _READING_SHARE * profile.entry_cost)
    each += size * (_CHOLESKY_WORK * width**2 + _SCALING_WORK * width)
    return math.prod(stack) * each + profile.filter_step_cost + profile.eigh_row_cost * width / 12
