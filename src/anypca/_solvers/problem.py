"""What a solver is asked for, and what it returns."""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np

from anypca._backend import Array, Tree, backend_of, static, step
from anypca._contract import SHARE_ROUNDING, Tolerance
from anypca._linalg.eigen import Eigenpairs
from anypca._linalg.spectrum import count_for_fraction, predict_count

T = TypeVar("T")

FIRST_GUESS = 22  # The components first sought for a fraction.
_ROUGH = 0.2  # The tolerance of that first look.
_MARGIN, _MOST_GROWTH = 1.15, 16  # Of the count that is sought next.


class Goal(Tree):
    count: int = static()  # With a fraction, the most that can be needed.
    fraction: float | None = static(default=None)
    tolerance: Tolerance
    seed: int = static(default=0)
    rank: int = static(default=0)  # The most components that can have any variance.
    nulls: int = static(default=0)  # Components wanted beyond `count`, which can have none.
    # Whether to go on to dearer methods until the result is right, as `auto` does.
    may_change_method: bool = static(default=False)
    # Whether the whole job is small enough for its scores to be promised exact.
    is_exact: bool = static(default=True)
    needs_directions: bool = static(default=False)  # To about `tol` themselves, as a gradient does.

    @property
    def first_count(self) -> int:
        return self.count if self.fraction is None else min(FIRST_GUESS, self.count)

    def count_for(self, values: Array) -> int | None:
        """How many of these leading eigenvalues to keep, or None if more are needed."""
        if self.fraction is None:
            return self.count
        shares = np.asarray(backend_of(values).to_numpy(values), dtype=float)[: self.count]
        count = count_for_fraction(shares, self.fraction, SHARE_ROUNDING * self.tolerance.floor)
        return self.count if count is None and len(shares) == self.count else count

    def count_among(self, values: Array) -> int:
        """How many to keep, where no more eigenvalues are to be had."""
        return self.count_for(values) or min(self.count, values.shape[-1])

    def with_count(self, count: int) -> Self:
        return self._replace(count=count, fraction=None, nulls=0)

    def with_nulls(self, size: int) -> Self:
        """Being orthogonal to approximate components would not make a direction null."""
        return self.with_count(min(self.count + self.nulls, size)) if self.nulls else self

    def search(
        self, iterate: Callable[[int, Tolerance], tuple[T, Array]], size: int, most: int
    ) -> tuple[T, int, Array]:
        """Leading eigenpairs by `iterate(count, tolerance)`, the count to keep, and if that worked.

        For a fraction, a rough look predicts the count, which then grows until the fraction is
        reached or the count would pass `most`.
        """
        if self.fraction is None:
            pairs, converged = iterate(self.count, self.tolerance)
            return pairs, self.count, converged
        count, tolerance = self.first_count, self.tolerance._replace(relative=_ROUGH)
        while True:
            pairs, converged = iterate(count, tolerance)
            values = pairs.values[:count]  # type: ignore[attr-defined]
            enough = self.count_for(values)
            if enough and tolerance is self.tolerance:
                return pairs, enough, converged
            shares = backend_of(values).to_numpy(values)
            needed = enough or min(predict_count(shares, self.fraction, size), self.count)
            if needed > most or (most < self.count and not converged):
                return pairs, count, np.False_
            count = min(math.ceil(_MARGIN * needed) + 2, _MOST_GROWTH * count, self.count)
            tolerance = self.tolerance


class Solution(Tree):
    """The leading eigenpairs of XᵀX, for an X of unit norm. Values have the widest precision."""

    values: Array  # Descending shares of the whole variance.
    vectors: Array
    errors: Array  # Of the values.
    is_right: Array  # For each value, whether the contract is known to hold.
    leftover: Array  # The share that is not in `values`.
    leftover_error: Array

    def like(self, other: "Solution") -> "Solution":
        """With vectors of the same dtype, as the two branches of a traced choice need."""
        return self._replace(vectors=self.ops.cast(self.vectors, other.vectors.dtype))

    def or_else(self, otherwise: Callable[[], "Solution"]) -> "Solution":
        """This solution if all of it is right."""
        return self.ops.if_all(self.is_right, lambda: self, otherwise)


@step
def solution_of(
    pairs: Eigenpairs, count: int, slack: Array, rest: Array = 0.0, rest_error: Array = 0.0
) -> Solution:
    """The first `count` pairs. `rest` is the share of the variance that is in none of the pairs."""
    xp, kept = pairs.ops.xp, pairs.first(count)
    leftover = leftover_error = xp.zeros_like(kept.values[..., :1])
    if count < pairs.values.shape[-1]:
        spare = pairs.values[..., count:], pairs.errors[..., count:]
        leftover, leftover_error = (xp.sum(a, axis=-1, keepdims=True) for a in spare)
    return Solution(
        values=kept.values,
        vectors=kept.vectors,
        errors=kept.errors,
        is_right=kept.errors <= slack[..., :count],
        leftover=rest + leftover,
        leftover_error=rest_error + leftover_error,
    )
