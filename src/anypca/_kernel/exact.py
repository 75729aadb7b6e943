"""The leading eigenpairs of the centred kernel matrix HKH, where H = I - 11ᵀ/n.

See Schölkopf, Smola and Müller, "Nonlinear component analysis as a kernel eigenvalue problem"
(1998).
"""

import functools
import math

from anypca._backend import Array, Tree, map_arrays, step
from anypca._contract import MATRIX_LIMIT, Tolerance, warn_unless
from anypca._kernel.checks import check_kernel_matrix
from anypca._kernel.expansion import ROUNDINGS, Expansion, resolutions_of, roots_and_gains
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import diagonal, length, nonzero
from anypca._linalg.derivative import Known, perturbation
from anypca._linalg.eigen import eigh
from anypca._linalg.krylov import MOST_PASSES, block_width
from anypca._solvers import randomized
from anypca._solvers.problem import Goal

STORED_BYTES = 512 * 2**20  # A larger kernel matrix is computed again for each product.
MOST_ROWS = 250_000
_MOST_BASIS = 2**25  # Components times rows: the Krylov basis is some ten times this.
_FEWEST_ITERATED = 400  # Iteration pays past this many rows,
_ROWS_PER_COMPONENT = 12  # where there are this many of them for each component.
_PATIENCE = 1 / 8  # Iteration gives up if it looks like costing this share of a dense solve.
_MOST_PATIENCE = 100  # In passes, wherever another method can take over.
_FLOAT32_STOP = 2.0**-25  # The error at which float32 iteration may stop, as a share of ‖K‖.


class Operator(Tree):
    """HKH / unit, where the unit is its trace unless rounding or negative eigenvalues hide that."""

    kernel: Kernel
    x: Array
    stored: Array | None  # K, unless it is too large.
    means: Array  # Of the columns of K, as a row.
    trace: Array
    unit: Array

    @property
    def is_single(self) -> bool:
        return self.x.dtype == self.ops.xp.float32

    @step
    def product(self, vectors: Array) -> Array:
        ops, columns = self.ops, self.centre(vectors).mT
        if self.stored is None:
            images = self.kernel.each_block(self.x, self.x, lambda k: ops.matmul(k, columns))
        else:
            images = ops.matmul(self.stored, columns)
        return self.centre(images.mT) / self.unit

    @step
    def dense(self) -> Array:
        matrix = self.kernel.matrix(self.x) if self.stored is None else self.stored
        return self.centre(matrix - self.means) / self.unit

    def centre(self, rows: Array) -> Array:
        return rows - self.ops.column_sums(rows.mT).mT / rows.shape[-1]

    def tolerance(self, relative: float) -> Tolerance:
        ops, n = self.ops, self.x.shape[0]
        removed = ops.stop_gradient(math.sqrt(n) * length(self.means)[0, 0] / self.unit)
        rounding = ROUNDINGS * ops.epsilon(self.x.dtype)
        return Tolerance(relative=relative, rounding=rounding, removed=removed)


def check_size(n: int, count: int) -> None:
    if n > MOST_ROWS:
        raise MemoryError(
            f"exact kernel PCA works through a {n:,} × {n:,} matrix, and the limit is "
            f"{MOST_ROWS:,} rows; pass landmarks=1000, say, for an approximation"
        )
    if n > MATRIX_LIMIT and count * n > _MOST_BASIS:
        raise MemoryError(
            f"exact kernel PCA of {n:,} rows can find at most {_MOST_BASIS // n:,} components, "
            f"not {count:,}; ask for fewer, or pass landmarks for an approximation"
        )


def solve(kernel: Kernel, x: Array, goal: Goal) -> tuple[Expansion, str]:
    """The expansion, and the name of the method that found it."""

    def plain(x: Array, kernel: Kernel) -> tuple[Expansion, str]:
        return _solve(_operator_of(kernel, x), goal)

    def with_gradient(x: Array, kernel: Kernel) -> tuple[Expansion, str]:
        return _solve_with_gradient(_operator_of(kernel, x), goal)

    # A kernel function may have parameters of its own.
    probe = kernel.against(x[:1, :])(x[:1, :]) if callable(kernel.function) else None
    if any(map(kernel.ops.may_differentiate, (x, kernel.origin, kernel.unit, probe))):
        return kernel.ops.differentiable(plain, with_gradient, x, kernel)
    return plain(x, kernel)


def _operator_of(kernel: Kernel, x: Array) -> Operator:
    stored = None
    if kernel.function == "precomputed":
        stored = x
    elif x.shape[0] ** 2 * kernel.ops.itemsize(x.dtype) <= STORED_BYTES:
        stored = kernel.matrix(x)
    operator = Operator(kernel=kernel, x=x, stored=stored, **_statistics(kernel, x, stored))
    check_kernel_matrix(kernel, x, stored, operator.means)
    return operator


def _solve(operator: Operator, goal: Goal) -> tuple[Expansion, str]:
    ops, n = operator.ops, operator.x.shape[0]
    is_traced = ops.is_traced(operator.means)
    if _should_iterate(operator, goal):
        can_factorise = n <= MATRIX_LIMIT and not is_traced
        patience = _patience(operator, goal, can_factorise)
        ritz, count, converged = randomized.iterate(
            operator.product, operator.means, _iterated(operator, goal), _most(n), patience
        )
        found = _expansion(operator, ritz.values, ritz.vectors, ritz.residuals, count)
        if not is_traced and converged:
            return found, "randomized"
        if goal.fraction is None:
            if operator.is_single and (not can_factorise or found.needs_float64):
                # It is for float64 to finish what float32 could not.
                resolutions = found.resolutions * (converged if is_traced else 0.0)
                return found._replace(resolutions=resolutions), "randomized"
            if not can_factorise:
                warn_unless(converged, "kernel PCA", "try a larger tol")
                return found, "randomized"
    check_size(n, n)
    values, vectors = _all_pairs(operator)
    count = goal.count_among(values)
    return _expansion(operator, values, vectors, None, count), "gram"


