"""Refusing a user's kernel that is not symmetric, without a second copy of its matrix."""

from anypca._backend import Array, backend_of, step
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import nonzero

_MOST_ASYMMETRY = 1e-3  # Rounding stays below this, even in half precision.


@step
def asymmetry_of(kernel: Kernel, x: Array, stored: Array | None) -> Array:
    """How far the least symmetric row of K is from its column, beside its largest entry.

    That row is where K·r and Kᵀ·r differ most, for a random r.
    """
    ops, xp, n = kernel.ops, kernel.ops.xp, x.shape[0]
    if kernel.function != "precomputed" and not callable(kernel.function):
        return xp.zeros_like(x[0, 0])
    probe = ops.random((n, 1), (0,), x.dtype)
    probe = probe + xp.sign(probe)  # An entry near 0 would hide its column.
    if stored is None:
        matrix = kernel.against(x)
        forward = kernel.each_block(x, x, lambda block: ops.matmul(block, probe))
        backward = ops.reduce_blocks(
            lambda block, part: ops.inner(matrix(block), part), [x, probe], kernel.block_rows(n)
        )
    else:
        forward, backward = ops.matmul(stored, probe), ops.matmul(probe.mT, stored).mT
    gaps = abs(forward - backward)[:, 0]
    worst = xp.max(xp.where(gaps == xp.max(gaps), ops.arange(n), 0), keepdims=True)
    if stored is None:
        sample = xp.take(x, worst, axis=0)
        row, column = matrix(sample), kernel.against(sample)(x)
    else:
        row, column = xp.take(stored, worst, axis=0), xp.take(stored, worst, axis=1)
    return xp.max(abs(row - column.mT)) / nonzero(xp.max(abs(row)))


def check_symmetry(asymmetry: Array) -> None:
    if backend_of(asymmetry).holds(asymmetry < _MOST_ASYMMETRY) is False:
        raise ValueError("the kernel matrix is not symmetric: k(a, b) must equal k(b, a)")
