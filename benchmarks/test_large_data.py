"""Streams, memory maps, files, Dask and large kernels."""

import shutil
import subprocess
import sys

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from sklearn.decomposition import IncrementalPCA

import anypca
from anypca import _tuning
from anypca.bench import Workload

STREAMS = {
    "stream": Workload("stream", (200_000, 512), 32),
    "ill-conditioned stream": Workload("stream", (200_000, 512), 32, decay=3),
}
ON_DISK = {
    "tall": Workload("tall", (250_000, 512), 32),
    "wide": Workload("wide", (1000, 125_000), 16),
}


def batches(x):
    return iter(np.split(x, range(4096, len(x), 4096)))


def incremental(x, k):
    return IncrementalPCA(k, batch_size=4096).fit(x).explained_variance_


WAYS = {
    "in memory": lambda x, k: anypca.fit(x, k).explained_variance,
    "fit_stream": lambda x, k: anypca.fit_stream(batches(x), k).explained_variance,
    "added moments": lambda x, k: sum(map(anypca.moments, batches(x))).fit(k).explained_variance,
    "IncrementalPCA": incremental,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stream", STREAMS)
def test_stream(timed, prepare, stream, way):
    workload, x, exact = prepare(STREAMS[stream])
    timed(stream, way, lambda: WAYS[way](x, workload.k), exact())


@pytest.mark.parametrize("way", ["anypca", "dask-ml"])
def test_dask(timed, prepare, way):
    workload, x, exact = prepare(STREAMS["stream"])
    x, k = da.from_array(x, (20_000, -1)).persist(), workload.k
    if way == "anypca":
        timed("dask", way, lambda: anypca.fit(x, k).explained_variance, exact())
    else:
        pca = pytest.importorskip("dask_ml.decomposition").PCA(k, random_state=0)
        timed("dask", way, lambda: pca.fit(x).explained_variance_, exact())


@pytest.mark.parametrize("way", ["in memory", "fit_stream"])
@pytest.mark.parametrize("rows", [200_000, 2_000_000])
def test_ten_times_the_rows(timed, prepare, rows, way):
    workload, x, exact = prepare(Workload("long", (rows, 128), 16))
    timed(
        f"scaling, {way}", f"{rows:,} rows", lambda: WAYS[way](x, workload.k), exact(), memory=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the cap counts private memory only on Linux")
def test_a_memory_map_under_a_cap(timed, small, tmp_path):
    rows, cap = 20_000 if small else 1_200_000, 500 * 2**20
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (rows, 512))
    x.reshape(-1, 10_000, 512)[:] = Workload("piece", (10_000, 512), 32).make()
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({cap}, {cap}))
import anypca, numpy
anypca.fit(numpy.load({str(tmp_path / "x.npy")!r}, mmap_mode="r"), 32)
"""
    name = f"{x.nbytes / 1e6:,.0f} MB, cap {cap / 1e6:.0f} MB"
    timed("memory map", name, lambda: subprocess.run([sys.executable, "-c", code], check=True))
    (tmp_path / "x.npy").unlink()


@pytest.fixture(params=["HDF5", "Zarr"])
def store(request, tmp_path):
    """The format's name, and a function that writes an array with the library's defaults."""
    if request.param == "Zarr":
        yield request.param, lambda x: zarr.create_array(tmp_path / "x.zarr", data=x)
    else:
        with h5py.File(tmp_path / "x.h5", "w") as file:
            yield request.param, lambda x: file.create_dataset("x", data=x)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("layout", ON_DISK)
@pytest.mark.parametrize("way", ["in blocks", "read, then fit"])
def test_an_array_on_disk(timed, prepare, small, monkeypatch, store, layout, way):
    workload, x, exact = prepare(ON_DISK[layout])
    if small:  # It would otherwise be read whole.
        monkeypatch.setattr(_tuning, "PART_BYTES", x.nbytes // 4)
    name, write = store
    stored = write(x)

    def variances():
        rows = stored if way == "in blocks" else stored[:]
        return anypca.fit(rows, workload.k).explained_variance

    timed(f"{name}, {layout}", way, variances, exact())


@pytest.mark.parametrize(("rows", "landmarks"), [(50_000, None), (1_000_000, 500)])
def test_large_kernel(timed, prepare, rows, landmarks):
    workload, x, _ = prepare(Workload("kernel", (rows, 64), 10))
    name = f"{rows:,} rows, {landmarks or 'exact'}"
    figures = timed(
        "kernel", name, lambda: anypca.fit_kernel(x, workload.k, landmarks=landmarks), memory=True
    )
    assert figures["MB"] < 1000
