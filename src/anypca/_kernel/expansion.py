"""What a kernel solver returns."""

from anypca._backend import Array, Backend, Tree, backend_of
from anypca._contract import Tolerance
from anypca._linalg.basics import nonzero, root

# An eigenvalue within this many roundings of the kernel matrix's norm is null.
ROUNDINGS = 16


class Expansion(Tree):
    """Components as sums over rows: the scores of x are k(x, rows)·coefficientsᵀ - shift."""

    roots: Array  # Of the eigenvalues of the centred kernel matrix, and 0 for null ones.
    coefficients: Array
    shift: Array
    centre: Array  # The mean in feature space, as a sum over the same rows.
    scores: Array
    trace: Array
    left_out: Array  # The share of the trace that an approximation misses.

    @property
    def ops(self) -> Backend:
        return backend_of(self.roots)


def roots_and_gains(values: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """√λ and 1/√λ, both 0 where λ is negative or lost in rounding."""
    xp = backend_of(values).xp
    roots = root(xp.where(values <= tolerance.noise(values), 0.0, values))
    return roots, xp.where(roots == 0, 0.0, 1 / nonzero(roots))
