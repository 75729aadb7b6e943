"""Streams, memory maps, Dask and large kernels."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from sklearn.decomposition import IncrementalPCA

import anypca
from anypca.bench import Workload

STREAMS = {
    "stream": Workload("stream", (200_000, 512), 32),
    "ill-conditioned stream": Workload("stream", (200_000, 512), 32, decay=3),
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


@pytest.mark.parametrize(("rows", "landmarks"), [(50_000, None), (1_000_000, 500)])
def test_large_kernel(timed, prepare, rows, landmarks):
    workload, x, _ = prepare(Workload("kernel", (rows, 64), 10))
    name = f"{rows:,} rows, {landmarks or 'exact'}"
    figures = timed(
        "kernel", name, lambda: anypca.fit_kernel(x, workload.k, landmarks=landmarks), memory=True
    )
    assert figures["MB"] < 1000
