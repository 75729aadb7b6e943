"""The accuracy that a fit promises, and the limits on its size."""

import math

from anypca._backend import Array, Tree, backend_of

# The largest d×d or n×n matrix that is factorised: 2 GiB in float64.
MATRIX_LIMIT = 16_384


class AccuracyWarning(UserWarning):
    """A solver that the user named, or a stream read once, could not certify its result."""


def default_tol(epsilon: float) -> float:
    return 1e-4 if epsilon > 1e-10 else 1e-8


class Tolerance(Tree):
    """How far an eigenvalue of XᵀX may be off."""

    relative: float
    floor: float = 0.0  # Error allowed in a singular value, as a share of the largest.
    rounding: float = 0.0  # Error allowed in any eigenvalue, as a share of `removed` + the largest.
    removed: Array = 0.0  # The norm of what was subtracted to form the matrix.

    @classmethod
    def of_fit(cls, tol: float | None, epsilon: float, rank: int) -> "Tolerance":
        floor = 32 * epsilon * max(1.0, math.sqrt(rank / 1000))
        return cls(relative=default_tol(epsilon) if tol is None else float(tol), floor=floor)

    def slack(self, eigenvalues: Array) -> Array:
        """The error in each descending eigenvalue that keeps its root within the contract."""
        xp = backend_of(eigenvalues).xp
        roots = xp.sqrt(abs(eigenvalues))
        allowed = self.relative / 2 * roots + self.floor * roots[..., :1]
        return allowed * xp.maximum(2 * roots - allowed, allowed) + self.noise(eigenvalues)

    def noise(self, eigenvalues: Array) -> Array:
        return self.rounding * (self.removed + abs(eigenvalues[..., :1]))
