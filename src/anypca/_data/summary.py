"""Any number of rows reduced to d×d numbers that give the same fit, for rows that are seen once.

Since they cannot be measured again, the summary must be accurate in every direction. float32 rows
keep their scatter in float64. float64 rows keep a factor of it, as squaring would lose half their
digits. A device with no float64 holds each number as the sum of two floats.
"""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

from anypca._backend import Array, Backend, DType, Tree, backend_of, is_array, map_arrays, step
from anypca._contract import FLOAT64_EPSILON
from anypca._data.accumulator import Scatter, crowding
from anypca._data.centring import Terms, centring_for
from anypca._data.operator import Centred
from anypca._data.rows import ROWS, Rows
from anypca._data.statistics import Statistics, pooled
from anypca._linalg.basics import diagonal, nonzero, split_at_float32
from anypca._linalg.eigen import all_eigenpairs, square_root

T = TypeVar("T")

# With fewer rows than this for each column, some direction is too faint for a quick product.
_LONG = 4
_SAFETY = 0.75  # The share of the tolerance that the summary may use up.


class Factor(Tree):
    """Stands for the scatter FᵀF."""

    matrix: Array

    def scaled(self, gains: Array) -> Self:
        return self._replace(matrix=self.matrix * gains)

    def moved(self, *rows: Array) -> "Factor":
        """With the scatter of these rows added."""
        return _compact(self.ops.xp.concat([self.matrix, *rows], axis=-2))

    def pooled(self, gains: Array, other: Self, other_gains: Array, between: Array) -> "Factor":
        return self.scaled(gains).moved(other.matrix * other_gains, between)


def _compact(rows: Array) -> Factor:
    """A factor of few rows: exactly d where shapes must be fixed, and otherwise at most 2d."""
    ops, (*stack, n, d) = backend_of(rows), rows.shape
    if n > (d if ops.profile.fixed_shapes else 2 * d):
        return Factor(matrix=ops.triangle(rows))
    if ops.profile.fixed_shapes:
        zeros = ops.xp.zeros((*stack, d - n, d), dtype=rows.dtype, device=ops.device)
        rows = ops.xp.concat([rows, zeros], axis=-2)
    return Factor(matrix=rows)


class Summary(Tree):
    """Statistics to float64's precision: `high`, plus `low` on a device that has only float32."""

    high: Statistics
    low: Statistics | None

    @property
    def is_single(self) -> bool:
        """Whether it is of float32 rows."""
        return isinstance(self.high.scatter, Scatter)

    @property
    def dtype(self) -> DType:
        """That of the rows, and so of results."""
        return self.ops.xp.float32 if self.is_single else self.ops.wide

    def apply(self, function: Callable[..., T], *args: Any) -> T:
        """`function(statistics, *args)` in float64."""
        return self.ops.in_float64(functools.partial(_with_statistics, function), self, *args)

    def __add__(self, other: Self) -> "Summary":
        return self.apply(_added, other, _needs_two_floats(self.ops))

    def converted(self, ops: Backend, is_single: bool) -> "Summary":
        """The summary that rows of this precision would have on this backend."""
        source = self.ops
        if source is ops and is_single == self.is_single:
            return self
        with source.session():
            is_split = _needs_two_floats(source) or _needs_two_floats(ops)
            summary = self.apply(_stored, is_single, is_split)
            return map_arrays(lambda a: ops.adopt(a, source, ops.wide), summary)

    def reordered(self, order: Array) -> "Summary":
        """With its features in this order."""
        take = self.ops.xp.take

        def reorder(statistics: Statistics) -> Statistics:
            result = map_arrays(lambda a: take(a, order, axis=-1), statistics._replace(count=None))
            scatter: Any = result.scatter
            if self.is_single:
                scatter = scatter._replace(matrix=take(scatter.matrix, order, axis=-2))
            return result._replace(count=statistics.count, scatter=scatter)

        return self._replace(high=reorder(self.high), low=self.low and reorder(self.low))


