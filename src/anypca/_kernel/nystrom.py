"""Nyström's approximation, K ≈ K(x, L)·K(L, L)⁺·K(L, x), for m landmarks L among the rows.

See Williams and Seeger, "Using the Nyström method to speed up kernel machines" (2001).
With K(L, L)⁺ = Wᵀ·S·W for signs S, each row gets m features φ = K(row, L)·Wᵀ. Kernel PCA is then
PCA of those, in the inner product S, which is the identity unless the kernel is indefinite.
"""

import math

import numpy as np

from anypca._backend import Array, backend_of, map_arrays, step
from anypca._contract import Tolerance
from anypca._kernel.checks import check_kernel_matrix
from anypca._kernel.expansion import ROUNDINGS, Expansion, resolutions_of, roots_and_gains
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms
from anypca._linalg.eigen import eigh
from anypca._solvers.problem import Goal

_ROUNDS = 12  # Landmarks are drawn in this many blocks.
# They are drawn from a sample with this many rows for each: more, while the sample stays small.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 2, 8
_SMALL_SAMPLE = 4096
_SHORTEST_WAIT = 1e-9
_NULL_ROUNDINGS = 2  # The pseudo-inverse drops eigenvalues within this many roundings of the norm.
_INVERSE_ROUNDINGS = 8  # In each entry of K(L, L), as its pseudo-inverse feels them.
_GRAM_ROWS = 2048  # Fewer would make a slow product.


def solve(kernel: Kernel, x: Array, m: int, goal: Goal) -> tuple[Array, Expansion]:
    """m landmarks, and the expansion over them. No gradient passes through either."""
    kernel, x = map_arrays(kernel.ops.stop_gradient, (kernel, x))
    landmarks = _choose_landmarks(kernel, x, m, goal.seed)
    check_kernel_matrix(kernel, landmarks, None, kernel.diagonal(landmarks))
    values, whole = _all_components(kernel, x, landmarks)
    count = goal.count_among(values / nonzero(whole.trace))
    return landmarks, _first(whole, kernel, x, landmarks, count)


def _choose_landmarks(kernel: Kernel, x: Array, count: int, seed: int) -> Array:
    """Draw rows from a sample, each by how badly it is yet explained.

    See Chen, Epperly, Tropp and Webber, "Randomly pivoted Cholesky" (2022).
    """
    ops, n = kernel.ops, x.shape[0]
    plenty = min(_MOST_CANDIDATES * count, _SMALL_SAMPLE)
    size = min(max(_FEWEST_CANDIDATES * count, plenty), n)
    places = np.sort(np.random.default_rng(seed).choice(n, size, replace=False))
    sample = ops.xp.take(x, ops.from_numpy(places, ops.arange(1).dtype), axis=0)
    sample = ops.cast(sample, kernel.unit.dtype)
    if count >= size:
        return sample
    residual = kernel.matrix(sample)
    is_free = ops.xp.ones_like(sample[:, 0], dtype=ops.xp.bool)
    chosen = []
    width = math.ceil(count / _ROUNDS)
    for start in range(0, count, width):
        uniform = ops.random((size,), (seed, start), sample.dtype) + 0.5
        residual, is_free, pivots = _pivot(residual, is_free, uniform, width)
        chosen.append(pivots)
    return ops.xp.take(sample, ops.xp.concat(chosen)[:count], axis=0)


@step
def _pivot(
    residual: Array, is_free: Array, uniform: Array, width: int
) -> tuple[Array, Array, Array]:
    ops = backend_of(residual)
    xp = ops.xp
    # The first to finish an exponential race are a weighted draw without replacement.
    speeds = abs(diagonal(residual)) / (_SHORTEST_WAIT - xp.log(1 - uniform))
    pivots = xp.argsort(xp.where(is_free, -speeds, 1.0))[:width]
    rows = xp.take(residual, pivots, axis=0)
    basis, signs = _inverse_root(xp.take(rows, pivots, axis=1))
    explained = ops.matmul(basis, rows)
    is_free = is_free & xp.all(ops.arange(is_free.shape[0])[:, None] != pivots, axis=1)
    return residual - ops.matmul(explained.mT * signs, explained), is_free, pivots


