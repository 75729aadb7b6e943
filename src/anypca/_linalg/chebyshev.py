"""The largest eigenpairs of a semidefinite matrix A that is in memory.

Products are cheap here, so each round multiplies the Ritz vectors by T(A), a Chebyshev polynomial
that is small below the block's eigenvalues and steep above them. The change to each vector is
computed from its residual, so the matrix's own precision will do for all but one product a round.
"""

import math

from anypca._backend import Array, backend_of
from anypca._linalg.basics import unit_rows
from anypca._linalg.dense import project_out
from anypca._linalg.krylov import Ritz, Space, Target, polish, rayleigh_ritz, whiten_rows

_TOP = 6  # Eigenvalues this many times the block's last are kept out of the corrections.


def leading_eigenpairs(matrix: Array, start: Array, target: Target) -> Ritz:
    """Gives up, unconverged, when a full `eigh` looks like being quicker."""
    ops, (width, size) = backend_of(matrix), start.shape
    wide = ops.cast(matrix, ops.wide)
    rows, budget = ops.matmul(ops.cast(start, ops.wide), wide), 10 * size / width
    for rounds in range(12):
        basis = polish(whiten_rows(unit_rows(rows), 1e-11))
        ritz = rayleigh_ritz(Space(basis=basis, images=ops.matmul(basis, wide)), width, target)
        values, error = ops.to_numpy(ritz.values), ops.to_numpy(ritz.errors).max()
        if not values[-1] > 1e-13 * values[0]:  # The rank has run out.
            return ritz._replace(errors=ritz.errors + math.inf)
        # Each product shrinks the error of the last wanted pair by the square of this rate.
        rate = math.acosh(max(2 * values[target.count - 1] / values[-1] - 1, 1.0001))
        needed = math.ceil(math.log(max(error, 2)) / (2 * rate)) + 2
        if error <= 1 or (rounds and needed > budget):
            break
        # No direction may outgrow the rest too far. Once sorted, the rows can take more steps.
        top = max(1, int((values > _TOP * values[-1]).sum()))
        steepest = math.acosh(max(2 * values[top] / values[-1] - 1, 1.0001))
        steps = min(needed, int(math.log(1e10 if rounds else 1e5) / steepest), 14)
        rows = ritz.vectors + ops.cast(_corrections(matrix, ritz, top, steps), ops.wide)
        budget -= steps + 4
    return ritz


def _corrections(matrix: Array, ritz: Ritz, top: int, steps: int) -> Array:
    """v·T(A) / T(θ) - v for each Ritz pair, by the polynomials' recurrence."""
    ops, half = backend_of(matrix), ritz.values[-1] / 2
    scaled = (
        ritz.vectors[:top, :],
        ritz.residuals / half,
        ritz.values[:, None] / half - 1,
        1 / half,
    )
    basis, residuals, values, gain = (ops.cast(a, matrix.dtype) for a in scaled)
    weights = 1 / values
    before, current = 0 * residuals, weights * residuals
    for _ in range(steps - 1):
        step = project_out(ops.matmul(current, matrix), basis) * gain - current + residuals
        step -= weights / 2 * before
        weights = 1 / (2 * values - weights)
        before, current = current, 2 * weights * step
    return current