def _needs_two_floats(ops: Backend) -> bool:
    return ops.wide == ops.xp.float32


def _with_statistics(function: Callable[..., T], summary: Summary, *args: Any) -> T:
    return function(_joined(summary), *args)


def _joined(summary: Summary) -> Statistics:
    ops = summary.ops
    whole = map_arrays(lambda a: ops.cast(a, ops.wide), summary.high)
    return whole if summary.low is None else _sum(whole, summary.low)


def _sum(wide: Any, narrow: Any) -> Any:
    if isinstance(wide, Tree):
        sums = {key: _sum(value, getattr(narrow, key)) for key, value in vars(wide).items()}
        return wide._replace(**sums)
    return wide + backend_of(wide).cast(narrow, wide.dtype) if is_array(wide) else wide


def _added(statistics: Statistics, other: Summary, is_split: bool) -> Summary:
    return _stored(pooled(statistics, _joined(other)), other.is_single, is_split)


def _stored(statistics: Statistics, is_single: bool, is_split: bool) -> Summary:
    ops, scatter = statistics.ops, statistics.scatter
    if is_single and isinstance(scatter, Factor):
        scatter = Scatter(matrix=ops.gram(scatter.matrix), rounding=0 * statistics.spread)
    elif not is_single and isinstance(scatter, Scatter):
        scatter = Factor(matrix=square_root(scatter.matrix))
    statistics = statistics._replace(
        scatter=scatter, is_moderate=False, is_near_zero=False, all_vary=False
    )
    if not is_split:
        return Summary(high=statistics, low=None)
    return Summary(
        high=map_arrays(lambda a: split_at_float32(a)[0], statistics),
        low=map_arrays(lambda a: split_at_float32(a)[1], statistics),
    )


def summary_of(
    rows: Rows, statistics_in: Callable[[DType | None], Statistics], tol: float
) -> tuple[Summary, Array]:
    """The summary of rows, and the relative error that it may leave in a variance: `tol` or 0.

    `statistics_in(precision)` takes a pass over the rows. A `tol` of 0 skips the quick product.
    """
    ops, (n, d) = rows.ops, rows.shape[-2:]
    is_single = rows.dtype == ops.xp.float32
    is_split = _needs_two_floats(ops)
    is_long = n >= _LONG * d
    is_sparse = rows.filled is not None
    can_widen = is_single and not is_split

    def stored(statistics: Statistics) -> Summary:
        return ops.in_float64(_first_stored, statistics, rows.count, is_single, is_split)

    widens_quickly = can_widen and ops.profile.quick_float64
    if (can_widen and (is_sparse or not is_long)) or (widens_quickly and not tol):
        return stored(statistics_in(ops.wide)), 0.0
    if not is_long:
        return stored(_with_factor(rows, statistics_in(None))), 0.0
    statistics = statistics_in(ops.wide if is_sparse else rows.dtype)

    def exactly() -> tuple[Summary, float]:
        if widens_quickly:
            return stored(statistics_in(ops.wide)), 0.0
        remeasured = _with_rotation if is_single else _with_factor
        return stored(remeasured(rows, statistics)), 0.0

    if not tol:
        return exactly()
    is_enough = ops.in_float64(_is_accurate, statistics, tol)
    return ops.if_all(is_enough, lambda: (stored(statistics), tol), exactly)


def _first_stored(statistics: Statistics, count: Array, is_single: bool, is_split: bool) -> Summary:
    ops, statistics = statistics.ops, statistics.widened()
    scatter: Any = statistics.scatter
    if isinstance(scatter, _Rotated):
        matrix = ops.matmul(ops.matmul(scatter.basis.mT, scatter.matrix), scatter.basis)
        scatter = Scatter(matrix=(matrix + matrix.mT) / 2, rounding=0 * statistics.spread)
    elif isinstance(scatter, Scatter):
        scatter = scatter._replace(rounding=0 * scatter.rounding)  # It has been judged.
        if not is_single:
            filler = _for_constants(statistics)
            scatter = Factor(matrix=ops.cholesky(scatter.matrix + filler).mT - filler)
    else:
        scatter = _compact(scatter.matrix)
    count = ops.xp.zeros_like(statistics.count) + count
    unit = ops.xp.zeros_like(statistics.spread) + statistics.unit
    statistics = statistics._replace(count=count, scatter=scatter, unit=unit)
    return _stored(statistics, is_single, is_split)


