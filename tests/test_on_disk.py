"""Arrays on disk: HDF5, Zarr, xarray's files, AnnData's sparse matrices, and Parquet."""

import io
import sys
import tracemalloc

import anndata
import backends
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from oracle import assert_contract, everyday, planted
from scipy import sparse
from sklearn import decomposition
from threadpoolctl import threadpool_limits

import anypca
from anypca import _tuning
from anypca._data import progress
from anypca.sklearn import PCA, IncrementalPCA, KernelPCA

X = everyday()
SPARSE = np.where(np.quantile(X, 0.7) < X, X, 0)
HOST = backends.load("numpy", np.float64)
SHAPES = pytest.mark.parametrize("x", [SPARSE, SPARSE.T], ids=["tall", "wide"])
KINDS = ["hdf5", "compressed hdf5", "zarr", "netcdf", "csr", "csc", "rows", "sparse rows"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(_tuning, "PART_BYTES", X.nbytes // 3)
    monkeypatch.setattr(_tuning, "READ_BYTES", X.nbytes // 8)


class RowSlices:
    """The least that an array on disk can offer."""

    def __init__(self, x):
        self._x, self.shape, self.dtype, self.spans = x, x.shape, x.dtype, []

    def __getitem__(self, span):
        self.spans.append((span.start, span.stop))
        return self._x[span].copy()


@pytest.fixture
def store(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:

        def store(kind, x):
            chunks = tuple(-(-size // 4) for size in x.shape)
            if kind == "hdf5":
                return file.create_dataset("x", data=x)
            if kind == "compressed hdf5":
                return file.create_dataset("x", data=x, chunks=chunks, compression="lzf")
            if kind == "zarr":
                return zarr.create_array(tmp_path / "x.zarr", data=x, chunks=chunks)
            if kind == "netcdf":
                xr.DataArray(x).to_netcdf(tmp_path / "x.nc")
                return xr.open_dataarray(tmp_path / "x.nc")
            if kind in ("csr", "csc"):
                anndata.io.write_elem(file, "x", sparse.csr_matrix(x).asformat(kind))
                return anndata.io.sparse_dataset(file["x"])
            return RowSlices(x if kind == "rows" else sparse.csr_array(x))

        yield store


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


@SHAPES
@pytest.mark.parametrize("kind", KINDS)
def test_rows_and_columns_with_weights(store, kind, x):
    weights = np.arange(len(x)) % 3.0
    weights[: len(x) // 2] = 0
    stored, options = store(kind, x), {"weights": weights, "standardize": True}
    others = ["auto", "svd", "randomized"] if kind in ("hdf5", "sparse rows") else []
    for solver in ("covariance", "gram", *others):
        assert_contract(HOST, anypca.fit(stored, 3, solver=solver, **options), x, **options)


@SHAPES
@pytest.mark.parametrize("kind", KINDS)
def test_methods_along_either_axis(store, kind, x):
    stored = store(kind, x)
    for axis, rows in ((1, x), (0, x.T)):
        model = anypca.fit(stored, 3, feature_axis=axis)
        assert_contract(HOST, model, rows)
        for method in (model.transform, model.remove, model.hotelling_t2):
            close(method(stored), method(x))


@pytest.mark.parametrize("axis", [0, 1, -1, (1, 2), (2, 0)])
@pytest.mark.parametrize("kind", ["hdf5", "zarr", "rows"])
def test_images(store, kind, axis):
    images = X.reshape(2, 40, 30)
    stored = store(kind, images)
    weights = 1 + np.random.default_rng(0).random(np.delete(images.shape, axis))
    ours, theirs = (anypca.fit(x, 1, feature_axis=axis, weights=weights) for x in (stored, images))
    close(ours.components, theirs.components)
    close(ours.transform(stored), theirs.transform(images))
    close(ours.remove(stored), theirs.remove(images))


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float16", ">f4", "int64"])
def test_dtypes(store, dtype):
    x = (9 * SPARSE).astype(dtype)
    stored = store("hdf5", np.tile(x, (4, 1)))
    model, scores = anypca.fit_transform(stored, 3)
    assert_contract(HOST, model, stored[:], np.float64 if dtype == "int64" else np.float32)
    np.testing.assert_allclose(scores, model.transform(stored[:]), atol=1e-4, strict=True)


@SHAPES
@pytest.mark.parametrize("kind", KINDS)
def test_nan_is_located_in_the_whole_array(store, kind, x):
    bad, (n, d) = x.copy(), x.shape
    bad[[n - 3, n - 1], [d - 2, 1]] = np.nan
    stored, place = store(kind, bad), rf"NaN.*row {n - 3}, column {d - 2}"
    with pytest.raises(ValueError, match=place):
        anypca.fit(stored, 2)
    weights = np.isfinite(bad).all(axis=1) * 1.0
    model = anypca.fit(stored, 2, weights=weights)
    assert_contract(HOST, model, x, weights=weights)
    with pytest.raises(ValueError, match=place):
        model.transform(stored)


@pytest.mark.parametrize(("kind", "missing"), [("hdf5", "drop"), ("csr", "drop"), ("hdf5", "em")])
def test_missing_values(store, kind, missing):
    x = SPARSE.copy()
    x[[3, 117, 190], [0, 8, 2]] = np.nan
    stored = store(kind, x)
    ours, theirs = (anypca.fit(rows, 2, missing=missing) for rows in (stored, x))
    np.testing.assert_allclose(ours.explained_variance, theirs.explained_variance, rtol=1e-4)
    close(ours.impute(stored), ours.impute(x))


def test_masked_values_are_missing():
    with pytest.raises(ValueError, match=r"NaN.*row 150, column 3"):
        anypca.fit(RowSlices(np.ma.masked_equal(X, X[150, 3])))


def test_text_is_refused(store):
    with pytest.raises(TypeError, match="text"):
        anypca.fit(store("hdf5", X.astype("S8")))


def test_tall_data_is_read_once_along_its_chunks():
    class Chunked(RowSlices):
        chunks, reads = (25, 4), np.zeros((8, 3), int)

        def __getitem__(self, box):
            is_read = np.zeros(X.shape, bool)
            is_read[box] = True
            self.reads += is_read.reshape(8, 25, 3, 4).any(axis=(1, 3))
            return X[box]

    stored = Chunked(X)
    assert_contract(HOST, anypca.fit(stored, 3).to(stored), X)
    assert (stored.reads == 1).all()


def test_wide_data_in_chunks_of_rows_is_not_read_by_columns(monkeypatch):
    x = planted(100, 50_000, [900, 600, 300, 100], dtype=np.float32)
    monkeypatch.setattr(_tuning, "PART_BYTES", x.nbytes // 20)
    stored = RowSlices(x)
    model = anypca.fit(stored, 2)
    np.testing.assert_allclose(model.explained_variance, [900**2, 600**2], rtol=1e-4)
    assert sum(stop - start for start, stop in stored.spans) < 12 * len(x)


def test_an_xarray_stays_in_its_file_and_is_matched_by_coordinates(tmp_path):
    coords = {"time": np.arange(200), "lat": [10, 20, 30], "lon": [1, 2, 3, 4]}
    field = xr.DataArray(X.reshape(200, 3, 4), coords, name="t")
    field.to_zarr(tmp_path / "t", encoding={"t": {"chunks": (30, 3, 2)}}, consolidated=False)
    stored = xr.open_zarr(tmp_path / "t", chunks=None, consolidated=False).t
    model = anypca.fit(stored, 3, feature_axis=("lat", "lon"))
    assert_contract(HOST, model, X)
    for x in (stored, stored.isel(lat=[2, 0, 1]), stored.transpose("lon", "time", "lat")):
        xr.testing.assert_allclose(model.transform(x), model.transform(field))
        assert not x.variable._in_memory


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_an_anndata_opened_from_disk(tmp_path, convert):
    anndata.AnnData(convert(SPARSE)).write_h5ad(tmp_path / "cells.h5ad")
    cells = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    model, scores = anypca.fit_transform(cells.X, 3)
    assert_contract(HOST, model, SPARSE)
    close(scores, model.transform(SPARSE))
    cells.file.close()


@pytest.mark.parametrize("kind", ["zarr", "csc"])
def test_what_needs_its_rows_in_memory_loads_them(store, kind):
    stored = store(kind, SPARSE)
    assert_contract(HOST, anypca.moments(stored).fit(3), SPARSE)
    close(anypca.fit_kernel(stored, 2).transform(stored), anypca.fit_kernel(SPARSE, 2).scores)


@pytest.mark.parametrize("cls", [PCA, IncrementalPCA, KernelPCA])
@pytest.mark.parametrize("kind", ["hdf5", "zarr", "netcdf", "csr"])
def test_estimators(store, kind, cls):
    x = np.tile(9 * SPARSE, 2).astype(np.int16)
    stored = store(kind, x)
    exact = decomposition.KernelPCA if cls is KernelPCA else decomposition.PCA
    ours, theirs = cls(3).fit(stored), exact(3).fit(x)
    close(ours.transform(stored), theirs.transform(x))
    if cls is IncrementalPCA:
        close(ours.partial_fit(stored).singular_values_, 2**0.5 * theirs.singular_values_)
    with pytest.raises(ValueError, match="has 24 features"):
        cls(3).fit(X).transform(stored)


def test_estimators_refuse_an_anndata_unread():
    with pytest.raises(TypeError, match=r"AnnData.*\.X"):
        PCA(2).fit(anndata.AnnData(X))


def test_a_frame_with_a_column_called_dtype_is_still_a_frame():
    frame = pd.DataFrame(X[:, :2], columns=["dtype", "size"])
    assert list(PCA(1).fit(frame).feature_names_in_) == ["dtype", "size"]


@pytest.mark.parametrize("kind", ["hdf5", "csr"])
def test_incremental_pca_of_wide_data(store, kind, monkeypatch):
    x = np.tile(SPARSE.T, 25)
    monkeypatch.setattr(_tuning, "PART_BYTES", x.nbytes // 3)
    stored = store(kind, x)
    ours = IncrementalPCA(3).fit(stored).partial_fit(stored)
    assert_contract(HOST, ours.model_, np.vstack([x, x]))
    close(ours.var_, x.var(0))


@pytest.mark.parametrize("shape", [(60_000, 100), (100, 60_000)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_the_array_is_never_whole_in_memory(tmp_path, monkeypatch, kind, shape):
    x = planted(*shape, [900, 600, 300], dtype=np.float32)
    monkeypatch.setattr(_tuning, "PART_BYTES", x.nbytes // 10)
    with h5py.File(tmp_path / "x.h5", "w") as file, threadpool_limits(1):
        if kind == "hdf5":
            stored = file.create_dataset("x", data=x)
        else:
            chunks = tuple(size // 10 for size in shape)
            stored = zarr.create_array(tmp_path / "x", data=x, chunks=chunks, compressors=None)
        tracemalloc.start()
        scores = PCA(2).fit_transform(stored)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    np.testing.assert_allclose(scores.std(axis=0, ddof=1, dtype=float), [900, 600], rtol=1e-4)
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("options", [{}, {"standardize": True, "center": np.ones(200)}])
def test_a_wide_file_is_read_twice(store, options, monkeypatch):
    x = np.random.default_rng(0).normal(size=(12, 200)) * np.arange(1, 201)
    stored, read = store("hdf5", x), h5py.Dataset.__getitem__
    sizes = []

    def counted(self, index):
        values = read(self, index)
        sizes.append(values.size)
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted)
    model = anypca.fit(stored, 3, **options)
    assert max(sizes) < x.size
    assert sum(sizes) == 2 * x.size
    assert_contract(HOST, model, x, **options)


def test_a_long_pass_shows_progress_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    anypca.fit(RowSlices(X), 2)
    assert not sys.stderr.getvalue()
    monkeypatch.setattr(progress, "_DELAY", 0)
    anypca.fit(RowSlices(X), 2)
    assert "0/4" in sys.stderr.getvalue()


def test_a_parquet_file_in_pieces(tmp_path):
    table = pa.table({f"c{i}": column for i, column in enumerate(X.T)})
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=70)
    model = anypca.fit_stream(pq.ParquetFile(tmp_path / "x.parquet").iter_batches(32), 3)
    assert_contract(HOST, model, X)
    assert list(model.feature_names) == table.column_names
