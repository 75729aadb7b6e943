"""One small interface over the sparse matrices of SciPy, CuPy and torch."""

import functools
import sys
from typing import Any, Self

import array_api_compat as compat

from anypca._backend.dispatch import backend_of
from anypca._backend.portable import Array, Backend, DType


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


def _module_of(x: object) -> Any:
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return next((module for module in modules if module and module.issparse(x)), None)


class Csr:
    """Compressed sparse rows, multiplied by SciPy or by CuPy's copy of its interface."""

    ndim = 2

    def __init__(
        self, library: Any, data: Array, columns: Array, starts: Array, shape: tuple[int, int]
    ) -> None:
        self.library = library
        self.data = data
        self.columns = columns
        self.starts = starts
        self.shape = shape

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

    @functools.cached_property
    def native(self) -> Any:
        return self.library.csr_matrix((self.data, self.columns, self.starts), shape=self.shape)

    def like(self, data: Array, columns: Array, starts: Array, shape: tuple[int, int]) -> Self:
        return type(self)(self.library, data, columns, starts, shape)

    def with_data(self, data: Array) -> Self:
        return self.like(data, self.columns, self.starts, self.shape)

    def row_blocks(self, rows: int) -> list[Self]:
        n, d = self.shape
        if n <= rows:
            return [self]
        edges = self.ops.to_numpy(self.starts).tolist()
        blocks = []
        for start in range(0, n, rows):
            stop = min(start + rows, n)
            entries = slice(edges[start], edges[stop])
            starts = self.starts[start : stop + 1] - edges[start]
            blocks.append(
                self.like(self.data[entries], self.columns[entries], starts, (stop - start, d))
            )
        return blocks

    def entry_rows(self) -> Array:
        """The row of each stored entry."""
        entries = self.ops.arange(self.data.shape[0], self.starts.dtype)
        return self.ops.xp.searchsorted(self.starts, entries, side="right") - 1

    def times(self, dense: Array) -> Array:
        return self.native @ dense

    def transposed_times(self, dense: Array) -> Array:
        return self.native.T @ dense

    def transposed(self) -> Self:
        with self.ops.session():
            return self.of(self.native.T)

    def plus(self, other: Self) -> Self:
        return self.of(self.native + other.native)

    def gram(self) -> Array:
        if not self.ops.on_gpu:
            return self._sparse_gram()
        # cuSPARSE holds all the terms of a product of two sparse matrices at once.
        blocks = self.row_blocks(self.ops.block_rows(8 * self.shape[1]))
        return self.ops.reduce_items(lambda b: b.transposed_times(b.dense()), blocks, 0)

    def _sparse_gram(self) -> Array:
        return (self.native.T @ self.native).toarray()

    def dense(self) -> Array:
        return self.native.toarray()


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
    def _flipped(self) -> Any:
        return self.transposed().native  # torch would convert it on every product.

    def transposed_times(self, dense: Array) -> Array:
        return self._flipped @ dense

    def transposed(self) -> Self:
        return self.of(self.native.mT)

    def plus(self, other: Self) -> Self:
        return self.of(self.native.to_sparse_coo() + other.native.to_sparse_coo())

    def _sparse_gram(self) -> Array:
        return self.library.sparse.mm(
            *(m.to_sparse_coo() for m in (self._flipped, self.native))
        ).to_dense()

    def dense(self) -> Array:
        return self.native.to_dense()
