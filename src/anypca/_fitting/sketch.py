"""A low-rank summary of rows that are too wide for a d×d matrix.

This is the incremental SVD with a moving mean of Ross, Lim, Lin and Yang, "Incremental learning
for robust visual tracking" (2008). It departs from that in two ways, which both leave out less:
it keeps spare directions beyond those that are wanted, and it truncates only when it is full.
"""

import functools
import math
import operator
from typing import Any, Self

from anypca._backend import Array, DType, Tree, map_arrays, static
from anypca._data.rows import Rows, Source, subtract
from anypca._data.statistics import Statistics, pooled
from anypca._fitting.fit import fit
from anypca._fitting.lazy import lazy_source, refuse_non_finite_in
from anypca._fitting.pipeline import checked_statistics
from anypca._input.data import Data, Widened, check_row_count
from anypca._input.request import Request
from anypca._linalg.basics import length, nonzero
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

    statistics: Statistics  # In the widest dtype.
    factors: tuple[Array, ...]  # The rows of F, in pieces.
    count: float
    discarded_norm: float
    n_components: int = static()

    @property
    def dtype(self) -> DType:
        return self.factors[0].dtype

    def plus(self, x: Any) -> Self:
        """The sketch with a batch added, still in the library and precision of the first."""
        data = Data(x, stays_on_disk=True)
        n, d = data.array.shape
        if not n:
            return self
        capacity = _capacity(self.n_components, d)
        batch = _summarise(data, self.n_components, max(capacity, _LARGE_ENTRIES // d))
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
        ops, n, k = self.ops, self.count, self.n_components
        d = self.factors[0].shape[1]
        check_row_count(int(n), (int(n), d))
        Request(k).count(min(int(n), d))
        with ops.session():
            model = self._fit_factor(k)
            mean, remainder = _mean_in(self.statistics, self.dtype)
            spread = self.statistics.spread[0, :]
            norms = math.sqrt(n) * ops.xp.hypot(spread, self.statistics.mean[0, :])
            sizes = norms / ops.cast(nonzero(model.singular_values[:1]), ops.wide)
            return assemble(
                mean,
                model.components,
                model.singular_values / math.sqrt(n - 1),
                noise_deviation=self._left_out_by(model) / math.sqrt((n - 1) * max(d - k, 1)),
                n_samples=n,
                mean_remainder=remainder,
                column_sizes=ops.xp.where(spread == 0, 1.0, sizes),
                solver=model.solver,
            )

    def variance(self, ddof: float = 1) -> Array:
        """The variance of each feature, of shape (d,), which divides by n - ddof."""
        with self.ops.session():
            squares = self.count * self.statistics.spread[0, :] ** 2
            return self.ops.cast(squares / (self.count - ddof), self.dtype)

    def discarded_ratio(self) -> float:
        """The share of the whole variance that truncations have left out."""
        if not self.discarded_norm:
            return 0.0
        with self.ops.session():
            total_norm = math.sqrt(self.count) * float(length(self.statistics.spread)[0, 0])
        return (self.discarded_norm / total_norm) ** 2

    def _merged(self, other: "Sketch") -> Self:
        """The scatter within each group, and one row for that between their means."""
        ops, mine = self.ops, self.statistics

        def adopted(a: Array, dtype: DType = self.dtype) -> Array:
            return ops.beside(ops.adopt(a, other.ops, dtype), mine.mean)

        theirs = map_arrays(functools.partial(adopted, dtype=ops.wide), other.statistics)
        count = self.count + other.count
        gap = theirs.offset_from(mine.mean, mine.remainder)
        between = ops.cast(math.sqrt(self.count * other.count / count) * gap, self.dtype)
        return self._replace(
            statistics=pooled(mine, theirs),
            factors=(*self.factors, *map(adopted, other.factors), between),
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
    """The sketch of any matrix that `fit` takes. Its leading directions are exact."""
    data = Data(x, stays_on_disk=True)
    return _summarise(data, n_components, _capacity(n_components, data.array.shape[1]))


def _rank(n_components: int, d: int) -> int:
    """The directions that a truncation keeps."""
    return min(2 * n_components + _SPARE_DIRECTIONS, d)


def _capacity(n_components: int, d: int) -> int:
    """The rows that the factor may grow to."""
    return max(int(_GROWTH * _rank(n_components, d)), _SMALL_ENTRIES // d)


def _factor_of(model: Model) -> Array:
    return model.singular_values[:, None] * model.components


def _summarise(data: Data, n_components: int, most_rows: int) -> Sketch:
    """The sketch of one batch, whose factor is its centred rows if there are few enough."""
    ops, dtype, (n, d) = data.ops, data.precision, data.array.shape
    with ops.session():
        source: Source = Rows.of(ops.stop_gradient(data.array), None, dtype)
        if data.is_lazy:
            source = lazy_source(data.array, None, dtype)
        refuse = functools.partial(refuse_non_finite_in, source)
        statistics = checked_statistics(source, None, True, refuse).widened()
        if n <= most_rows:
            centre = functools.partial(_centred, *_mean_in(statistics, dtype))
            factors = source.reduce(centre, operator.add)
            discarded_norm = 0.0
        else:
            x = data.array.native if data.is_sparse else data.array
            model = fit(Widened(x) if data.is_widened else x, _rank(n_components, d)).detach()
            factors = (_factor_of(model),)
            discarded_norm = float(model.leftover_norm)
    return Sketch(
        statistics=statistics,
        factors=factors,
        count=float(n),
        discarded_norm=discarded_norm,
        n_components=n_components,
    )


def _mean_in(statistics: Statistics, dtype: DType) -> tuple[Array, Array]:
    """The mean as a vector of this dtype, and what rounding took from it."""
    mean, remainder = (statistics.ops.cast(a[0, :], dtype) for a in statistics.rounded_mean(dtype))
    return mean, remainder


def _centred(mean: Array, remainder: Array, part: Rows, _: slice) -> tuple[Array]:
    rows = subtract(part.x if part.filled is None else part.x.dense(), mean)
    rows -= remainder
    return (rows,)
