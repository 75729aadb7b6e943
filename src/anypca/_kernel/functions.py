"""The kernel functions, evaluated a block of rows at a time."""

import math
from collections.abc import Callable
from typing import Any

from anypca._backend import Array, Backend, DType, Tree, backend_of, is_array, static, step
from anypca._contract import default_tol
from anypca._linalg.basics import diagonal, length, nonzero, squared_norms

KERNELS = ("rbf", "poly", "cosine", "linear", "sigmoid", "laplacian", "precomputed")
WITH_GAMMA = ("rbf", "poly", "sigmoid", "laplacian")

_FEWEST_BLOCK_ROWS = 64
_EXPONENT_SHARE = 1 / 8  # Of `tol`: the error allowed in an rbf exponent.
# The range of `digits_lost`. Data that differ only below it share a compiled program.
_FEWEST_DIGITS, _MOST_DIGITS = 2, 30

OfBlock = Callable[[Array], Array]


class Kernel(Tree):
    """k(a, b) = f(a / unit, b / unit). A length `unit` stays finite where gamma would not."""

    function: str | Callable[[Array, Array], Array] = static()
    origin: Array  # A point near the data, (1, d), for kernels that a shift does not change.
    unit: Array  # (1, 1)
    degree: float = static()
    coef0: float = static()
    # For rbf, the digits that ‖a‖² - 2a·b + ‖b‖² cancels. None where that cannot be read.
    digits_lost: int | None = static(default=None)

    @property
    def ops(self) -> Backend:
        return backend_of(self.unit)

    @property
    def gamma(self) -> Array | None:
        if self.function not in WITH_GAMMA:
            return None
        return (self.unit ** (-1 if self.function == "laplacian" else -2))[0, 0]

    def against(self, rows: Array) -> OfBlock:
        """The function from a block to its kernel matrix with `rows`."""
        if callable(self.function):
            return lambda block: self._call_users(block, rows)
        if self.function == "precomputed":
            return lambda block: block
        if self.function == "rbf":
            return self._rbf(rows)
        prepared = self._prepare(rows)
        return lambda block: self._pair(self._prepare(block), prepared)

    def hoisted(self, x: Array) -> "Kernel":
        """This kernel, with any traced parameters of the user's function among its arrays."""
        if not callable(self.function):
            return self
        row = self.ops.cast(x[:1, :], self.unit.dtype)
        function, parameters = self.ops.hoisted(self.function, row, row)
        return _WithParameters(**vars(self), parameters=parameters)._replace(function=function)

    def block_rows(self, columns: int) -> int:
        return self.ops.block_rows(
            self.ops.itemsize(self.unit.dtype) * columns, least=_FEWEST_BLOCK_ROWS
        )

    def each_block(self, x: Array, rows: Array, then: OfBlock) -> Array:
        """`then` of the kernel matrix of `x` with `rows`, which is never held whole."""
        ops, matrix = self.ops, self.against(rows)
        size = self.block_rows(max(rows.shape[0], x.shape[1]))
        return ops.map_blocks(lambda block: then(matrix(ops.cast(block, rows.dtype))), [x], size)

    @step
    def matrix(self, rows: Array) -> Array:
        """The whole kernel matrix of `rows` with themselves."""
        return self.each_block(rows, rows, lambda block: block)

    @step
    def diagonal(self, x: Array) -> Array:
        """k(row, row) for each row, as a column."""
        ops = self.ops
        if self.function in ("rbf", "laplacian"):
            return ops.xp.ones_like(x[:, :1], dtype=self.unit.dtype)

        def with_itself(block: Array) -> Array:
            block = ops.cast(block, self.unit.dtype)
            return ops.copy(diagonal(self.against(block)(block))[:, None])

        return ops.map_blocks(with_itself, [x], ops.profile.diagonal_rows)

    def measured(self, x: Array) -> "Kernel":
        """This kernel, having seen how far its training rows lie from the origin."""
        ops = self.ops
        if self.function != "rbf" or ops.is_traced(reach := _reach(self, x)):
            return self
        reach = min(max(float(reach), 10.0**_FEWEST_DIGITS), 10.0**_MOST_DIGITS)
        return self._replace(digits_lost=math.ceil(math.log10(reach)))

    def _prepare(self, rows: Array) -> Array:
        if self.function == "cosine":
            return rows / nonzero(length(rows))
        if self.function in ("poly", "sigmoid"):
            return rows / self.unit
        return (rows - self.origin) / self.unit

    def _pair(self, a: Array, b: Array) -> Array:
        ops = self.ops
        if self.function == "laplacian":
            return ops.exp(-ops.manhattan(a, b))
        products = ops.matmul(a, b.mT)
        if self.function == "poly":
            return (products + self.coef0) ** self.degree
        if self.function == "sigmoid":
            return ops.xp.tanh(products + self.coef0)
        return products

    def _call_users(self, block: Array, rows: Array) -> Array:
        matrix, wanted = self.users_matrix(block, rows), (block.shape[0], rows.shape[0])
        shape = tuple(getattr(matrix, "shape", ()))
        if shape != wanted:
            raise ValueError(
                f"a kernel function takes two blocks of rows and must return their {wanted} "
                f"matrix, but this one returned shape {shape}"
            )
        return self.ops.cast(matrix, rows.dtype)

    def users_matrix(self, block: Array, rows: Array) -> Array:
        function: Any = self.function
        matrix = function(block, rows)
        if not is_array(matrix) or backend_of(matrix) is self.ops or matrix.dtype == rows.dtype:
            return matrix
        # It works in another library, which may have to be told to keep float64.
        other = backend_of(matrix)
        function, parameters = other.hoisted(function, block, rows)
        return function(block, rows, *parameters)

    def _rbf(self, rows: Array) -> OfBlock:
        """By one product where that keeps enough digits, and by differences where it does not."""
        ops, dtype = self.ops, rows.dtype
        budget = default_tol(ops.epsilon(dtype)) * _EXPONENT_SHARE
        if self.digits_lost is None:
            is_near = ops.epsilon(dtype) * _reach(self, rows) <= budget
            quick, safe = self._rbf_by_product(rows, dtype), self._rbf_by_differences(rows)
            return lambda block: ops.if_all(is_near, lambda: quick(block), lambda: safe(block))
        for working in (dtype, ops.wide):
            if ops.epsilon(working) * 10**self.digits_lost <= budget:
                return self._rbf_by_product(rows, working)
        return self._rbf_by_differences(rows)

    def _rbf_by_product(self, rows: Array, working: DType) -> OfBlock:
        ops, xp = self.ops, self.ops.xp

        def parts(block: Array) -> tuple[Array, Array, Array]:
            scaled = self._prepare(ops.cast(block, working))
            squares = squared_norms(scaled)[:, None]
            return scaled, squares, xp.ones_like(squares)

        b, b_squares, b_ones = parts(rows)
        right = xp.concat([2 * b, -b_ones, -b_squares], axis=1).mT

        def matrix(block: Array) -> Array:
            exponents = ops.matmul(xp.concat(parts(block), axis=1), right)
            return ops.exp(ops.cast(exponents, rows.dtype))

        return matrix

    def _rbf_by_differences(self, rows: Array) -> OfBlock:
        ops = self.ops
        return lambda block: ops.exp(-ops.pairwise(block, rows, lambda gap: (gap / self.unit) ** 2))


class _WithParameters(Kernel):
    parameters: tuple[Array, ...]

    def users_matrix(self, block: Array, rows: Array) -> Array:
        return self.function(block, rows, *self.parameters)  # type: ignore[operator]


@step
def _reach(kernel: Kernel, x: Array) -> Array:
    """The largest squared distance of a row from the origin, in the kernel's units."""
    ops = kernel.ops

    def farthest(block: Array) -> Array:
        return squared_norms(kernel._prepare(ops.cast(block, kernel.unit.dtype)))[:, None]

    return ops.stop_gradient(
        ops.xp.max(ops.map_blocks(farthest, [x], kernel.block_rows(x.shape[1])))
    )
