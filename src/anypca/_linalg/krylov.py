"""The largest eigenpairs of a symmetric operator that is known only by its products.

A restarted block Krylov method: the basis grows by the residuals of its best (Ritz) vectors.
A block wider than the count wanted misses no copy of a repeated eigenvalue.
"""

import math
from collections.abc import Callable

import numpy as np

from anypca._backend import Array, Backend, Tree, backend_of, map_arrays, static, step
from anypca._contract import Tolerance
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms, unit_rows
from anypca._linalg.dense import eigh, graded_eigh, householder_qr, project_out

MOST_PASSES = 1000


def block_width(count: int, size: int) -> int:
    """Vectors in a block. The spare ones open a gap between the wanted pairs and the rest."""
    return min(size, 8 * math.ceil((1.2 * count + 4) / 8))


def narrow_width(count: int, size: int) -> int | None:
    """The rows of a narrow block, where one is worth a try."""
    stride, width = max(16, 8 * math.ceil(0.3 * count / 8)), block_width(count, size)
    return stride if 2 * stride <= width <= size / 8 and count + stride // 2 <= width else None


def start_block(like: Array, width: int, seed: int) -> Array:
    """`width` random orthonormal rows for each problem in `like`."""
    ops = backend_of(like)
    *stack, _, size = like.shape
    rows = _orthonormal(ops.random((width, size), (seed,), like.dtype))
    return ops.xp.broadcast_to(rows, (*stack, width, size))


@step
def _orthonormal(random: Array) -> Array:
    width, size = random.shape
    # A random block far from square is well conditioned, and needs no Householder QR.
    return whiten_rows(random, 0.0) if 4 * width <= size else householder_qr(random)


class Target(Tree):
    count: int = static()
    tolerance: Tolerance
    graded: bool = static()  # Whether eigenvalues below ε·λ₁ matter. Needs a semidefinite operator.


class Space(Tree):
    basis: Array  # Rows that are orthonormal, or zero.
    images: Array  # Their products with the operator.

    @property
    def ops(self) -> Backend:
        return backend_of(self.basis)


class Ritz(Tree):
    """The best approximations to the leading eigenpairs that a basis holds."""

    values: Array
    vectors: Array
    residuals: Array
    # Per wanted pair, as a share of what is allowed: the error that more passes would remove,
    # and the error from rounding in the stored products, which only a restart removes.
    errors: Array

    @property
    def ops(self) -> Backend:
        return backend_of(self.values)

    @property
    def converged(self) -> Array:
        return ~self.ops.xp.any(self.errors > 1)


