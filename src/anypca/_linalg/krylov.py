"""The largest eigenpairs of a symmetric operator that is known only by its products.

This is restarted block Krylov iteration (Musco and Musco, "Randomized block Krylov methods for
stronger and faster approximate singular value decomposition", 2015). It departs from the paper in
going on until the residuals are small, and in restarting from the best vectors, which bounds the
memory and clears the rounding of earlier products. A block wider than the count that is wanted
misses no copy of a repeated eigenvalue. A narrower one reaches a higher degree for the same work,
but its result stands only if the values are apart.
"""

import math
from collections.abc import Callable
from typing import Self

import numpy as np

from anypca._backend import Array, Tree, backend_of, static, step
from anypca._contract import NOISE_TOLERANCE, Tolerance
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms
from anypca._linalg.eigen import LAPACK_ERROR, eigh, graded_eigh, unconverged
from anypca._linalg.orthogonal import cholesky_qr, new_directions, orthonormalise, project_out

Product = Callable[[Array], Array]

MOST_PASSES = 1000
# Spare vectors open a gap between the wanted pairs and the rest. Products like multiples of 8.
_SPARE_SHARE, _SPARE_COUNT, _ALIGNMENT = 0.2, 4, 8
_NARROW_SHARE = 1 / 4  # Narrower blocks than this share of the width save no more rows.
# The basis restarts at about this many rows, within these numbers of blocks.
_BASIS_ROWS, _FEWEST_BLOCKS, _MOST_BLOCKS = 512, 4, 8
_ROUNDINGS = 8  # In one stored product.
_SAFETY = 2
# Stopping early may use the floor only for eigenvalues below this share of the first.
VERY_SMALL = 1e-5
# Residuals that are all rounding prove little, but so many more passes would show what they hid.
_QUIET_PASSES = 3
_PASSES_IN_STACK = 2  # For each check, which in small problems costs as much as a pass.
_POWER_STEPS_IN_STACK = 2  # These come first, and mostly save the second check.
_MOST_STUCK = 6
_SPEED_UP = 1.2  # Convergence quickens as the basis grows, so expect this times the best rate.
# Values are apart if, over half a narrow block, they fall to this share, and none is negligible.
_APART, _NEGLIGIBLE = 0.97, 1e-6
_TINY = 1e-30


def block_width(count: int, size: int) -> int:
    width = (1 + _SPARE_SHARE) * count + _SPARE_COUNT
    return min(size, _ALIGNMENT * math.ceil(width / _ALIGNMENT))


def narrow_width(count: int, size: int, narrowest: float) -> int:
    """The rows of the block to try first. Unless they can be half as many, it is `block_width`."""
    width = block_width(count, size)
    stride = max(narrowest, _ALIGNMENT * math.floor(_NARROW_SHARE * width / _ALIGNMENT))
    return int(stride) if 2 * stride <= width <= size / _MOST_BLOCKS else width


class Target(Tree):
    count: int = static()
    tolerance: Tolerance
    is_semidefinite: bool = static()  # Only then can eigenvalues below ε·λ₁ be resolved.


class Ritz(Tree):
    """The best approximations to the leading eigenpairs that a basis holds."""

    values: Array
    vectors: Array
    residuals: Array
    errors: Array  # Of the wanted values.
    # The worst error as a share of what is allowed: that which more passes would remove; the same
    # if nothing is hiding under the rounding; and the rounding, which only a restart removes.
    shortfalls: Array
    is_settled: Array  # For each wanted pair, whether it needs no more passes in any problem.


class _Space(Tree):
    basis: Array  # Rows that are orthonormal, or zero.
    images: Array  # Their products with the operator.


