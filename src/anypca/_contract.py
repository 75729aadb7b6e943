"""The accuracy that a fit promises, and the limits on its size."""

import math
import sys
import traceback
import warnings
from typing import Self

from anypca._backend import Array, Tree, backend_of

# The largest d×d or n×n matrix that is factorised: 2 GiB in float64.
MATRIX_LIMIT = 16_384
# Up to this many entries the scores are exact too, so nothing is approximated to save time.
EXACT_ENTRIES = 4_000_000
NOISE_TOLERANCE = 0.01
FLOAT64_EPSILON = 2.0**-52
SHARE_ROUNDING = 1 / 8  # A sum of shares is known to this part of the floor.

_SINGLE_TOL, _DOUBLE_TOL = 1e-4, 1e-8
_FLOOR_ROUNDINGS = 32
_FLOOR_GROWS_FROM = 1000  # Past this rank, the floor grows with its root.
_WRAPPERS = ("anypca.", "torch._dynamo.")  # A warning points past these, to the caller.


class AccuracyWarning(UserWarning):
    """The result may be wrong: a solver that you named could not certify it."""


def default_tol(epsilon: float) -> float:
    return _SINGLE_TOL if epsilon > FLOAT64_EPSILON else _DOUBLE_TOL


class Tolerance(Tree):
    """How far an eigenvalue of XᵀX may be off, for an X of unit Frobenius norm."""

    relative: float
    floor: float = 0.0  # The error allowed in any singular value, as a share of the largest.
    # A direction's floor is lower where its own columns are small, down to this share of it.
    lowest: float = 1.0
    column_sizes: Array | None = None  # (..., 1, d), the columns' norms before centring.
    # For kernels: the error allowed in any eigenvalue, as a share of `removed` plus the largest.
    rounding: float = 0.0
    removed: Array = 0.0  # The norm of what was subtracted to form the matrix.

    @classmethod
    def of_fit(cls, tol: float | None, epsilon: float, rank: int) -> Self:
        return cls(
            relative=default_tol(epsilon) if tol is None else float(tol),
            floor=_FLOOR_ROUNDINGS * epsilon * max(1.0, math.sqrt(rank / _FLOOR_GROWS_FROM)),
            lowest=FLOAT64_EPSILON / epsilon,
        )

    def reach(self, values: Array, vectors: Array | None) -> Array:
        """The size of the columns that each direction draws on. Rounding is in scale with it."""
        xp = backend_of(values).xp
        largest = xp.sqrt(abs(values[..., :1]))
        if self.column_sizes is None or vectors is None:
            return largest
        own = backend_of(values).cast(
            xp.sum(abs(vectors) * self.column_sizes, axis=-1), values.dtype
        )
        return xp.minimum(xp.maximum(own, self.lowest * largest), largest)

    def slack(self, values: Array, vectors: Array | None = None) -> Array:
        """The error in each descending eigenvalue that keeps its root within the contract."""
        xp = backend_of(values).xp
        roots = xp.sqrt(abs(values))
        allowed = self.relative / 2 * roots + self.floor * self.reach(values, vectors)
        return allowed * xp.maximum(2 * roots - allowed, allowed) + self.noise(values)

    def relative_slack(self, values: Array) -> Array:
        """The part of the slack that does not come from the floor."""
        return self.relative * (1 - self.relative / 4) * values

    def noise(self, values: Array) -> Array:
        return self.rounding * (self.removed + abs(values[..., :1]))


def check_matrix_size(size: int, advice: str) -> None:
    if size > MATRIX_LIMIT:
        raise MemoryError(
            f"this needs a {size:,} × {size:,} matrix ({8 * size**2 / 2**30:,.1f} GiB), and the "
            f"limit is {MATRIX_LIMIT:,} × {MATRIX_LIMIT:,}; {advice}"
        )


def warn_unless(is_accurate: Array, subject: str, advice: str) -> None:
    if backend_of(is_accurate).holds(is_accurate) is False:
        warn(f"{subject} could not certify the smaller variances to the tolerance; {advice}")


def warn(message: str) -> None:
    warnings.warn(message, AccuracyWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The stack level of the first frame outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return next((i + 1 for i, name in enumerate(modules) if not name.startswith(_WRAPPERS)), 1)
