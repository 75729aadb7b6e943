"""The user's choice of centre and scale, applied to the statistics.

The solvers see X = √(w/Σw)·(x - mean)/(scale·size), whose Frobenius norm is 1.
"""

from anypca._backend import Array, DType, Tree, backend_of, map_arrays, static, step
from anypca._data.accumulator import Scatter
from anypca._data.statistics import NEAR, Statistics
from anypca._linalg.basics import hypot, length, nonzero, split_at_float32

_LARGEST_SIZE = 1e30


class Terms(Tree):
    """A centred row is (x - shift) / unit · gain - offset. Each term is a row, (..., 1, d).

    Only the first two touch the data. The others are applied to the small side of a product.
    """

    shift: Array
    unit: Array | None  # Needed only where squares could overflow or vanish.
    gain: Array
    offset: Array
    is_near_zero: bool = static(default=False)  # Whether a thin product may leave out the shift.
    all_vary: bool = static(default=False)  # As in `Statistics`.


class Centring(Tree):
    """What is subtracted from each feature and what it is divided by, as rows (..., 1, d)."""

    count: Array
    mean: Array
    remainder: Array
    scale: Array
    size: Array  # The root mean square length of a centred and scaled row. `terms` make it 1.
    column_sizes: Array  # As `Tolerance` has them.
    terms: Terms


@step
def centring_for(
    statistics: Statistics,
    center: Array,
    standardize: Array,
    ddof: float,
    is_single: bool,
    is_sparse: bool = False,
) -> tuple[Centring, Scatter | None]:
    """The centring, in float32 if `is_single`, and XᵀX under it if the statistics have that.

    `center` and `standardize` are each a bool, or as `read_per_feature` gives them.
    """
    ops = statistics.ops
    xp = ops.xp
    dtype = xp.float32 if is_single else statistics.mean.dtype
    shift, rest = statistics.rounded_mean(dtype)
    mean, remainder, spread, displacement = shift, rest, statistics.spread, None
    if center is not True:
        mean, remainder = _given_centre(center, shift, dtype)
        displacement = statistics.offset_from(mean, remainder)
        spread = hypot(spread, displacement)

    if standardize is False:
        scale = xp.ones_like(spread)
    elif standardize is True:
        scale = nonzero(spread * (statistics.count / (statistics.count - ddof)) ** 0.5)
    else:
        scale = xp.zeros_like(spread) + ops.cast(standardize, spread.dtype)
    is_plain = statistics.is_moderate and center is True and standardize is False
    if is_plain:
        divisor = size = xp.sqrt(xp.sum(spread * spread, axis=-1, keepdims=True))
    else:
        size = length(spread / scale)
        divisor = nonzero(size) * scale

    # Subtracting would fill a sparse matrix in, so it is left for the small side of the products.
    if is_sparse:
        shift = xp.where(abs(shift) <= NEAR * statistics.spread, 0.0, shift)
    is_constant, unit, gain = statistics.spread == 0, None, 1 / divisor
    if not statistics.is_moderate:
        unit = xp.where(is_constant, divisor, statistics.spread)
        gain = unit / divisor
    offset = (mean - shift) + remainder
    terms = Terms(
        shift=shift,
        unit=unit,
        gain=xp.broadcast_to(gain, shift.shape),
        offset=offset / divisor,
        is_near_zero=statistics.is_near_zero,
        all_vary=statistics.all_vary,
    )

    sizes = xp.hypot(statistics.mean, statistics.spread)
    if displacement is not None:
        sizes = xp.maximum(sizes, spread)
    sizes = xp.minimum(sizes / divisor, _LARGEST_SIZE)
    if not statistics.all_vary:  # A column that centring empties adds no rounding to a direction.
        sizes = xp.where(spread == 0, 0.0, sizes)
    centring = Centring(
        count=statistics.count,
        mean=mean,
        remainder=remainder,
        scale=scale,
        size=size,
        column_sizes=ops.stop_gradient(sizes),
        terms=terms,
    )
    scatter = statistics.scatter
    if scatter is not None:
        gains = statistics.unit / divisor
        scatter = scatter.scaled(gains if is_plain else xp.where(is_constant, 0.0, gains))
        if displacement is not None:
            scatter = scatter.moved(displacement / divisor)
    if dtype != spread.dtype:
        centring = map_arrays(lambda a: ops.cast(a, dtype), centring)
    return centring, scatter


def _given_centre(center: Array, like: Array, dtype: DType) -> tuple[Array, Array]:
    """A centre comes as two floats of the widest precision, and stays two floats."""
    ops = backend_of(like)
    zeros = ops.xp.zeros_like(like)
    if center is False:
        return zeros, zeros
    rounded, lost = center[:1, :], center[1:, :]
    if center.dtype != dtype:
        rounded, more = split_at_float32(rounded)
        lost = lost + more
    return zeros + ops.cast(rounded, like.dtype), zeros + ops.cast(lost, like.dtype)
