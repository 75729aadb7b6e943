"""The mean, the scale and the scatter of rows, as differentiable code about a finished fit.

Weights enter linearly, so that a weight of 0 has a derivative too. What is computed is in the
fit's own units, where the scatter's trace is 1 and no square can overflow.
"""

from typing import Any, NamedTuple

from anypca._backend import Array, Tree, backend_of, step
from anypca._backend.sparse import Csr, arithmetic_of
from anypca._data.rows import Rows, shifted
from anypca._linalg.basics import nonzero
from anypca._model.mapping import sparse_shift
from anypca._model.model import Model

_FARTHEST = 1e9  # From the mean, in the fit's units. A row of no weight beyond it is padding.


class RowScatter(Tree):
    """YᵀPY, for Y = (block - centre) / stretch and the shares P, by two products with the block."""

    centre: Array
    stretch: Array
    block: Any
    shares: Array

    def product(self, vectors: Array) -> Array:
        ops, arithmetic = self.ops, arithmetic_of(self.block)
        columns = (vectors / self.stretch).mT
        scores = arithmetic.matmul(self.block, columns) - ops.matmul(self.centre, columns)
        scores = self.shares * scores
        images = _combined(self.block, scores) - ops.column_sums(scores).mT * self.centre
        return images / self.stretch

    def formed(self) -> "FormedScatter":
        centred = self.block - self.centre
        matrix = self.ops.inner(centred, self.shares * centred)
        return FormedScatter(matrix=matrix / (self.stretch * self.stretch.mT))


class FormedScatter(Tree):
    matrix: Array

    def product(self, vectors: Array) -> Array:
        return self.ops.matmul(vectors, self.matrix)


class Live(NamedTuple):
    """The mean and the scale have exactly the fit's values."""

    mean: Array
    scale: Array
    total_growth: Array  # (..., 1): zero, with the derivatives of the scatter's trace.
    scatter: RowScatter


@step
def live_statistics(model: Model, rows: Rows, center: Array, standardize: Array) -> Live:
    """For the rows and options that gave `model`, which itself carries no gradient."""
    ops, dtype = model.ops, rows.dtype
    mean, remainder, scale = (
        a[..., None, :] for a in (model.mean, model.mean_remainder, model.scale)
    )
    ones = ops.xp.ones_like(mean[..., :1])
    count = ones * rows.count
    fixed_count = ops.stop_gradient(count)
    unit = scale * nonzero(model.total_norm[..., None, None] / fixed_count**0.5)
    weights = rows.weights
    if weights is None:
        weights = ops.xp.broadcast_to(ones, (*rows.shape[:-1], 1))
    shares, mass = weights / fixed_count, count / fixed_count

    block, shift = _block(rows, mean, unit)
    sums = _combined(block, shares)
    centre = ((mean - shift) + remainder) / unit
    if center is True:
        centre = centre + change_in(sums / mass)
    elif center is not False:
        centre = centre + ops.cast(change_in(center[:1, :]), dtype) / unit
    squares = _combined(_squared(block), shares) + centre * (mass * centre - 2 * sums)

    stretch = ops.xp.ones_like(unit)
    if standardize is True:
        stretch = _ratio_to_itself(squares / (count - model.ddof) * fixed_count) ** 0.5
    elif standardize is not False:
        stretch = stretch * _ratio_to_itself(standardize)
    return Live(
        mean=(mean + unit * change_in(centre))[..., 0, :],
        scale=(scale * stretch)[..., 0, :],
        total_growth=change_in(ops.xp.sum(squares / stretch**2, axis=-1)),
        scatter=RowScatter(centre=centre, stretch=stretch, block=block, shares=shares),
    )


def change_in(a: Array) -> Array:
    """Zero, with the derivatives of `a`."""
    return a - backend_of(a).stop_gradient(a)


def _ratio_to_itself(a: Array) -> Array:
    """One, with the derivatives of `a` over its value. They are 0 where that value is."""
    ops = backend_of(a)
    value = ops.stop_gradient(a)
    return 1 + ops.xp.where(value > 0, change_in(a), 0.0) / nonzero(value)


def _block(rows: Rows, mean: Array, unit: Array) -> tuple[Any, Array]:
    """(x - shift) / unit, and the shift. Padding is put at the shift, and other rows are kept."""
    ops, x = rows.ops, rows.x
    xp = ops.xp
    if isinstance(x, Csr):
        shift = sparse_shift(x, mean)
        block = shifted(x, shift, unit, None)
        if rows.weights is None:
            return block, shift
        is_kept = (block.at_entries(rows.weights) > 0) | (abs(block.data) < _FARTHEST)
        return block.with_data(xp.where(is_kept, block.data, 0.0)), shift
    block = shifted(x, mean, unit, None)
    if rows.weights is None:
        return block, mean
    is_near = xp.all(abs(block) < _FARTHEST, axis=-1, keepdims=True)
    return xp.where((rows.weights > 0) | is_near, block, 0.0), mean


def _combined(block: Any, coefficients: Array) -> Array:
    """coefficientsᵀ·block. A dense product is quicker with its thin side first."""
    if isinstance(block, Csr):
        return block.inner(coefficients).mT
    return backend_of(block).inner(coefficients, block)


def _squared(block: Any) -> Any:
    return block.with_data(block.data**2) if isinstance(block, Csr) else block**2