class _Progress(Tree):
    """The numbers that steer the loop: on the host, unless they are traced."""

    shortfalls: Array
    passes: Array
    rows: Array  # In the basis, at most.
    quiet: Array  # Passes for which the residuals have been no more than rounding.
    stuck: Array  # Checks in a row that have found nothing but too much rounding.
    rates: Array  # By how many factors of e the shortfall fell, in each of the last two checks.

    @property
    def is_converged(self) -> Array:
        strict, lenient, rounding = self.shortfalls
        return (rounding <= 1) & ((strict <= 1) | (lenient <= 1) & (self.quiet >= _QUIET_PASSES))

    @property
    def is_stuck(self) -> Array:
        """Whether rounding is all that is left, and too much."""
        _, lenient, rounding = self.shortfalls
        return (rounding > 1) & (lenient <= rounding)

    @property
    def distance(self) -> Array:
        return self.ops.xp.log(self.ops.xp.max(self.shortfalls[1:]) + _TINY)

    def is_hopeless(self, patience: float) -> Array:
        """Whether convergence looks like taking more than `patience` further passes."""
        is_spent = (self.passes >= min(3 * patience, MOST_PASSES)) | ~(self.distance < math.inf)
        expected = _SPEED_UP * self.ops.xp.max(self.rates) * patience
        is_slow = (self.distance > 0) & (self.distance > expected) & ~self.is_stuck
        return is_spent | (self.stuck > _MOST_STUCK) | is_slow & (patience < MOST_PASSES)

    def after(self, shortfalls: Array, passes: int, restarts: Array, rows: Array) -> Self:
        xp = self.ops.xp
        progress = self._replace(shortfalls=shortfalls)
        return progress._replace(
            passes=self.passes + passes + restarts,
            rows=rows,
            quiet=xp.where(xp.all(shortfalls[1:] <= 1), self.quiet + passes, 0),
            stuck=xp.where(progress.is_stuck, self.stuck + 1, 0),
            rates=xp.stack([self.rates[1], (self.distance - progress.distance) / passes]),
        )


