"""The scatter that a model expects of the complete data, given the entries that are there.

It is that of the rows with conditional means in their holes, plus the holes' conditional
covariances.
"""

import dataclasses

from anypca._backend import Array
from anypca._data.holes import Block, sum_blocks
from anypca._data.rows import Source
from anypca._model.imputer import Imputer


@dataclasses.dataclass(frozen=True)
class ExpectedScatter:
    """That of (x - centre) / unit, which is what the imputer models."""

    source: Source
    centre: Array  # (1, d)
    unit: Array  # (1, d)
    imputer: Imputer

    def diagonal(self) -> Array:
        """(1, d)"""
        imputer = self.imputer
        return sum_blocks(self.source, _diagonal, self.centre, self.unit, imputer, imputer.width)

    def product(self, vectors: Array) -> Array:
        """These rows, (m, d), times the scatter."""
        ops, loadings = self.source.ops, self.imputer.loadings
        (rank, d), count = loadings.shape, vectors.shape[0]
        pairs = ops.xp.reshape(loadings.mT[:, :, None] * vectors.mT[:, None, :], (d, rank * count))
        arguments, width = (self.imputer, vectors, pairs), self.imputer.width + rank * count
        direct, shared = sum_blocks(self.source, _product, self.centre, self.unit, arguments, width)
        shared = ops.xp.reshape(shared, (d, rank, count))
        return direct + ops.xp.sum(loadings.mT[:, :, None] * shared, axis=-2).mT


def _diagonal(block: Block, imputer: Imputer) -> Array:
    rows, is_seen, weights = block
    factors = imputer.factors(rows, is_seen)
    in_holes = imputer.expected(factors) ** 2 + imputer.doubts(factors) + imputer.noise**2
    return imputer.ops.inner(weights, rows**2 + (1 - is_seen) * in_holes)


def _product(block: Block, arguments: tuple[Imputer, Array, Array]) -> tuple[Array, Array]:
    """The part from the filled rows and the noise, and that from the doubt about the factors."""
    (rows, is_seen, weights), (imputer, vectors, pairs) = block, arguments
    ops, factors, is_hole = imputer.ops, imputer.factors(rows, is_seen), 1 - is_seen
    xp, (n, rank) = ops.xp, factors.means.shape
    filled = rows + is_hole * imputer.expected(factors)
    direct = ops.inner(weights * ops.matmul(filled, vectors.mT), filled)
    direct += vectors * ops.inner(weights, is_hole) * imputer.noise**2
    through_holes = xp.reshape(ops.matmul(is_hole, pairs), (n, rank, vectors.shape[0]))
    shared = xp.reshape(ops.matmul(factors.covariances, through_holes), (n, pairs.shape[1]))
    return direct, ops.inner(is_hole, weights * shared)
