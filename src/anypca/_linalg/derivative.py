"""The derivative of leading eigenpairs, for every solver and every framework.

Solvers run with gradients stopped. First-order perturbation theory is then added as ordinary
array code whose value is zero, and whose derivative is that of the eigenpairs.
"""

from anypca._backend import Array, backend_of, step
from anypca._contract import Tolerance
from anypca._linalg.basics import diagonal, nonzero


@step
def perturbation(
    images: Array, values: Array, vectors: Array, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """The changes in the leading eigenvalues and eigenvectors of A, and the coupling of ties.

    `values` and `vectors` are all the eigenpairs of A outside its null space, as constants.
    `images` is the differentiable product of the leading vectors with A.

    Eigenvectors have no derivative within a tie, so none is given. The coupling vᵢᵀ·dA·vⱼ is
    returned for those pairs instead, since a function of the matrix still depends on it.
    """
    ops = backend_of(images)
    xp = ops.xp
    count, (known, size) = images.shape[-2], vectors.shape[-2:]
    change = images - ops.stop_gradient(images)
    coupling = ops.matmul(change, vectors.mT)

    slacks = tolerance.slack(values)
    slack = slacks[..., :count, None]
    leading = values[..., :count, None]
    gaps = leading - values[..., None, :]
    tied = abs(gaps) <= xp.maximum(slack, slacks[..., None, :])
    turn = ops.matmul(xp.where(tied, 0.0, coupling / xp.where(tied, 1.0, gaps)), vectors)
    if known < size:
        outside = change - ops.matmul(coupling, vectors)
        is_null = abs(leading) <= slack
        turn = turn + xp.where(is_null, 0.0, outside / nonzero(xp.where(is_null, 0.0, leading)))

    ties = xp.where(tied, coupling, 0.0)[..., :count]
    return diagonal(ties), turn, ties * (1 - ops.eye(count, ties.dtype))
