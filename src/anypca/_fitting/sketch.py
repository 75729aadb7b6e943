"""A low-rank summary of rows that are too wide for a d×d matrix.

This is the incremental SVD with a moving mean of Ross, Lim, Lin and Yang, "Incremental learning
for robust visual tracking" (2008). It departs from that in two ways, which both leave out less:
it keeps spare directions beyond those that are wanted, and it truncates only when it is full.
"""

import math
from typing import Any, Self

from anypca._backend import Array, Backend, Tree, backend_of, map_arrays, static
from anypca._fitting.fit import fit
from anypca._input.data import Data, check_row_count
from anypca._input.finite import refuse_non_finite
from anypca._input.request import Request
from anypca._linalg.basics import length, nonzero, two_floats
from anypca._model.assemble import assemble
from anypca._model.model import Model

# A truncation keeps twice the wanted directions, and this many more.
_SPARE_DIRECTIONS = 16
# The factor grows by this much between truncations, so that small batches share their cost.
_GROWTH = 1.5
# A summary of fewer numbers is too small to be worth truncating.
_SMALL_ENTRIES = 2**21
# A batch of more numbers is summarised on its own first, so that it is never copied.
_LARGE_ENTRIES = 2**25


class Sketch(Tree):
    """The exact mean and variances of rows, and a factor F with FᵀF near their scatter matrix.

    Truncation only takes away, so no singular value of F is too large, and none of their squares
    is too small by more than that of `discarded_norm`.
    """

    origin: Array  # (d,), near the mean.
    offset: Array  # (d,), the mean less `origin`.
    squares: Array  # (d,), of each column's deviations from its mean, in the widest dtype.
    factors: tuple[Array, ...]  # The rows of F, in pieces.
    count: float
    discarded_norm: float
    n_components: int = static()

    @property
    def ops(self) -> Backend:
        return backend_of(self.origin)

    def plus(self, x: Any) -> Self:
        """The sketch with a batch added, still in the library and precision of the first."""
        n, d = Data(x).array.shape
        if not n:
            return self
        capacity = _capacity(self.n_components, d)
        batch = _summarise(x, self.n_components, max(capacity, _LARGE_ENTRIES // d))
        with self.ops.session():
            merged = self._merged(batch)
            if sum(factor.shape[0] for factor in merged.factors) <= capacity:
                return merged
            model = merged._fit_factor(_rank(self.n_components, d))
            return merged._replace(
                factors=(_factor_of(model),), discarded_norm=merged._left_out_by(model)
            )

    def fit(self) -> Model:
        """The model of the leading `n_components` directions."""
        ops, n, d, k = self.ops, self.count, self.origin.shape[0], self.n_components
        check_row_count(int(n), (int(n), d))
        Request(k).count(min(int(n), d))
        with ops.session():
            model = self._fit_factor(k)
            mean, remainder = two_floats(self.origin, self.offset)
            norms = ops.xp.sqrt(self.squares + n * ops.cast(mean, ops.wide) ** 2)
            sizes = norms / ops.cast(nonzero(model.singular_values[:1]), ops.wide)
            return assemble(
                mean,
                model.components,
                model.singular_values / math.sqrt(n - 1),
                noise_deviation=self._left_out_by(model) / math.sqrt((n - 1) * max(d - k, 1)),
                n_samples=n,
                mean_remainder=remainder,
                column_sizes=ops.xp.where(self.squares == 0, 1.0, sizes),
                solver=model.solver,
            )

    def variance(self, ddof: float = 1) -> Array:
        """The variance of each feature, of shape (d,), which divides by n - ddof."""
        with self.ops.session():
            return self.ops.cast(self.squares / (self.count - ddof), self.origin.dtype)

    def discarded_ratio(self) -> float:
        """The share of the whole variance that truncations have left out."""
        if not self.discarded_norm:
            return 0.0
        with self.ops.session():
            total_norm = float(length(self.ops.xp.sqrt(self.squares))[0])
        return (self.discarded_norm / total_norm) ** 2

    def _merged(self, other: "Sketch") -> Self:
        """The scatter within each group, and one row for that between their means."""
        ops, dtype = self.ops, self.origin.dtype

        def adopted(a: Array, dtype: Any = dtype) -> Array:
            return ops.beside(ops.adopt(a, other.ops, dtype), self.origin)

        count = self.count + other.count
        gap = (adopted(other.origin) - self.origin) + (adopted(other.offset) - self.offset)
        between = math.sqrt(self.count * other.count / count) * gap
        squares = self.squares + adopted(other.squares, ops.wide)
        return self._replace(
            offset=self.offset + other.count / count * gap,
            squares=squares + ops.cast(between, ops.wide) ** 2,
            factors=(*self.factors, *map(adopted, other.factors), between[None, :]),
            count=count,
            discarded_norm=math.hypot(self.discarded_norm, other.discarded_norm),
        )

    def _fit_factor(self, n_components: int) -> Model:
        factor, *others = self.factors
        if others:
            factor = self.ops.xp.concat(self.factors)
        return fit(factor, n_components, center=False, ddof=0)

    def _left_out_by(self, model: Model) -> float:
        return math.hypot(self.discarded_norm, float(model.leftover_norm))


def sketch_of(x: Any, n_components: int) -> Sketch:
    """The sketch of a dense, sparse or Dask matrix. Its leading directions are exact."""
    d = Data(x).array.shape[1]
    return _summarise(x, n_components, _capacity(n_components, d))


def _rank(n_components: int, d: int) -> int:
    """The directions that a truncation keeps."""
    return min(2 * n_components + _SPARE_DIRECTIONS, d)


def _capacity(n_components: int, d: int) -> int:
    """The rows that the factor may grow to."""
    return max(int(_GROWTH * _rank(n_components, d)), _SMALL_ENTRIES // d)


def _factor_of(model: Model) -> Array:
    return model.singular_values[:, None] * model.components


def _summarise(x: Any, n_components: int, most_rows: int) -> Sketch:
    """The sketch of one batch, whose factor is its centred rows if there are few enough."""
    data = Data(x)
    ops, (n, d) = data.ops, data.array.shape
    with ops.session():
        if n <= most_rows:
            origin, offset, factor = _centred(data)
            squares, discarded_norm = _squares_of(factor), 0.0
        else:
            model = map_arrays(ops.stop_gradient, fit(x, _rank(n_components, d)))
            origin, offset, factor = model.mean, model.mean_remainder, _factor_of(model)
            squares = _squares_about(data, origin, offset)
            discarded_norm = float(model.leftover_norm)
        sketch = Sketch(
            origin=origin,
            offset=offset,
            squares=squares,
            factors=(factor,),
            count=float(n),
            discarded_norm=discarded_norm,
            n_components=n_components,
        )
        return map_arrays(ops.stop_gradient, sketch)


def _centred(data: Data) -> tuple[Array, Array, Array]:
    """The mean in two parts, and the rows less it."""
    ops, x = data.ops, data.array
    if data.is_lazy:
        x = x.compute()
    elif data.is_sparse:
        x = x.dense()
    refuse_non_finite(x, None, None)
    rows = ops.cast(ops.stop_gradient(x), data.precision)
    origin = ops.column_sums(rows)[0, :] / x.shape[0]
    rows = rows - origin
    offset = ops.column_sums(rows)[0, :] / x.shape[0]
    rows -= offset
    return origin, offset, rows


def _squares_of(rows: Array) -> Array:
    ops = backend_of(rows)
    rows = ops.cast(rows, ops.wide)
    return ops.column_dots(rows, rows)[0, :]


def _squares_about(data: Data, origin: Array, offset: Array) -> Array:
    """Each column's sum of squared deviations from the mean, with no copy of the data."""
    ops, x, (n, d) = data.ops, data.array, data.array.shape
    xp, origin, offset = ops.xp, ops.cast(origin, ops.wide), ops.cast(offset, ops.wide)
    if data.is_lazy:
        return ((x - origin - offset) ** 2).sum(axis=0).compute()
    if data.is_sparse:
        mean = origin + offset
        deviations = ops.cast(x.data, ops.wide) - xp.take(mean, x.columns)
        stored = x.with_data(deviations**2).column_sums()[0, :]
        zeros = n - x.with_data(xp.ones_like(deviations)).column_sums()[0, :]
        return stored + zeros * mean**2

    def squares(block: Array) -> Array:
        return _squares_of(ops.cast(block, ops.wide) - origin - offset)

    return ops.reduce_blocks(squares, [ops.stop_gradient(x)], ops.block_rows(8 * d))
