"""What a kernel solver returns."""

from anypca._backend import Array, Tree, backend_of
from anypca._contract import Tolerance
from anypca._linalg.basics import nonzero, root

# An eigenvalue within this many roundings of the kernel matrix's norm is null.
ROUNDINGS = 16
# In float32, an eigenvalue keeps its four digits down to this share of that norm.
_FLOAT32_RESOLUTION = 2.0**-13


class Expansion(Tree):
    """Components as sums over rows: the scores of x are k(x, rows)·coefficientsᵀ - shift."""

    roots: Array  # Of the eigenvalues of the centred kernel matrix, and 0 for null ones.
    coefficients: Array
    shift: Array
    centre: Array  # The mean in feature space, as a sum over the same rows.
    scores: Array
    trace: Array
    left_out: Array  # The share of the trace that an approximation misses.
    resolutions: Array  # Rounding moves each eigenvalue by the share ε / resolution, at most.

    @property
    def needs_float64(self) -> Array:
        return self.ops.xp.any(self.ops.stop_gradient(self.resolutions) < _FLOAT32_RESOLUTION)


def roots_and_gains(values: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """√λ and 1/√λ, both 0 where λ is negative or lost in rounding."""
    xp = backend_of(values).xp
    roots = root(xp.where(values <= tolerance.noise(values), 0.0, values))
    return roots, xp.where(roots == 0, 0.0, 1 / nonzero(roots))


def resolutions_of(values: Array, tolerance: Tolerance) -> Array:
    """The size of each eigenvalue beside ‖K‖, with which its rounding is in scale."""
    return abs(values) / nonzero(tolerance.removed + abs(values[0]))
