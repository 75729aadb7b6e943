"""What all fitted maps share: the mean and scale, and moving between libraries."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from anypca._backend import Array, Backend, DType, Tree, backend_of, is_array, map_arrays, static
from anypca._backend.portable import add
from anypca._backend.sparse import Csr
from anypca._input.data import Data
from anypca._input.frames import Names
from anypca._linalg.basics import split_at_float32
from anypca._view.sparse import SparseSamples
from anypca._view.survey import row_bytes, subtract


def per_problem(value: Any, axes: int = 1) -> Any:
    """A float as it is, or an array of one value for each problem with `axes` more axes."""
    if isinstance(value, int | float):
        return value
    return value[(..., *[None] * axes)]


class Mapping(Tree):
    mean: Array
    mean_remainder: Array  # What rounding took from `mean`: it matters far from the origin.
    scale: Array
    feature_axis: int | None = static(default=None)
    feature_names: Names | None = static(default=None)

    @property
    def ops(self) -> Backend:
        return backend_of(self.mean)

    @property
    def n_features(self) -> int:
        return self.mean.shape[-1]

    def to(self, like: Any) -> Self:
        """The same map in the library, device and precision (float32 at least) of `like`."""
        data = Data(like, name="like")
        return data.ops.beside(self._converted(data.ops, data.precision), data.array)

    def _on_host(self, value: Any) -> np.ndarray:
        """The values of an array or a float."""
        if is_array(value):
            value = self.ops.to_numpy(value)
        return np.asarray(value, dtype=float)

    def _converted(self, ops: Backend, dtype: DType) -> Self:
        source, model = self.ops, self
        if source is ops and self.mean.dtype == dtype:
            return self
        with source.session():
            if ops.itemsize(dtype) < source.itemsize(self.mean.dtype):
                mean, lost = split_at_float32(self.mean)
                model = self._replace(mean=mean, mean_remainder=lost + self.mean_remainder)
            return map_arrays(lambda a: ops.adopt(a, source, dtype), model)

    # For the row functions of subclasses

    def _each_block(self, x: Array, function: Callable[[Array], Array], width: int = 0) -> Array:
        """Apply a function of rows, whose temporaries are `width` wide, a block at a time."""
        ops, dtype = self.ops, self.mean.dtype
        size = row_bytes(x, dtype) * max(x.shape[-1], width) // x.shape[-1]
        rows = ops.block_rows(max(size, 1), least=256)
        if isinstance(x, Csr):
            return ops.xp.concat([function(block.dense()) for block in x.row_blocks(rows)])
        return ops.map_blocks(function, [x], rows)

    def _centre(self, block: Array) -> Array:
        centred = subtract(block, self.mean[..., None, :])
        centred -= self.mean_remainder[..., None, :]
        centred /= self.scale[..., None, :]
        return centred

    def _project(self, x: Array, directions: Array) -> Array:
        """The centred and scaled rows of x, times directionsᵀ."""
        ops = self.ops
        mean, remainder = self.mean[..., None, :], self.mean_remainder[..., None, :]
        if isinstance(x, Csr) and x.shape[0]:
            samples = SparseSamples(x, None, x.shape[0], self.mean.dtype)
            return samples.less(mean, remainder, self.scale[None, :]).project(directions)
        if x.shape[-2] <= directions.shape[-2]:
            return self._each_block(x, lambda block: ops.matmul(self._centre(block), directions.mT))
        # With many rows it is cheaper to scale the directions than the data.
        matrix = (directions / self.scale[..., None, :]).mT
        shift = -ops.matmul(remainder, matrix)

        def scores(block: Array) -> Array:
            return add(ops.matmul(subtract(block, mean), matrix), shift)

        return self._each_block(x, scores)

    def _restore(self, z: Array, decode: Callable[[Array], Array], width: int = 0) -> Array:
        """Decode rows to centred and scaled features, and those to the input's units."""

        def restore(block: Array) -> Array:
            rows = decode(self.ops.cast(block, self.mean.dtype)) * self.scale[..., None, :]
            rows += self.mean_remainder[..., None, :]
            rows += self.mean[..., None, :]
            return rows

        return self._each_block(z, restore, max(width, self.n_features))