def _inverse_root(matrix: Array) -> tuple[Array, Array]:
    """W and the signs S of the pseudo-inverse Wᵀ·S·W."""
    ops, dtype = backend_of(matrix), matrix.dtype
    xp = ops.xp
    values, vectors = (ops.cast(a, dtype) for a in eigh(matrix))
    is_null = abs(values) <= _NULL_ROUNDINGS * ops.epsilon(dtype) * xp.max(abs(values))
    gains = xp.where(is_null, 0.0, 1 / nonzero(root(abs(values))))
    return gains[:, None] * vectors, 1 - 2 * ops.cast(values < 0, dtype)


@step
def _all_components(kernel: Kernel, x: Array, landmarks: Array) -> tuple[Array, Expansion]:
    ops, xp, dtype = kernel.ops, kernel.ops.xp, landmarks.dtype
    n, m = x.shape[0], landmarks.shape[0]
    matrix = kernel.against(landmarks)
    among = kernel.matrix(landmarks)
    basis, signs = _inverse_root(among)
    guess = ops.column_sums(among) / m  # Near the mean, so that centring afterwards is accurate.

    def sums(block: Array) -> tuple[Array, Array]:
        features = ops.matmul(matrix(ops.cast(block, dtype)) - guess, basis.mT)
        return ops.column_sums(features), ops.gram(features)

    rows = ops.block_rows(ops.itemsize(dtype) * max(m, x.shape[1]), least=_GRAM_ROWS)
    total, scatter = (ops.cast(a, ops.wide) for a in ops.reduce_blocks(sums, [x], rows))
    basis, signs, guess = (ops.cast(a, ops.wide) for a in (basis, signs, guess))
    scatter = scatter - total.mT * total / n
    mean = total / n + ops.matmul(guess, basis.mT)

    # With scatter = RᵀR, the centred kernel matrix has the eigenvalues of R·S·Rᵀ.
    variances, axes = eigh(scatter)
    factor = root(variances)[:, None] * axes
    values, vectors = eigh(ops.matmul(factor * signs, factor.mT))
    removed = n * xp.sum(mean**2)
    noise = Tolerance(relative=0.0, rounding=ROUNDINGS * ops.epsilon(dtype), removed=removed)
    roots, gains = roots_and_gains(values, noise)
    directions = gains[:, None] * ops.matmul(vectors, factor * signs)

    # An error E in K(L, L) moves an eigenvalue by the share cᵀ·E·c, for its coefficients c.
    coefficients = ops.matmul(directions, basis)
    sensitivity = _INVERSE_ROUNDINGS * xp.max(abs(among)) * squared_norms(coefficients)
    resolutions = xp.minimum(resolutions_of(values, noise), 1 / nonzero(sensitivity))

    seen = xp.sum(values)
    missed = xp.sum(ops.cast(kernel.diagonal(x), ops.wide)) - seen - n * xp.sum(signs * mean**2)
    whole = Expansion(
        roots=roots,
        coefficients=coefficients,
        shift=ops.matmul(mean, directions.mT),
        centre=ops.matmul(mean * signs, basis),
        scores=None,
        resolutions=resolutions,
        trace=seen + abs(missed),
        left_out=abs(missed) / nonzero(abs(seen) + abs(missed)),
    )
    return map_arrays(lambda a: ops.cast(a, dtype), (values, whole))


@step
def _first(whole: Expansion, kernel: Kernel, x: Array, landmarks: Array, count: int) -> Expansion:
    ops = kernel.ops
    # A product with this keeps the first components, and adds null ones if there are too few.
    keep = ops.xp.eye(count, landmarks.shape[0], dtype=landmarks.dtype, device=ops.device)
    coefficients = ops.matmul(keep, whole.coefficients)
    shift = ops.matmul(whole.shift, keep.mT)
    return whole._replace(
        roots=ops.xp.sum(keep * whole.roots, axis=1),
        coefficients=coefficients,
        shift=shift,
        resolutions=whole.resolutions[: min(count, landmarks.shape[0])],
        scores=kernel.each_block(x, landmarks, lambda k: ops.matmul(k, coefficients.mT) - shift),
    )
