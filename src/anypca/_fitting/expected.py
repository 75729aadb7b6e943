"""The scatter that a model expects of the complete data, given the entries that are there.

It is that of the rows with conditional means in their holes, plus the holes' conditional
covariances.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from anypca._backend import Array
from anypca._data.holes import Block, sum_blocks
from anypca._data.rows import Source
from anypca._model.imputer import Imputer

T = TypeVar("T")


class ExpectedScatter(NamedTuple):
    """That of (x - centre) / unit, which is what the imputer models."""

    source: Source
    centre: Array  # (1, d)
    unit: Array  # (1, d)
    imputer: Imputer

    def summed(self, function: Callable[..., T], *args: Any, more_width: int = 0) -> T:
        """The sum over the blocks of `function(block, imputer, *args)`."""
        source, centre, unit, imputer = self
        width = imputer.width + more_width
        return sum_blocks(source, centre, unit, function, imputer, *args, width=width)

    def diagonal(self) -> Array:
        """(1, d)"""
        return self.summed(_diagonal)

    def product(self, vectors: Array) -> Array:
        """These rows, (m, d), times the scatter."""
        ops, loadings = self.source.ops, self.imputer.loadings
        (rank, d), count = loadings.shape, vectors.shape[0]
        pairs = ops.xp.reshape(loadings.mT[:, :, None] * vectors.mT[:, None, :], (d, rank * count))
        direct, shared = self.summed(_product, vectors, pairs, more_width=rank * count)
        shared = ops.xp.reshape(shared, (d, rank, count))
        return direct + ops.xp.sum(loadings.mT[:, :, None] * shared, axis=-2).mT


def _diagonal(block: Block, imputer: Imputer) -> Array:
    rows, is_seen, weights = block
    factors = imputer.factors(rows, is_seen)
    in_holes = imputer.expected(factors) ** 2 + imputer.doubts(factors) + imputer.noise**2
    return imputer.ops.inner(weights, rows**2 + (1 - is_seen) * in_holes)


def _product(block: Block, imputer: Imputer, vectors: Array, pairs: Array) -> tuple[Array, Array]:
    """The part from the filled rows and the noise, and that from the doubt about the factors."""
    ops, (rows, is_seen, weights) = imputer.ops, block
    factors = imputer.factors(rows, is_seen)
    is_hole = 1 - is_seen
    xp, (n, rank) = ops.xp, factors.means.shape
    filled = rows + is_hole * imputer.expected(factors)
    direct = ops.inner(weights * ops.matmul(filled, vectors.mT), filled)
    direct += vectors * ops.inner(weights, is_hole) * imputer.noise**2
    through_holes = xp.reshape(ops.matmul(is_hole, pairs), (n, rank, vectors.shape[0]))
    shared = xp.reshape(ops.matmul(factors.covariances, through_holes), (n, pairs.shape[1]))
    return direct, ops.inner(is_hole, weights * shared)
