"""What the solvers and the fit know of data, whatever its kind."""

from typing import Protocol, Self

from anypca._backend import Array, Backend, DType, Tree, backend_of, map_arrays, static, step
from anypca._linalg.basics import hypot, length, nonzero, split_at_float32, two_floats


class Columns(Tree):
    """The weighted statistics of each feature, as rows of shape (..., 1, d)."""

    count: Array  # A float, unless weights are stacked, traced or differentiated.
    mean: Array
    remainder: Array | None  # What rounding took from `mean`, if that matters beside the spread.
    spread: Array  # The root mean square deviation from the mean.
    moderate: bool = static(default=False)  # Known to be finite, and safe to square unscaled.

    @property
    def ops(self) -> Backend:
        return backend_of(self.mean)

    def offset_from(self, mean: Array, remainder: Array | None) -> Array:
        """This mean less another, accurately even where both are far larger than the result."""
        offset = self.mean - mean
        if self.remainder is not None:
            offset = offset + self.remainder
        return offset if remainder is None else offset - remainder

    def widened(self) -> "Columns":
        """In the device's widest precision, in which sums of many lose little."""
        return _widened(self)._replace(count=self.count)

    def narrowed(self, dtype: DType) -> Self:
        """Widened statistics, back in `dtype`."""
        if dtype == self.mean.dtype:
            return self
        mean, lost = split_at_float32(self.mean)
        columns = self._replace(mean=mean, remainder=lost + self.remainder)
        return map_arrays(lambda a: self.ops.cast(a, dtype), columns)

    def __add__(self, other: "Columns") -> "Columns":
        larger, smaller = (self, other) if self.count >= other.count else (other, self)
        count = self.count + other.count
        return _pool(larger, smaller, smaller.count / count)._replace(count=count)


@step
def _widened(columns: Columns) -> Columns:
    ops = columns.ops
    wide = map_arrays(lambda a: ops.cast(a, ops.wide), columns)
    mean, remainder = two_floats(
        wide.mean, 0 * wide.mean if wide.remainder is None else wide.remainder
    )
    return Columns(count=None, mean=mean, remainder=remainder, spread=wide.spread)


@step
def _pool(first: Columns, second: Columns, share: float) -> Columns:
    """Chan's update, for a second group that makes up `share` of the whole."""
    gap = second.offset_from(first.mean, first.remainder)
    moved = share * gap if first.remainder is None else share * gap + first.remainder
    mean, remainder = two_floats(first.mean, moved)
    rest = 1 - share
    spread = hypot(
        rest**0.5 * first.spread, share**0.5 * second.spread, (rest * share) ** 0.5 * gap
    )
    return Columns(count=first.count, mean=mean, remainder=remainder, spread=spread)


class Centring(Tree):
    """What is subtracted from each feature and what it is divided by, as rows (..., 1, d)."""

    count: Array
    mean: Array
    remainder: Array | None
    scale: Array | None
    spread: Array  # The root mean square of each feature once centred and scaled.
    size: Array  # The norm of `spread`: the root mean square length of a row.
    moderate: bool = static(default=False)

    @property
    def ops(self) -> Backend:
        return backend_of(self.mean)


def centring_for(columns: Columns, center: Array, standardize: Array, ddof: float) -> Centring:
    """Apply the user's options, each a bool or one value per feature, to the statistics."""
    centring = _centring_for(columns, center, standardize, ddof)
    return centring._replace(count=columns.count)


@step
def _centring_for(columns: Columns, center: Array, standardize: Array, ddof: float) -> Centring:
    ops = columns.ops
    xp = ops.xp
    mean, remainder, spread = columns.mean, columns.remainder, columns.spread
    if center is not True:
        mean, remainder = xp.zeros_like(mean), None
        if center is not False:
            # It comes in the widest precision, and keeps all its digits.
            rounded = ops.cast(center, mean.dtype)
            lost = ops.cast(center - ops.cast(rounded, center.dtype), mean.dtype)
            mean, remainder = mean + rounded, mean + lost
        spread = hypot(spread, columns.offset_from(mean, remainder))
    scale = None
    if standardize is True:
        scale = nonzero(spread * (columns.count / (columns.count - ddof)) ** 0.5)
    elif standardize is not False:
        scale = xp.zeros_like(mean) + standardize
    if scale is not None:
        spread = spread / scale
    moderate = columns.moderate and center is True and scale is None
    size = xp.sqrt(xp.sum(spread * spread, axis=-1, keepdims=True)) if moderate else length(spread)
    return Centring(
        count=None,
        mean=mean,
        remainder=remainder,
        scale=scale,
        spread=spread,
        size=size,
        moderate=moderate,
    )


class View(Protocol):
    """The centred, scaled and weighted matrix X, divided by its Frobenius norm."""

    @property
    def ops(self) -> Backend: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def density(self) -> float:
        """The cost of a product, as a share of its cost for a dense array in memory."""

    def transposed(self) -> Self: ...

    def widened(self) -> Self:
        """The same matrix, with its products taken in the device's widest precision."""

    def scatter(self) -> tuple[Array, Array]:
        """XᵀX, and its diagonal summed apart from it and more accurately."""

    def rotated_scatter(self, basis: Array) -> Array:
        """YᵀY for Y = X·basisᵀ."""

    def product(self, vectors: Array) -> Array:
        """vectors·XᵀX."""

    def project(self, vectors: Array) -> Array:
        """X·vectorsᵀ, up to a factor."""

    def factor(self) -> Array:
        """A matrix R of few rows with RᵀR = XᵀX, found without squaring."""


class Samples(Protocol):
    """Rows as the user holds them, with their weights."""

    def survey(self, exact: bool) -> Columns:
        """The statistics of each feature. `exact` if even the smallest spread matters."""

    def centred(self, centring: Centring) -> View: ...


def merge_factors(first: Array, second: Array) -> Array:
    """The factor of the rows of two matrices together, from the factor of each."""
    ops = backend_of(first)
    return ops.triangle(ops.xp.concat([first, second], axis=-2))
