"""The sparse matrices of SciPy, CuPy and torch, made to look enough like dense ones."""

import functools
import math
import sys
from typing import Any, Self

import array_api_compat as compat

from anypca._backend.dispatch import backend_of
from anypca._backend.portable import Array, Backend, DType

# A sparse product adds in sequence, and in float32 a longer sum could miss the tolerance.
_LONGEST_SUM = 2048
# Each block returns a row for each column, which is cheap only beside this many entries in each.
_ENTRIES_PER_COLUMN = 4


def is_sparse(x: object) -> bool:
    if compat.is_torch_array(x):
        return x.layout != sys.modules["torch"].strided
    return _module_of(x) is not None


def as_csr(x: Any) -> "Csr":
    """Any sparse matrix in canonical form. The caller's is left as it is."""
    if compat.is_torch_array(x):
        return TorchCsr.of(x)
    if not compat.is_cupy_array(getattr(x, "data", None)):
        return Csr.of(x)
    with backend_of(x.data).session():
        return Csr.of(x)


def readable(x: Any) -> Any:
    """A dense array as it is, and a sparse one in canonical form."""
    return as_csr(x) if is_sparse(x) else x


def concat_sparse(pieces: list[Any], axis: int) -> Any:
    """SciPy's or CuPy's matrices, joined along an axis."""
    library = _module_of(pieces[0])
    return library.vstack(pieces) if axis == 0 else library.hstack(pieces)


def arithmetic_of(matrix: Any) -> Any:
    """What has `matmul`, `combinations`, `gram` and the column sums for this matrix."""
    return type(matrix) if isinstance(matrix, Csr) else backend_of(matrix)


def _module_of(x: object) -> Any:
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return next((module for module in modules if module and module.issparse(x)), None)


