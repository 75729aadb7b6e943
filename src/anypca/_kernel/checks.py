"""Refusing a kernel matrix that is not finite or not symmetric, without a second copy of it."""

from anypca._backend import Array, step
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import nonzero

_MOST_ASYMMETRY = 1e-3  # Rounding stays below this, even in half precision.


def check_kernel_matrix(kernel: Kernel, x: Array, stored: Array | None, evidence: Array) -> None:
    """Check that of the rows `x`. The `evidence`, such as its means, shows if it is not finite."""
    ops = kernel.ops
    if ops.holds(ops.xp.isfinite(evidence)) is False:
        raise ValueError(
            "the kernel matrix contains NaN or infinity; check the kernel's parameters, or scale x"
        )
    is_users = kernel.function == "precomputed" or callable(kernel.function)
    if is_users and ops.holds(_asymmetry(kernel, x, stored) < _MOST_ASYMMETRY) is False:
        raise ValueError("the kernel matrix is not symmetric: k(a, b) must equal k(b, a)")


@step
def _asymmetry(kernel: Kernel, x: Array, stored: Array | None) -> Array:
    """How far the least symmetric row of K is from its column, beside its largest entry.

    That row is where K·r and Kᵀ·r differ most, for a random r.
    """
    ops, xp, n = kernel.ops, kernel.ops.xp, x.shape[0]
    probe = ops.random((n, 1), (0,), x.dtype)
    probe = probe + xp.sign(probe)  # An entry near 0 would hide its column.
    if stored is None:
        matrix = kernel.against(x)
        forward = kernel.each_block(x, x, lambda block: ops.matmul(block, probe))
        backward = ops.reduce_blocks(
            lambda block, part: ops.inner(matrix(block), part), [x, probe], kernel.block_rows(n)
        )
    else:
        forward = ops.matmul(stored, probe)
        backward = ops.matmul(probe.mT, stored).mT
    gaps = abs(forward - backward)[:, 0]
    worst = xp.max(xp.where(gaps == xp.max(gaps), ops.arange(n), 0), keepdims=True)
    if stored is None:
        sample = xp.take(x, worst, axis=0)
        row = matrix(sample)
        column = kernel.against(sample)(x)
    else:
        row = xp.take(stored, worst, axis=0)
        column = xp.take(stored, worst, axis=1)
    return xp.max(abs(row - column.mT)) / nonzero(xp.max(abs(row)))
