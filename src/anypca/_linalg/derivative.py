"""The derivatives of leading eigenpairs, for every solver and every framework.

Solvers run with gradients stopped. Perturbation theory to second order is then added as ordinary
array code whose value is zero, and whose derivatives are those of the eigenpairs. With E for the
change in the matrix A, and S(r) = r·(λ - A)⁻¹ away from the eigenvectors that tie with v:

    δv = S(v·E)
    λ gains v·E·vᵀ + δv·E·vᵀ
    v gains S(v·E + δv·E - (v·E·vᵀ)·δv) - ‖δv‖²·v / 2

Within a tie eigenvectors have no derivative, and the scalars above become matrices.
"""

from typing import Any, NamedTuple

from anypca._backend import Array, Tree, backend_of, map_arrays, static, step
from anypca._contract import default_tol
from anypca._linalg.basics import diagonal, nonzero
from anypca._linalg.conjugate import conjugate_gradients
from anypca._linalg.orthogonal import project_out

_RESIDUAL_SHARE = 0.1  # Of the default tolerance. A small gap magnifies what a solve leaves.


class Known(Tree):
    """The leading eigenpairs of a matrix, as constants."""

    values: Array  # (..., m), descending.
    vectors: Array  # (..., m, size)
    slacks: Array  # (..., m). Values that are no further apart than this are tied.
    is_whole: bool = static()  # Whether all other eigenvalues are 0.
    is_joined: Array | None = None  # (..., m). These count as one tie, whatever their values.


class Perturbation(NamedTuple):
    """Zeros that have the derivatives of k eigenpairs."""

    growth: Array  # (..., k), of the values.
    turn: Array  # (..., k, size), of the vectors.
    ties: Array  # (..., k, k), the coupling of tied pairs. A function of the matrix depends on it.


@step
def perturbation(known: Known, count: int, operator: Any) -> Perturbation:
    """For the first `count` pairs of a differentiable tree whose `product(v)` is v·A."""
    ops, vectors = known.ops, known.vectors[..., :count, :]
    frozen = map_arrays(ops.stop_gradient, operator)
    is_tied = _is_tied(known, count)[..., :count]

    def within_ties(first: Array, second: Array) -> Array:
        products = ops.matmul(first, second.mT)
        return ops.xp.where(is_tied, (products + products.mT) / 2, 0.0)

    images = operator.product(vectors)
    change = ops.up_to_second_order(images - ops.stop_gradient(images))
    coupling = within_ties(change, vectors)
    first_turn = _resolve(known, frozen, change)

    # Each product gets its own copy, so that their cotangents cancel exactly and need no solve.
    turned_change = operator.product(1 * first_turn) - frozen.product(1 * first_turn)
    turn = _resolve(known, frozen, change + turned_change - ops.matmul(coupling, first_turn))
    turn = turn - ops.matmul(within_ties(first_turn, first_turn), vectors) / 2
    coupling = coupling + within_ties(first_turn, change)
    return Perturbation(diagonal(coupling), turn, coupling * (1 - ops.eye(count, coupling.dtype)))


def _gaps(known: Known, count: int) -> Array:
    return known.values[..., :count, None] - known.values[..., None, :]


def _is_tied(known: Known, count: int) -> Array:
    slacks = known.ops.xp.maximum(known.slacks[..., :count, None], known.slacks[..., None, :])
    is_close = abs(_gaps(known, count)) <= slacks
    if known.is_joined is None:
        return is_close
    return is_close | (known.is_joined[..., :count, None] & known.is_joined[..., None, :])


def _resolve(known: Known, operator: Any, rows: Array) -> Array:
    """S, applied to one row for each of the leading pairs."""
    ops, count = known.ops, rows.shape[-2]
    xp, is_tied = ops.xp, _is_tied(known, count)
    inverse_gaps = xp.where(is_tied, 0.0, 1 / nonzero(_gaps(known, count)))
    along = ops.matmul(rows, known.vectors.mT)
    within = ops.matmul(along * inverse_gaps, known.vectors)
    if known.vectors.shape[-2] == rows.shape[-1]:
        return within

    # The rest is divided by λ - A, which is taken as λ·(1 - A/λ).
    values = known.values[..., :count, None]
    gains = xp.where(abs(values) <= known.slacks[..., :count, None], 0.0, 1 / nonzero(values))
    outside = gains * (rows - ops.matmul(along, known.vectors))
    if known.is_whole:
        return within + outside
    return within + ops.self_adjoint(_solve_outside, (known, operator, gains), outside)


def _solve_outside(constants: tuple[Known, Any, Array], rows: Array) -> Array:
    """rows·(1 - A/λ)⁻¹ outside the known vectors, where that is positive definite."""
    known, operator, gains = constants
    ops = backend_of(rows)

    def outside(rows: Array) -> Array:
        return project_out(rows, known.vectors)

    def product(rows: Array) -> Array:
        return outside(rows - gains * operator.product(rows))

    tie_width = abs(gains) * known.slacks[..., : rows.shape[-2], None]
    tolerance = _RESIDUAL_SHARE * default_tol(ops.epsilon(rows.dtype))
    with ops.session():  # A backward pass runs after the fit's own has ended.
        # Twice, since a cotangent may lie almost wholly along the known vectors.
        return conjugate_gradients(product, outside(outside(rows)), tolerance, tie_width)