def _solve_with_gradient(operator: Operator, goal: Goal) -> tuple[Expansion, str]:
    """Solve with gradients stopped, then add their effect."""
    ops, n = operator.ops, operator.x.shape[0]
    check_size(n, n)
    if operator.stored is None:  # A backward pass would keep all its blocks anyway.
        operator = operator._replace(stored=operator.kernel.matrix(operator.x))
    frozen = map_arrays(ops.stop_gradient, operator)
    is_whole = not _should_iterate(frozen, goal)
    if is_whole:
        values, vectors = _all_pairs(frozen)
        count, solver = goal.count_among(values), "gram"
    else:
        found, solver = _solve(frozen, goal)
        values = found.roots**2 / frozen.unit
        vectors = found.roots[:, None] * found.coefficients
        count = values.shape[0]
    slacks = frozen.tolerance(goal.tolerance.relative).slack(values)
    known = Known(values=values, vectors=vectors, slacks=slacks, is_whole=is_whole)
    growth, turn, _ = perturbation(known, count, operator)
    expansion = _expansion(
        operator, values[:count] + growth, vectors[:count, :] + turn, None, count
    )
    if not is_whole:
        expansion = expansion._replace(resolutions=found.resolutions)
    return expansion, solver


def _most(n: int) -> int:
    """The most components that iteration is used for."""
    return n // _ROWS_PER_COMPONENT if n <= MATRIX_LIMIT else _MOST_BASIS // n


def _should_iterate(operator: Operator, goal: Goal) -> bool:
    ops, n = operator.ops, operator.x.shape[0]
    can_loop = ops.loops_when_traced or not ops.is_traced(operator.means)
    is_few = goal.fraction is not None or goal.count <= _most(n)
    return can_loop and n > _FEWEST_ITERATED and is_few


def _iterated(operator: Operator, goal: Goal) -> Goal:
    """The goal, with the tolerance at which iteration stops."""
    relative = goal.tolerance.relative
    if operator.stored is not None:
        relative = relative**2  # Products are cheap, so the directions are found to `tol` as well.
    tolerance = operator.tolerance(relative)
    rounding = 2 * tolerance.rounding  # That in the products is as large again as that in K.
    if not operator.is_single:
        return goal._replace(tolerance=tolerance._replace(rounding=rounding))
    # In float32 that share of ‖K‖ would exceed `tol` of an ordinary eigenvalue.
    tolerance = tolerance._replace(
        relative=max(relative, rounding), floor=rounding, rounding=_FLOAT32_STOP
    )
    return goal._replace(tolerance=tolerance)


def _patience(operator: Operator, goal: Goal, can_factorise: bool) -> float:
    """The passes that are worth making before another method takes over."""
    if not can_factorise:
        return _MOST_PATIENCE if operator.is_single else MOST_PASSES
    profile, n = operator.ops.profile, operator.x.shape[0]
    pass_cost = profile.step_cost + 2 * n**2 * block_width(goal.first_count, n)
    return min(_PATIENCE * profile.eigh_cost(n) / pass_cost, _MOST_PATIENCE)


@step
def _statistics(kernel: Kernel, x: Array, stored: Array | None) -> dict[str, Array]:
    ops, n = kernel.ops, x.shape[0]
    xp = ops.xp
    average = functools.partial(xp.mean, axis=1, keepdims=True)
    if stored is None:
        means = kernel.each_block(x, x, average).mT
        own = kernel.diagonal(x).mT
    else:
        means = ops.map_blocks(average, [stored], kernel.block_rows(n)).mT
        own = diagonal(stored)
    trace = xp.sum(own - means)
    noise = n * ops.epsilon(x.dtype) * xp.max(abs(own) + abs(means))
    unit = ops.stop_gradient(nonzero(xp.maximum(abs(trace), noise)))
    return {"means": means, "trace": trace, "unit": unit}


@step
def _all_pairs(operator: Operator) -> tuple[Array, Array]:
    ops, dtype = operator.ops, operator.x.dtype
    values, vectors = eigh(ops.stop_gradient(operator.dense()))
    return ops.cast(values, dtype), ops.cast(vectors, dtype)


@step
def _expansion(
    operator: Operator, values: Array, vectors: Array, residuals: Array | None, count: int
) -> Expansion:
    ops, n = operator.ops, operator.x.shape[0]
    values, vectors = values[:count], operator.centre(vectors[:count, :])
    tolerance = operator.tolerance(0.0)
    roots, gains = roots_and_gains(values, tolerance)
    # With the residual this is the product with the matrix, just as `transform` computes it.
    images = values[:, None] * vectors
    if residuals is not None:
        images = images + operator.centre(residuals[:count, :])
    size = ops.xp.sqrt(operator.unit)
    coefficients = gains[:, None] / size * vectors
    return Expansion(
        roots=size * roots,
        coefficients=coefficients,
        shift=ops.inner(operator.means.mT, coefficients.mT),
        centre=ops.xp.ones_like(operator.means) / n,
        scores=(size * gains[:, None] * images).mT,
        trace=operator.trace,
        left_out=ops.xp.zeros_like(operator.trace),
        resolutions=resolutions_of(values, tolerance),
    )