@step
def _is_accurate(statistics: Statistics, tol: float) -> Array:
    """Whether the rounding is small beside the variance in every direction."""
    ops, statistics = statistics.ops, statistics.widened()
    scatter: Any = statistics.scatter
    size = scatter.matrix.shape[-1]
    lowered = crowding(size) / (_SAFETY * tol) * scatter.rounding * ops.eye(size, ops.wide)
    margin = scatter.matrix - lowered + _for_constants(statistics)
    return ops.xp.isfinite(diagonal(ops.cholesky(margin)))


def _for_constants(statistics: Statistics) -> Array:
    """A constant column is exact. Added to the scatter, this keeps it from being singular."""
    ops, spread = statistics.ops, statistics.spread
    return ops.cast(spread == 0, spread.dtype) * ops.eye(spread.shape[-1], spread.dtype)


class _Rotated(Tree):
    """Stands for the scatter basisᵀ·matrix·basis."""

    matrix: Array
    basis: Array


def _standardised(rows: Rows, statistics: Statistics) -> tuple[Centred, Array]:
    """The rows with columns of one size, and the unit that takes them back."""
    is_single = rows.dtype == rows.ops.xp.float32
    is_sparse = rows.filled is not None
    statistics = statistics._replace(count=nonzero(statistics.count))  # No row may count.
    centring, scatter = centring_for(statistics, True, True, 0.0, is_single, is_sparse)
    return Centred(rows, centring.terms, rows.count, scatter), centring.scale * centring.size


def _with_factor(rows: Rows, statistics: Statistics) -> Statistics:
    operator, unit = _standardised(rows, statistics._replace(scatter=None))
    return statistics._replace(scatter=Factor(matrix=operator.factor()), unit=unit)


def _with_rotation(rows: Rows, statistics: Statistics) -> Statistics:
    """Rotated by rough eigenvectors, each direction's rounding follows its own variance."""
    operator, unit = _standardised(rows, statistics)
    rough: Any = operator.known_scatter
    basis = rows.ops.cast(rows.ops.in_float64(all_eigenpairs, rough.matrix).vectors, rows.dtype)
    scatter = _Rotated(matrix=operator.projected_scatter(basis), basis=basis)
    return statistics._replace(scatter=scatter, unit=unit)


def operator_of(scatter: Any, needs_rows: bool) -> Centred:
    """About d rows that have this XᵀX. Unless it `needs_rows`, they are made only when read."""
    matrix = scatter.matrix
    zeros = 0 * matrix[..., :1, :]
    terms = Terms(shift=zeros, unit=None, gain=zeros + 1, offset=zeros)
    rows = Rows(x=matrix, weights=None, count=1.0, dtype=matrix.dtype)
    if isinstance(scatter, Factor):
        return Centred(rows, terms, 1.0)
    if needs_rows:
        return Centred(rows._replace(x=_rows_of(matrix)), terms, 1.0)
    return Centred(_Squared(**vars(rows)), terms, 1.0, scatter)


class _Squared(Rows):
    """The rows of a square root of `x`."""

    def reduce(
        self, function: Callable[[Rows, slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        return function(Rows(**vars(self._replace(x=_rows_of(self.x)))), slice(None))


def _rows_of(matrix: Array) -> Array:
    """Rows with this scatter. Null directions keep a trace, far under float32's floor, so that they
    stay in the order of their columns' sizes, as those of the rows themselves would be."""
    return square_root(matrix, FLOAT64_EPSILON)
