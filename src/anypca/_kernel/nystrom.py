"""Nyström's approximation, K ≈ K(x, L)·K(L, L)⁺·K(L, x), for m landmarks L among the rows.

With K(L, L)⁺ = Wᵀ·S·W for signs S, each row gets m features φ = K(row, L)·Wᵀ. Kernel PCA is then
PCA of those, in the inner product S, which is the identity unless the kernel is indefinite.
"""

import math

import numpy as np

from anypca._backend import Array, backend_of, map_arrays, step
from anypca._contract import Tolerance
from anypca._kernel.expansion import ROUNDINGS, Expansion, roots_and_gains
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import diagonal, nonzero, root
from anypca._linalg.eigen import eigh
from anypca._solvers.problem import Goal

_ROUNDS = 12


def choose_landmarks(kernel: Kernel, x: Array, count: int, seed: int) -> Array:
    """Randomly pivoted Cholesky on a sample: rows are drawn by how badly they are yet explained."""
    ops, n = kernel.ops, x.shape[0]
    size = min(n, max(2 * count, min(8 * count, 4096)))
    places = np.sort(np.random.default_rng(seed).choice(n, size, replace=False))
    sample = ops.xp.take(x, ops.from_numpy(places, ops.arange(1).dtype), axis=0)
    sample = ops.cast(sample, kernel.unit.dtype)
    if count >= size:
        return sample
    residual = kernel.matrix(sample)
    is_free, chosen = ops.xp.ones_like(sample[:, 0], dtype=ops.xp.bool), []
    width = math.ceil(count / _ROUNDS)
    for start in range(0, count, width):
        luck = ops.random((size,), (seed, start), sample.dtype) + 0.5
        residual, is_free, pivots = _pivot(residual, is_free, luck, width)
        chosen.append(pivots)
    return ops.xp.take(sample, ops.xp.concat(chosen)[:count], axis=0)


@step
def _pivot(residual: Array, is_free: Array, luck: Array, width: int) -> tuple[Array, Array, Array]:
    ops = backend_of(residual)
    xp = ops.xp
    # The first to finish an exponential race are a weighted draw without replacement.
    speeds = abs(diagonal(residual)) / (1e-9 - xp.log(1 - luck))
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
    is_null = abs(values) <= 2 * ops.epsilon(dtype) * xp.max(abs(values))
    gains = xp.where(is_null, 0.0, 1 / nonzero(root(abs(values))))
    return gains[:, None] * vectors, 1 - 2 * ops.cast(values < 0, dtype)


def solve(kernel: Kernel, x: Array, landmarks: Array, goal: Goal) -> Expansion:
    values, whole = _all_components(kernel, x, landmarks)
    count = goal.count_among(values / nonzero(whole.trace))
    return _first(whole, kernel, x, landmarks, count)


@step
def _all_components(kernel: Kernel, x: Array, landmarks: Array) -> tuple[Array, Expansion]:
    ops, dtype, (n, m) = kernel.ops, landmarks.dtype, (x.shape[0], landmarks.shape[0])
    xp, matrix = ops.xp, kernel.against(landmarks)
    among = kernel.matrix(landmarks)
    basis, signs = _inverse_root(among)
    guess = ops.column_sums(among) / m  # Near the mean, so that centring afterwards is accurate.

    def sums(block: Array) -> tuple[Array, Array]:
        features = ops.matmul(matrix(ops.cast(block, dtype)) - guess, basis.mT)
        return ops.column_sums(features), ops.gram(features)

    rows = ops.block_rows(ops.itemsize(dtype) * max(m, x.shape[1]), least=2048)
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

    seen = xp.sum(values)
    missed = xp.sum(ops.cast(kernel.diagonal(x), ops.wide)) - seen - n * xp.sum(signs * mean**2)
    whole = Expansion(
        roots=roots,
        coefficients=ops.matmul(directions, basis),
        shift=ops.matmul(mean, directions.mT),
        centre=ops.matmul(mean * signs, basis),
        scores=None,
        trace=seen + abs(missed),
        left_out=abs(missed) / nonzero(abs(seen) + abs(missed)),
    )
    return map_arrays(lambda a: ops.cast(a, dtype), (values, whole))


@step
def _first(whole: Expansion, kernel: Kernel, x: Array, landmarks: Array, count: int) -> Expansion:
    ops = kernel.ops
    # A product with this keeps the first components, and adds null ones if there are too few.
    keep = ops.xp.eye(count, landmarks.shape[0], dtype=landmarks.dtype, device=ops.device)
    coefficients, shift = ops.matmul(keep, whole.coefficients), ops.matmul(whole.shift, keep.mT)
    return whole._replace(
        roots=ops.xp.sum(keep * whole.roots, axis=1),
        coefficients=coefficients,
        shift=shift,
        scores=kernel.each_block(x, landmarks, lambda k: ops.matmul(k, coefficients.mT) - shift),
    )