def leading_eigenpairs(
    product: Product, start: Array, target: Target, patience: float = MOST_PASSES
) -> tuple[Ritz, Array]:
    """Iterate from the orthonormal rows `start`. Returns the pairs, and whether they converged.

    `product(v)` is v·A, for an A of norm near 1. The search is given up once it looks like
    needing more than `patience` further passes. If `start` is narrower than `block_width`, the
    caller must check that the values `are_apart`.
    """
    ops, (stride, size) = backend_of(start), start.shape[-2:]
    width = max(stride, block_width(target.count, size))
    passes = max(ops.profile.passes_per_check, width // (2 * stride))
    passes = max(passes, _PASSES_IN_STACK if start.ndim > 2 else 1)
    most_blocks = min(max(_BASIS_ROWS // width, _FEWEST_BLOCKS), _MOST_BLOCKS)
    most_rows = width * min(most_blocks, max(math.ceil(size / width), 1 + passes))
    # Where each new shape costs a compilation, the basis starts as zeros at its full size.
    padding = (most_rows - width) * ops.profile.fixed_shapes

    def begin(rows: Array) -> tuple[_Space, Array]:
        images = product(rows)
        return _padded(_Space(basis=rows, images=images), padding), images

    def extend(space: _Space, seeds: Array, passes: int) -> tuple[_Space, Ritz]:
        for _ in range(passes):
            rows = new_directions(seeds, space.basis)
            seeds = product(rows)
            space = _grown(space, rows, seeds)
        return space, _rayleigh_ritz(space, width, target)

    def advance(state: tuple[_Space, Ritz, _Progress]) -> tuple[_Space, Ritz, _Progress]:
        space, ritz, progress = state
        restarts = ~ops.all(~progress.is_stuck & (progress.rows + passes * stride <= most_rows))
        space, seeds = progress.ops.if_all(
            restarts, lambda: begin(_polished(ritz.vectors)), lambda: (space, _pending(ritz))
        )
        if stride < width:  # All the residuals lie in the span of any `stride` of them.
            seeds = _pending(ritz)[:stride, :]
        space, ritz = extend(space, seeds, passes)
        rows = progress.ops.xp.where(restarts, width, progress.rows) + passes * stride
        with progress.ops.session():
            return space, ritz, progress.after(ops.read(ritz.shortfalls), passes, restarts, rows)

    def is_done(state: tuple[_Space, Ritz, _Progress]) -> Array:
        _, ritz, progress = state
        is_too_narrow = stride < width and not are_apart(ritz.values, target.count, stride)
        return progress.is_converged | progress.is_hopeless(patience) | is_too_narrow

    if start.ndim > 2:
        start = ops.repeat(lambda rows: _polished(product(rows)), start, _POWER_STEPS_IN_STACK)
        start = orthonormalise(start)  # For the problems whose rank has run out.
    first_passes = max(passes, 2 * width // stride - 1)  # No smaller basis could have converged.
    space, ritz = extend(*begin(start), first_passes)
    progress = _first_progress(ops.read(ritz.shortfalls), 1 + first_passes, stride)
    _, ritz, progress = ops.loop(advance, (space, ritz, progress), is_done)
    return ritz, progress.is_converged


def are_apart(values: Array, count: int, stride: int) -> bool:
    """Whether a block of `stride` rows can have missed nothing among the first `count` values.

    It finds at most one copy of an eigenvalue for each row, so half as many is a warning.
    """
    values, span = backend_of(values).to_numpy(values), stride // 2
    wanted = values[:count]
    is_falling = np.all(wanted[span:] < _APART * wanted[:-span])
    return bool(is_falling and values[-1] > _NEGLIGIBLE * values[0])


def _pending(ritz: Ritz) -> Array:
    """The residuals to grow by. Settled pairs are left out, where that costs nothing."""
    profile = ritz.ops.profile
    if profile.fixed_shapes or profile.passes_per_check > 1:
        return ritz.residuals
    settled = int(np.argmin(ritz.ops.to_numpy(ritz.is_settled)))
    return ritz.residuals[..., settled - settled % _ALIGNMENT :, :]


def _first_progress(shortfalls: Array, passes: int, stride: int) -> _Progress:
    ops = backend_of(shortfalls)
    if ops.is_traced(shortfalls) and not ops.loops_when_traced:
        raise ValueError(
            "solver='randomized' repeats until the values converge, which this kind of tracing "
            "does not allow; use solver='auto'"
        )
    zero = ops.xp.zeros_like(shortfalls[0])
    rates = ops.xp.full_like(shortfalls[:2], math.inf)  # No rate is known yet.
    count = zero + passes
    return _Progress(
        shortfalls=shortfalls,
        passes=count,
        rows=count * stride,
        quiet=zero,
        stuck=zero,
        rates=rates,
    )


@step
def _polished(rows: Array) -> Array:
    return cholesky_qr(rows)


@step
def _padded(space: _Space, padding: int) -> _Space:
    if not padding:
        return space
    xp, (*stack, _, size) = space.ops.xp, space.basis.shape
    zeros = xp.zeros((*stack, padding, size), dtype=space.basis.dtype, device=space.ops.device)
    return _Space(
        basis=xp.concat([zeros, space.basis], axis=-2),
        images=xp.concat([zeros, space.images], axis=-2),
    )


@step
def _grown(space: _Space, rows: Array, images: Array) -> _Space:
    xp = space.ops.xp
    replaced = rows.shape[-2] * space.ops.profile.fixed_shapes  # Zero rows that make way.
    return _Space(
        basis=xp.concat([space.basis[..., replaced:, :], rows], axis=-2),
        images=xp.concat([space.images[..., replaced:, :], images], axis=-2),
    )


@step
def _rayleigh_ritz(space: _Space, width: int, target: Target) -> Ritz:
    ops, basis, images = space.ops, space.basis, space.images
    xp, count, tolerance = ops.xp, target.count, target.tolerance
    projected = ops.inner(basis.mT, images.mT)
    small = ops.in_float64(_projected_eigenpairs, projected, squared_norms(basis), width, target)
    values, mixing, solver_errors = (ops.cast(a, basis.dtype) for a in small)
    vectors = ops.matmul(mixing, basis)
    residuals = project_out(ops.matmul(mixing, images) - values[..., None] * vectors, basis)

    # The rounding in the product of XᵀX with a row q is in scale with ‖X·q‖.
    wanted, directions = values[..., :count], vectors[..., :count, :]
    largest = nonzero(xp.max(abs(diagonal(projected)), axis=-1, keepdims=True))
    squares = xp.maximum(abs(diagonal(projected)), squared_norms(images) / largest)
    sizes = root(xp.sum(mixing[..., :count, :] ** 2 * squares[..., None, :], axis=-1))
    reach = xp.maximum(tolerance.reach(wanted, directions), sizes)
    rounding = xp.maximum(_ROUNDINGS * ops.epsilon(basis.dtype) * sizes * reach, solver_errors)

    squares = squared_norms(residuals[..., :count, :])
    strict = unconverged(values, squares, basis.shape[-1])
    floor = tolerance._replace(relative=0.0).slack(wanted, directions)
    is_rounding = root(squares) <= xp.maximum(rounding, floor / _SAFETY)
    lenient = xp.where(is_rounding, unconverged(values, squares, 1), strict)

    slack = tolerance.slack(wanted, directions)
    allowed = nonzero(_allowed_unconverged(values, slack, floor, target))
    shares = xp.stack([strict / allowed, lenient / allowed, rounding / nonzero(slack)])
    return Ritz(
        values=values,
        vectors=vectors,
        residuals=residuals,
        errors=lenient + rounding,
        is_settled=xp.all(xp.reshape(_SAFETY * shares <= 1, (-1, count)), axis=0),
        shortfalls=_SAFETY * xp.max(xp.reshape(shares, (3, -1)), axis=-1),
    )


def _allowed_unconverged(values: Array, slack: Array, floor: Array, target: Target) -> Array:
    """The floor is there for rounding, and the variance that is left over has its own tolerance."""
    xp, count, tolerance = backend_of(values).xp, target.count, target.tolerance
    wanted = values[..., :count]
    relative = tolerance.relative_slack(wanted) + tolerance.noise(wanted)
    allowed = xp.where(wanted > VERY_SMALL * values[..., :1], relative, slack)
    if not target.is_semidefinite or count == values.shape[-1]:
        return allowed
    spare = xp.sum(abs(values[..., count:]), axis=-1, keepdims=True)
    leftover = xp.maximum(spare, 1 - xp.sum(wanted, axis=-1, keepdims=True) - VERY_SMALL)
    return xp.minimum(allowed, xp.maximum(NOISE_TOLERANCE / 2 * leftover / count, floor))


def _projected_eigenpairs(
    projected: Array, lengths: Array, width: int, target: Target
) -> tuple[Array, Array, Array]:
    """The leading eigenpairs of the operator within the basis, and the wanted values' errors."""
    ops, count = backend_of(projected), target.count
    xp, is_double = ops.xp, projected.dtype == ops.wide
    projected = ops.cast(projected, ops.wide)
    # Each entry is known from two images, and the smaller one has the less rounding.
    sizes = abs(diagonal(projected))[..., None, :]
    projected = xp.where(sizes <= sizes.mT, projected, projected.mT)
    projected = (projected + projected.mT) / 2
    identity = ops.eye(projected.shape[-1], ops.wide)
    # Sink the zero rows of the basis below every true eigenvalue.
    is_zero = lengths < 1 / 2
    depth = 2 * nonzero(xp.max(abs(diagonal(projected)), axis=-1, keepdims=True))
    values, mixing = eigh(projected - xp.where(is_zero, depth, 0.0)[..., None] * identity)
    errors = LAPACK_ERROR / 2 * abs(values[..., :1]) + 0 * values[..., :count]
    plain = values[..., :width], mixing[..., :width, :], errors
    if not (target.is_semidefinite and is_double):
        return plain

    def graded() -> tuple[Array, Array, Array]:
        # Rounding can leave the matrix indefinite. Raising its diagonal mostly mends that.
        roots = root(diagonal(projected))
        noise = xp.where(is_zero, 0.0, LAPACK_ERROR / 2 * xp.max(roots, axis=-1, keepdims=True))
        lift = (roots + noise) ** 2 - diagonal(projected)
        values, mixing = graded_eigh(projected + lift[..., None] * identity)
        # What is left is clipped, which raises it too, so Rayleigh quotients show all the harm.
        wanted = mixing[..., :count, :]
        quotients = xp.sum(ops.matmul(wanted, projected) * wanted, axis=-1)
        harm = abs(values[..., :count] - quotients)
        is_better = xp.all(harm <= _SAFETY * _ROUNDINGS * errors, axis=-1, keepdims=True)
        return (
            xp.where(is_better, values[..., :width], plain[0]),
            xp.where(is_better[..., None], mixing[..., :width, :], plain[1]),
            xp.where(is_better, harm, errors),
        )

    is_enough = 2 * _SAFETY * errors <= target.tolerance.slack(values[..., :count])
    return ops.if_all(is_enough, lambda: plain, graded)
