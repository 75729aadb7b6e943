"""What a solver is asked for, and what it returns."""

import dataclasses
from typing import Self

import numpy as np

from anypca._backend import Array, Backend, DType, Tree, backend_of, step
from anypca._contract import MATRIX_LIMIT, Tolerance
from anypca._linalg.spectrum import count_for_fraction


@dataclasses.dataclass(frozen=True)
class Goal:
    count: int  # With a fraction, the most that can be needed.
    fraction: float | None
    tolerance: Tolerance
    seed: int
    may_refine: bool
    nulls: int = 0  # Components wanted beyond `count`, which can have no variance.

    def count_for(self, values: Array) -> int | None:
        """How many of these leading eigenvalues to keep, or None if more are needed."""
        if self.fraction is None:
            return self.count
        ops = backend_of(values)
        shares = np.asarray(ops.to_numpy(values), dtype=float)[: self.count]
        count = count_for_fraction(shares, self.fraction, self.tolerance.floor / 8)
        return self.count if count is None and len(shares) == self.count else count

    def count_among(self, values: Array) -> int:
        """How many to keep, where these are all the eigenvalues there are."""
        return self.count_for(values) or self.count

    def with_count(self, count: int) -> Self:
        return dataclasses.replace(self, count=count, fraction=None, nulls=0)


class Solution(Tree):
    values: Array  # Eigenvalues, descending: shares of the whole variance.
    vectors: Array
    leftover: Array  # The share that is not in `values`.
    accurate: Array  # Whether the contract is known to hold.
    ties: Array | None = None  # See `perturbation`.

    @property
    def ops(self) -> Backend:
        return backend_of(self.values)


def exact_solution(values: Array, vectors: Array, goal: Goal, dtype: DType) -> Solution:
    """The wanted part of a whole decomposition that needs no judging."""
    return leading_part(values, vectors, goal.count_among(values), dtype)


@step
def leading_part(values: Array, vectors: Array, count: int, dtype: DType) -> Solution:
    ops = backend_of(values)
    return Solution(
        values=ops.cast(values[..., :count], dtype),
        vectors=ops.cast(vectors[..., :count, :], dtype),
        leftover=ops.cast(ops.xp.sum(values[..., count:], axis=-1, keepdims=True), dtype)
        if count < values.shape[-1]
        else ops.xp.zeros_like(values[..., :1], dtype=dtype),
        accurate=ops.xp.ones_like(values[..., 0], dtype=ops.xp.bool),
    )


def check_matrix_size(size: int, advice: str) -> None:
    if size > MATRIX_LIMIT:
        raise MemoryError(
            f"this needs a {size:,} × {size:,} matrix ({8 * size**2 / 2**30:,.1f} GiB), and the "
            f"limit is {MATRIX_LIMIT:,} × {MATRIX_LIMIT:,}; {advice}"
        )
