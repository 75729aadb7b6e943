"""How far rounding may have moved the eigenvalues of a computed XᵀX.

The errors in its entries are independent, and follow the sizes of their columns. So they move the
variance along v by about e = Σᵢ vᵢ²·roundingᵢ, and couple two directions by √(e·e′), which moves
each by e·e′/gap. A direction that has been measured again from the data keeps only its coupling
to those that have not. Finally, no value may be overtaken by one that was ranked below it, be
that among the known directions or outside them. A bias that all the entries share scales the
values instead, and `covariance` allows for that apart.
"""

import math

from anypca._backend import Array, backend_of, step
from anypca._data.accumulator import crowding
from anypca._linalg.basics import nonzero, root
from anypca._linalg.eigen import Eigenpairs

# The levels tried for a bound on the rounding outside: the largest, times powers of this.
_LEVEL_RATIO, _LEVELS = 1 / 8, 12


@step
def with_rounding(
    pairs: Eigenpairs, rounding: Array, edge: Array, first_measured: int
) -> Eigenpairs:
    """The pairs, with all their errors. No direction outside them had a value above `edge`."""
    ops, (width, size) = backend_of(pairs.values), pairs.vectors.shape[-2:]
    xp, values = ops.xp, pairs.values
    rounding = ops.cast(rounding, values.dtype)
    places = ops.arange(width)
    is_measured = places >= first_measured
    noise = xp.sum(pairs.vectors**2 * rounding, axis=-1)
    if first_measured < width:
        noise = noise + pairs.coupling

    gaps = values[..., None] - values[..., None, :]
    shifts = _shift(noise[..., None] * noise[..., None, :], abs(gaps))
    if first_measured < width:
        shifts = xp.where(is_measured[:, None] & is_measured, 0.0, shifts)
    errors = pairs.errors + root(xp.sum(shifts**2, axis=-1))

    if width < size:
        beyond = crowding(size - width) * (
            _rounding_outside(pairs.vectors, rounding) + pairs.coupling[..., -1:]
        )
        clearance = values - edge
        errors = errors + _shift(math.sqrt(size - width) * noise * beyond, clearance)
        errors = xp.maximum(errors, beyond - clearance)
    else:
        # Measured last of all, a value is too high if anything, and a variance is not negative.
        errors = xp.where(is_measured, xp.minimum(errors, values + pairs.errors), errors)
    overtaken = xp.where(places[:, None] <= places, errors[..., None, :] - gaps, 0.0)
    return pairs._replace(errors=xp.max(overtaken, axis=-1))


def _shift(squared_coupling: Array, gap: Array) -> Array:
    xp = backend_of(gap).xp
    return squared_coupling / nonzero(xp.maximum(gap, xp.sqrt(squared_coupling)))


def outside_shares(vectors: Array) -> Array:
    """How much of each axis lies outside the span of orthonormal vectors, as a row."""
    return abs(1 - backend_of(vectors).xp.sum(vectors**2, axis=-2, keepdims=True))


def _rounding_outside(vectors: Array, rounding: Array) -> Array:
    """A bound on Σᵢ vᵢ²·roundingᵢ for a unit v that is orthogonal to `vectors`.

    It is at most any level, plus the share outside of whatever exceeds that level.
    """
    ops = backend_of(vectors)
    xp = ops.xp
    powers = _LEVEL_RATIO ** ops.arange(_LEVELS, rounding.dtype)[:, None]
    levels = xp.max(rounding, axis=-1, keepdims=True) * powers
    excess = xp.where(rounding > levels, rounding - levels, 0.0) * outside_shares(vectors)
    return xp.min(levels + xp.sum(excess, axis=-1, keepdims=True), axis=-2)