class Csr:
    """Compressed sparse rows, multiplied by SciPy or by CuPy's copy of its interface.

    Blocks, transposes and conversions are kept, since each pass of a fit asks for the same ones.
    """

    ndim = 2

    def __init__(
        self, library: Any, data: Array, columns: Array, starts: Array, shape: tuple[int, int]
    ) -> None:
        self.library = library
        self.data = data
        self.columns = columns
        self.starts = starts
        self.shape = shape
        self._kept: dict[Any, Self] = {}

    @classmethod
    def of(cls, x: Any) -> Self:
        csr = x.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        return cls(_module_of(x), csr.data, csr.indices, csr.indptr, csr.shape)

    @property
    def ops(self) -> Backend:
        return backend_of(self.data)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def stored_entries(self) -> int:
        return self.data.shape[0]

    @property
    def filled(self) -> float:
        """The share of the entries that are stored, counting one more in each row."""
        return (self.stored_entries + self.shape[0]) / max(math.prod(self.shape), 1)

    @property
    def product_rows(self) -> int:
        """The rows of a block for thin products."""
        least = max(_LONGEST_SUM, self.ops.profile.sparse_rows)
        return max(least, math.ceil(_ENTRIES_PER_COLUMN / self.filled))

    @functools.cached_property
    def native(self) -> Any:
        return self.library.csr_matrix((self.data, self.columns, self.starts), shape=self.shape)

    @functools.cached_property
    def mT(self) -> Self:
        with self.ops.session():
            return self.of(self.native.T)

    def __getitem__(self, index: tuple[Any, slice, slice]) -> Self:
        """`x[..., start:stop, :]`."""
        start, stop = index[1].start, index[1].stop
        if (start, stop) not in self._kept:
            first, last = int(self.starts[start]), int(self.starts[stop])
            entries = self.data[first:last], self.columns[first:last]
            starts, shape = self.starts[start : stop + 1] - first, (stop - start, self.shape[1])
            self._kept[start, stop] = type(self)(self.library, *entries, starts, shape)
        return self._kept[start, stop]

    def astype(self, dtype: DType) -> Self:
        if dtype == self.dtype:
            return self
        if dtype not in self._kept:
            self._kept[dtype] = self.with_data(self.ops.cast(self.data, dtype))
        return self._kept[dtype]

    def with_data(self, data: Array) -> Self:
        return type(self)(self.library, data, self.columns, self.starts, self.shape)

    def entry_rows(self) -> Array:
        """The row of each stored entry."""
        entries = self.ops.arange(self.stored_entries, self.starts.dtype)
        return self.ops.xp.searchsorted(self.starts, entries, side="right") - 1

    def at_entries(self, vector: Array) -> Array:
        """A row or a column, broadcast to the stored entries."""
        take = self.ops.xp.take
        if vector.shape == (1, self.shape[1]):
            return take(vector[0, :], self.columns)
        return take(vector[:, 0], self.entry_rows())

    def __mul__(self, vector: Array) -> Self:
        return self.with_data(self.data * self.at_entries(vector))

    def __truediv__(self, vector: Array) -> Self:
        return self.with_data(self.data / self.at_entries(vector))

    def __add__(self, other: Self) -> Self:
        return self.of(self.native + other.native)

    def __sub__(self, vector: Array) -> Self:
        """Less a row or a column. Wherever that is not zero, the matrix fills in."""
        xp, (n, d) = self.ops.xp, self.shape
        if self.ops.holds(vector == 0):
            return self
        if vector.shape != (1, d):
            return (self.mT - vector.mT).mT
        (columns,) = xp.nonzero(vector[0, :])
        entries = xp.tile(-xp.take(vector[0, :], columns), (n,)), xp.tile(columns, (n,))
        starts = self.ops.arange(n + 1) * columns.shape[0]
        return self + type(self)(self.library, *entries, starts, self.shape)

    def dense(self) -> Array:
        return self.native.toarray()

    # The arithmetic that a backend has for dense matrices

    def matmul(self, dense: Array) -> Array:
        return self.native @ dense

    def inner(self, dense: Array) -> Array:
        ops = self.ops
        dtype = ops.wide if self.shape[0] > _LONGEST_SUM else self.dtype
        return ops.cast(self.astype(dtype)._transposed_times(ops.cast(dense, dtype)), self.dtype)

    def combinations(self, coefficients: Array) -> Array:
        return self.inner(coefficients).mT

    def column_sums(self) -> Array:
        ones = self.ops.xp.ones((self.shape[0], 1), dtype=self.dtype, device=self.ops.device)
        return self.combinations(ones)

    def column_moments(self) -> tuple[Array, Array]:
        return self.column_sums(), self.with_data(self.data * self.data).column_sums()

    def column_dots(self, other: Any) -> Array:
        if other is self:
            return self.column_moments()[1]
        return self.combinations(self.ops.copy(other))

    def gram(self) -> Array:
        ops = self.ops
        if ops.profile.quick_float64:
            return self._sparse_gram()
        # cuSPARSE holds all the terms of a product of two sparse matrices at once.
        rows = ops.block_rows(8 * self.shape[1])
        return ops.reduce_blocks(lambda block: block.inner(block.dense()), [self], rows)

    def _transposed_times(self, dense: Array) -> Array:
        return self.native.T @ dense

    def _sparse_gram(self) -> Array:
        return (self.native.T @ self.native).toarray()


class TorchCsr(Csr):
    @classmethod
    def of(cls, x: Any) -> Self:
        torch = sys.modules["torch"]
        if x.layout not in (torch.sparse_csr, torch.sparse_csc):
            x = x.to_sparse_coo().coalesce()
        csr = x.detach().to_sparse_csr()
        return cls(torch, csr.values(), csr.col_indices(), csr.crow_indices(), tuple(csr.shape))

    @functools.cached_property
    def native(self) -> Any:
        return self.library.sparse_csr_tensor(
            self.starts, self.columns, self.data, self.shape, check_invariants=False
        )

    @functools.cached_property
    def mT(self) -> Self:
        return self.of(self.native.mT)

    def dense(self) -> Array:
        return self.native.to_dense()

    def _transposed_times(self, dense: Array) -> Array:
        return self.mT.native @ dense  # torch would convert its own transpose on every product.

    def __add__(self, other: Self) -> Self:
        return self.of(self.native.to_sparse_coo() + other.native.to_sparse_coo())

    def _sparse_gram(self) -> Array:
        factors = (matrix.native.to_sparse_coo() for matrix in (self.mT, self))
        return self.library.sparse.mm(*factors).to_dense()
