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
from anypca._linalg.basics import squared_norms
from anypca._linalg.eigen import Eigenpairs

# The levels tried for a bound on the rounding outside: the largest, times powers of this.
_LEVEL_RATIO, _LEVELS = 1 / 8, 12
_LEAST_NOISE = 1e-100  # Below every floor. It keeps a coupling from being 0.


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

    roots = xp.sqrt(noise + _LEAST_NOISE)
    gaps = abs(values[..., None] - values[..., None, :])
    shifts = _shift(roots[..., None] * roots[..., None, :], gaps)
    if first_measured < width:
        shifts = xp.where(is_measured[:, None] & is_measured, 0.0, shifts)
    errors = pairs.errors + xp.sqrt(squared_norms(shifts))

    if width < size:
        beyond = crowding(size - width) * (
            _rounding_outside(pairs.vectors, rounding) + pairs.coupling[..., -1:]
        )
        clearance = values - edge
        coupling = roots * xp.sqrt(math.sqrt(size - width) * beyond + _LEAST_NOISE)
        errors = errors + _shift(coupling, clearance)
        errors = xp.maximum(errors, beyond - clearance)
    else:
        # Measured last of all, a value is too high if anything, and a variance is not negative.
        errors = xp.where(is_measured, xp.minimum(errors, values + pairs.errors), errors)
    # The most that a value may be is the most that it, or any below it, may be.
    highest = xp.where(places[:, None] <= places, (values + errors)[..., None, :], 0.0)
    return pairs._replace(errors=xp.maximum(errors, xp.max(highest, axis=-1) - values))


def _shift(coupling: Array, gap: Array) -> Array:
    return coupling * (coupling / backend_of(gap).xp.maximum(gap, coupling))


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
