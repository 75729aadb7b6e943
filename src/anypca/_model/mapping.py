"""What all fitted maps share: the mean and scale, and moving between libraries."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from anypca._backend import Array, Backend, DType, Tree, backend_of, is_array, map_arrays, static
from anypca._backend.numpy import is_two_floats
from anypca._backend.portable import add
from anypca._backend.sparse import Csr
from anypca._data.holes import FEWEST_ROWS
from anypca._data.rows import row_bytes, subtract
from anypca._input.axes import is_integer
from anypca._input.data import read_like
from anypca._input.features import PLAIN, Features, HasFeatures
from anypca._linalg.basics import split_at_float32
from anypca._model.imputer import Imputer

_FEWEST_BLOCK_ROWS = 256  # Fewer would make a slow product.


def per_problem(value: Any, axes: int = 1) -> Any:
    """A float as it is, or an array of one value for each problem with `axes` more axes."""
    if isinstance(value, int | float):
        return value
    return value[(..., *[None] * axes)]


def sparse_shift(x: Csr, mean: Array) -> Array:
    """The part of the mean to subtract before a product, since afterwards it would cancel.

    Only a column over half full can have a mean far above its spread, and filling it in at most
    doubles its entries.
    """
    xp = backend_of(mean).xp
    stored = x.with_data(xp.ones_like(x.data, dtype=mean.dtype)).column_sums()
    return xp.where(stored > x.shape[0] / 2, mean, 0.0)


class Mapping(Tree, HasFeatures):
    """The base of every fitted map: it subtracts `mean` and divides by `scale`."""

    mean: Array
    mean_remainder: Array  # What rounding took from `mean`: it matters far from the origin.
    scale: Array
    features: Features = static(default=PLAIN)
    imputer: Imputer | None = None  # With missing="em", it completes the rows that have holes.

    @property
    def ops(self) -> Backend:
        return backend_of(self.mean)

    @property
    def n_features(self) -> int:
        """d, the number of features."""
        return self.mean.shape[-1]

    @property
    def missing(self) -> str:
        """What is done with a row that holds NaN: "raise", "drop" or "em", as in `fit`."""
        return self.features.missing

    def to(self, like: Any) -> Self:
        """The same map in the library, device and precision (float32 at least) of an array.

        Args:
            like: Any array, such as the data or `torch.empty(0, device="cuda")`.
        """
        data = read_like(like)
        moved = self._converted(data.ops, data.precision)._with_fixed_structure()
        return data.ops.beside(moved, data.array)

    def detach(self) -> Self:
        """The same map with no autograd graph, so that no gradient reaches the fitted data."""
        return map_arrays(self.ops.stop_gradient, self)

    def __len__(self) -> int:
        """The length of a stack's first axis."""
        if not self._stack:
            raise TypeError(
                f"this {type(self).__name__} is of a single problem; only a stack, from "
                "stacked=True or vmap, has a length and items. For fewer components, use truncate"
            )
        return self._stack[0]

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Self:
        """One map of a stack, or a smaller stack, indexed as an array of the stack would be."""
        len(self)
        indices = index if isinstance(index, tuple) else (index,)
        if not all(is_integer(i) or isinstance(i, slice) for i in indices):
            raise TypeError(f"a stack takes integers and slices as indices, not {index!r}")
        np.empty(self._stack)[indices]  # NumPy checks the bounds, which JAX would not.
        with self.ops.session():
            return map_arrays(lambda a: a[(*indices, ...)] if a.ndim else a, self)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length.

    @classmethod
    def _centred_as(cls, model: "Mapping", **fields: Any) -> Self:
        """A map with these fields of its own, which reads and centres rows as `model` does."""
        return cls(**{name: getattr(model, name) for name in _CENTRING_FIELDS}, **fields)

    @property
    def _stack(self) -> tuple[int, ...]:
        return tuple(self.mean.shape[:-1])

    def _with_fixed_structure(self) -> Self:
        """The same map, with the one tree structure that JAX needs."""
        return self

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
                model = self._with_split_mean()
            return map_arrays(lambda a: ops.adopt(a, source, dtype), model)

    def _with_split_mean(self) -> Self:
        """With a mean that float32 can hold, and the rest of it in the remainder."""
        mean, lost = split_at_float32(self.mean)
        return self._replace(mean=mean, mean_remainder=lost + self.mean_remainder)

    # For the row functions of subclasses

    def _each_block(self, x: Array, function: Callable[[Array], Array], width: int = 0) -> Array:
        """Apply a function of rows, whose temporaries are `width` wide, a block at a time."""
        ops, dtype = self.ops, self.mean.dtype
        size = row_bytes(x, dtype) * max(x.shape[-1], width) // x.shape[-1]
        rows = ops.block_rows(max(size, 1), _FEWEST_BLOCK_ROWS)
        if isinstance(x, Csr):
            return ops.map_blocks(lambda block: function(block.dense()), [x], rows)
        return ops.map_blocks(function, [x], rows)

    def _centre(self, block: Array) -> Array:
        """The rows, centred and scaled. An imputer fills their holes."""
        if self.imputer is None or self._is_complete(block):
            return self._deviations_from_mean(block)
        return self._with_holes(block, Imputer.completed, self.imputer)

    def _is_complete(self, block: Array) -> bool:
        """Whether the rows are known to have no holes."""
        ops = self.ops
        if not ops.is_float(block.dtype) or block.shape[-2] == 0:
            return True
        return not ops.is_capturing() and bool(ops.holds(~ops.xp.isnan(block)))

    def _with_holes(
        self, x: Array, method: Callable[[Imputer, Array, Array], Array], imputer: Imputer
    ) -> Array:
        """Call a method of an imputer on dense rows, in the widest precision."""
        ops, xp, dtype = self.ops, self.ops.xp, self.mean.dtype
        imputer = map_arrays(lambda a: ops.cast(a, ops.wide), imputer)

        def of_block(block: Array) -> Array:
            block = block if is_two_floats(block.dtype) else ops.cast(block, dtype)
            is_hole = xp.isnan(block)
            # NaN is taken out before any arithmetic, or it would reach the gradients.
            centred = self._deviations_from_mean(xp.where(is_hole, self.mean[..., None, :], block))
            rows = ops.cast(xp.where(is_hole, 0.0, centred), ops.wide)
            return ops.cast(method(imputer, rows, ops.cast(~is_hole, ops.wide)), dtype)

        size = row_bytes(x, ops.wide) * imputer.width // self.n_features
        return ops.map_blocks(of_block, [x], ops.block_rows(max(size, 1), FEWEST_ROWS))

    def _deviations_from_mean(self, block: Array) -> Array:
        centred = subtract(block, self.mean[..., None, :])
        centred -= self.mean_remainder[..., None, :]
        centred /= self.scale[..., None, :]
        return centred

    def _uncentre(self, centred: Array) -> Array:
        rows = centred * self.scale[..., None, :]
        rows += self.mean_remainder[..., None, :]
        rows += self.mean[..., None, :]
        return rows

    def _project(self, x: Array, directions: Array) -> Array:
        """The centred and scaled rows of x, times directionsᵀ."""
        ops = self.ops
        mean, remainder = self.mean[..., None, :], self.mean_remainder[..., None, :]
        if isinstance(x, Csr) and x.shape[0] and self.imputer is None:
            return self._project_sparse(x, directions / self.scale)
        if x.shape[-2] <= directions.shape[-2] or self.imputer is not None:
            return self._each_block(x, lambda block: ops.matmul(self._centre(block), directions.mT))
        # With many rows it is cheaper to scale the directions than the data.
        matrix = (directions / self.scale[..., None, :]).mT
        shift = -ops.matmul(remainder, matrix)

        def scores(block: Array) -> Array:
            return add(ops.matmul(subtract(block, mean), matrix), shift)

        return self._each_block(x, scores)

    def _project_sparse(self, x: Csr, directions: Array) -> Array:
        ops, mean = self.ops, self.mean[None, :]
        shift = sparse_shift(x, mean)
        columns = ops.copy(directions.mT)
        scores = subtract(x, shift).matmul(columns)
        scores -= ops.matmul((mean - shift) + self.mean_remainder, columns)
        return scores

    def _restore(self, z: Array, decode: Callable[[Array], Array], width: int = 0) -> Array:
        """Decode rows to centred and scaled features, and those to the input's units."""

        def restore(block: Array) -> Array:
            return self._uncentre(decode(self.ops.cast(block, self.mean.dtype)))

        return self._each_block(z, restore, max(width, self.n_features))


_CENTRING_FIELDS = tuple(field.name for field in dataclasses.fields(Mapping))