def leading_eigenpairs(
    product: Callable[[Array], Array], start: Array, target: Target, patience: float = MOST_PASSES
) -> Ritz:
    """Iterate from the orthonormal rows `start` until the target is met.

    `product(v)` is v·A, for an A of norm near 1. The search is given up, unconverged, once it
    looks like needing more than `patience` further passes. A `start` narrower than `block_width`
    needs fewer products in all, but is given up too if it might miss a repeated eigenvalue.
    """
    ops, (stride, size) = backend_of(start), start.shape[-2:]
    width = max(stride, block_width(target.count, size))
    most_blocks = max(4, min(512 // width, 6 if ops.compiles else 12))
    most_rows = width * min(most_blocks, math.ceil(size / width))
    # Where each new shape costs a compilation, the basis starts as zeros at its full size.
    spare = most_rows - width if ops.compiles else 0
    space = _new_space(start, product(start), spare)
    if ops.is_traced(space.images):
        return _iterate_traced(product, space, width, target, patience)

    rows, history = stride, list[float]()
    while stride < width and rows < 2 * width:  # Too soon to look for convergence.
        fresh = _new_directions(
            project_out(space.images[-stride:, :], space.basis), space.basis, stride
        )
        space, rows = _grow(space, fresh, product(fresh)), rows + stride
    current = target._replace(graded=False)  # Until rounding is all that is left.
    while True:
        ritz = rayleigh_ritz(space, width, current)
        # The one value read of a pass. A stack goes on until its worst problem is done.
        remaining, rounding = ops.to_numpy(ritz.errors).reshape(-1, 2, target.count).max(axis=0)
        pending = remaining > np.maximum(rounding, 1)
        history.append(max(remaining.max(), rounding.max()))
        if stride < width and _may_miss_copies(ritz, stride):
            return ritz._replace(errors=ritz.errors + math.inf)
        # Random vectors can have small residuals and yet miss an eigenvalue; their images cannot.
        is_random = len(history) == 1 and rows == width < size
        if (history[-1] <= 1 and not is_random) or _is_hopeless(history, patience):
            return ritz
        if not is_random and (rows >= most_rows or not pending.any()):
            best, current = polish(ritz.vectors), current if pending.any() else target
            space, rows = _new_space(best, product(best), spare), width
        else:
            settled = 0 if ops.compiles else int(np.argmax(pending)) // 8 * 8
            fresh = _new_directions(
                ritz.residuals[..., settled:, :] if settled else ritz.residuals, space.basis, stride
            )
            space, rows = _grow(space, fresh, product(fresh)), rows + fresh.shape[-2]


def _may_miss_copies(ritz: Ritz, stride: int) -> bool:
    """A block finds at most one copy of an eigenvalue per row. Half as many is a warning."""
    values, span = ritz.ops.to_numpy(ritz.values), stride // 2
    return not (values[-1] > 1e-6 * values[0] and np.all(values[span:] < 0.97 * values[:-span]))


def _is_hopeless(history: list[float], patience: float) -> bool:
    if len(history) >= min(3 * patience + 3, MOST_PASSES) or math.isnan(history[-1]):
        return True
    if len(history) < 3 or patience >= MOST_PASSES:
        return False
    # Convergence speeds up as the basis grows, so expect better than the best rate so far.
    rate = max(math.log(a / b) for a, b in zip(history[-3:], history[-2:], strict=False) if b > 0)
    return math.log(history[-1]) > 1.2 * rate * patience


def _iterate_traced(
    product: Callable[[Array], Array], space: Space, width: int, target: Target, patience: float
) -> Ritz:
    """The same iteration with its choices made by masks, since values cannot be read."""
    ops, most_rows = space.ops, space.basis.shape[-2]
    xp = ops.xp

    def advance(state: tuple[Space, Ritz, Array, Array]) -> tuple[Space, Ritz, Array, Array]:
        space, ritz, rows, passes = state
        pending = xp.any(ritz.errors[..., 0, :] > xp.maximum(ritz.errors[..., 1, :], 1))
        grows = (rows < most_rows) & (pending | (passes == 1))
        fresh = xp.where(
            grows, _new_directions(ritz.residuals, space.basis, width), polish(ritz.vectors)
        )
        space = _grow(map_arrays(lambda a: grows * a, space), fresh, product(fresh))
        return space, rayleigh_ritz(space, width, target), grows * rows + width, passes + 1

    def finished(state: tuple[Space, Ritz, Array, Array]) -> Array:
        _, ritz, _, passes = state
        return (ritz.converged & (passes > 1)) | (passes >= min(2 * patience + 2, MOST_PASSES))

    return ops.repeat(advance, (space, rayleigh_ritz(space, width, target), width, 1), finished)[1]


@step
def _new_space(rows: Array, images: Array, spare: int) -> Space:
    ops = backend_of(rows)
    if not spare:
        return Space(basis=rows, images=images)
    zeros = ops.xp.zeros((*rows.shape[:-2], spare, rows.shape[-1]), dtype=rows.dtype)
    return Space(
        basis=ops.xp.concat([zeros, rows], axis=-2), images=ops.xp.concat([zeros, images], axis=-2)
    )


@step
def _grow(space: Space, rows: Array, images: Array) -> Space:
    xp = space.ops.xp
    used = rows.shape[-2] if space.ops.compiles else 0  # Zero rows that make room.
    return Space(
        basis=xp.concat([space.basis[..., used:, :], rows], axis=-2),
        images=xp.concat([space.images[..., used:, :], images], axis=-2),
    )


@step
def _new_directions(residuals: Array, basis: Array, most: int) -> Array:
    """Orthonormal rows along the residuals' main directions. Dependent ones become zero."""
    ops = backend_of(basis)
    epsilon = ops.epsilon(basis.dtype)
    rows = whiten_rows(unit_rows(residuals), 4 * epsilon)[..., : min(most, residuals.shape[-2]), :]
    return whiten_rows(project_out(rows, basis), 0.1)


def whiten_rows(rows: Array, smallest: float) -> Array:
    ops = backend_of(rows)
    values, vectors = eigh(ops.gram(rows.mT))
    gains = ops.xp.where(values > smallest, 1 / nonzero(root(values)), 0.0)
    return ops.matmul(ops.cast(gains[..., None] * vectors, rows.dtype), rows)


@step
def polish(rows: Array) -> Array:
    """One Newton step toward orthonormal rows, so that rounding cannot build up over restarts."""
    ops = backend_of(rows)
    return 1.5 * rows - 0.5 * ops.matmul(ops.gram(rows.mT), rows)


@step
def rayleigh_ritz(space: Space, width: int, target: Target) -> Ritz:
    ops, basis, images = space.ops, space.basis, space.images
    xp, dtype = ops.xp, basis.dtype
    values, mixing, doubt = _projected_eigenpairs(space, target)
    values, mixing = values[..., :width], mixing[..., :width, :]
    vectors = ops.matmul(mixing, basis)
    residuals = project_out(ops.matmul(mixing, images) - values[..., None] * vectors, basis)

    # The rounding in a product with q is in scale with σ₁·‖Xq‖, where the operator is XᵀX.
    wanted = slice(0, target.count)
    sizes = abs(xp.sum(basis * images, axis=-1) * values[..., :1]) + squared_norms(images)
    sizes = xp.sum(mixing[..., wanted, :] ** 2 * sizes[..., None, :], axis=-1)
    rounding = xp.maximum(8 * ops.epsilon(dtype) * xp.sqrt(sizes), doubt)

    # An eigenvalue is off by r²/gap, for a residual r and its gap to those outside the block (Li
    # and Li's bound). With no gap, one that is higher by δ shows as a residual of only δ/√size.
    squares = squared_norms(residuals[..., wanted, :])
    gaps = values[..., wanted] - values[..., -1:]
    is_noise = xp.sqrt(squares) <= rounding + target.tolerance.noise(values)
    hidden = xp.where(is_noise, squares, squares / basis.shape[-1])
    remaining = 2 * squares / nonzero(gaps + xp.sqrt(gaps**2 + 4 * hidden))

    # The floor is there for rounding. Stopping early may use it only for very small eigenvalues.
    values_wanted, tolerance = values[..., wanted], target.tolerance
    slack, strict = (t.slack(values_wanted) for t in (tolerance, tolerance._replace(floor=0.0)))
    strict = xp.where(values_wanted > 1e-5 * values[..., :1], strict, slack)
    errors = 2 * xp.stack([remaining / nonzero(strict), rounding / nonzero(slack)], axis=-2)
    return Ritz(values=values, vectors=vectors, residuals=residuals, errors=errors)


def _projected_eigenpairs(space: Space, target: Target) -> tuple[Array, Array, Array]:
    """The eigenpairs of the operator within the basis, and a bound on each wanted value's error."""
    ops, basis = space.ops, space.basis
    xp, dtype = ops.xp, basis.dtype
    projected = ops.inner(basis.mT, space.images.mT)
    projected = (projected + projected.mT) / 2
    # Sink the zero rows of the basis below every true eigenvalue.
    is_zero = ops.cast(squared_norms(basis) < 0.5, dtype)
    depth = 2 * nonzero(xp.max(abs(diagonal(projected)), axis=-1, keepdims=True))
    sunk = projected - (depth * is_zero)[..., None] * ops.eye(basis.shape[-2], dtype)
    values, mixing = (ops.cast(a, dtype) for a in eigh(sunk))
    wanted = values[..., : target.count]
    plain = values, mixing, 4 * ops.epsilon(ops.wide) * abs(values[..., :1]) + 0 * wanted
    if not target.graded or dtype != ops.wide:
        return plain
    is_enough = 4 * plain[2] <= target.tolerance.slack(wanted)
    return ops.unless(
        is_enough, lambda: plain, lambda: _graded_if_better(projected, is_zero, plain)
    )


def _graded_if_better(
    projected: Array, is_zero: Array, plain: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    ops, dtype, count = backend_of(projected), projected.dtype, plain[2].shape[-1]
    xp = ops.xp
    # Rounding can leave the matrix indefinite. Raising its diagonal by as much mostly mends that.
    roots = root(diagonal(projected))
    noise = 4 * ops.epsilon(dtype) * xp.max(roots, axis=-1, keepdims=True) * (1 - is_zero)
    lift = (roots + noise) ** 2 - diagonal(projected)
    values, mixing = graded_eigh(projected + lift[..., None] * ops.eye(roots.shape[-1], dtype))
    # What is left is clipped. That too only raises the matrix, so Rayleigh quotients show the harm.
    wanted = mixing[..., :count, :]
    errors = abs(values[..., :count] - xp.sum(ops.matmul(wanted, projected) * wanted, axis=-1))
    is_better = xp.all(errors <= 16 * plain[2], axis=-1, keepdims=True)
    return (
        xp.where(is_better, values, plain[0]),
        xp.where(is_better[..., None], mixing, plain[1]),
        xp.where(is_better, errors, plain[2]),
    )
