"""Dask arrays, on threads and on a real cluster."""

import os
import threading
import tracemalloc

import backends
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hard_inputs import HARD
from oracle import assert_contract, everyday
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, svds

import anypca

X = everyday()
SPARSE = np.where(np.quantile(X, 0.7) < X, X, 0)
HOST = backends.load("numpy", np.float64)


@pytest.mark.parametrize("solver", ["auto", "covariance", "svd", "gram", "randomized"])
@pytest.mark.parametrize("chunks", [(30, -1), (-1, 5), (70, 5)])
@pytest.mark.parametrize("x", [X, X.T], ids=["tall", "wide"])
def test_any_chunks_and_solver(x, chunks, solver):
    weights = np.arange(len(x)) % 3.0
    weights[: len(x) // 4] = 0
    options = {"weights": weights, "standardize": True}
    model = anypca.fit(da.from_array(x, chunks), 3, solver=solver, **options)
    assert_contract(HOST, model, x, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", HARD)
def test_hard_inputs(case, dtype):
    x, k = HARD[case](dtype)
    model = anypca.fit(da.from_array(x, [-(-size // 3) for size in x.shape]), k)
    assert_contract(HOST, model, x, dtype)


def counted(x, chunks):
    reads, lock = [], threading.Lock()

    def read(chunk):
        with lock:
            reads.append(chunk.shape)
        return chunk

    return da.from_array(x, chunks).map_blocks(read, meta=x[:0]), reads


def test_tall_data_is_read_once_and_transform_is_lazy():
    x, reads = counted(X, (50, 6))
    model = anypca.fit(x, 4)
    assert len(reads) == x.npartitions
    scores = model.transform(x)
    points = model.inverse_transform(scores)
    assert len(reads) == x.npartitions
    np.testing.assert_allclose(scores.compute(), model.transform(X), atol=1e-12)
    np.testing.assert_allclose(points.compute(), model.inverse_transform(model.transform(X)))


def test_feature_axis_and_unknown_chunk_sizes():
    images = da.from_array(X.reshape(10, 20, 12).swapaxes(1, 2), (3, 6, 7))
    model = anypca.fit(images, 4, feature_axis=1)
    assert_contract(HOST, model, X)
    assert model.transform(images).compute().shape == (10, 4, 20)
    x = da.from_array(X, (10, -1))
    assert_contract(
        HOST, anypca.fit(x[x[:, 0] > X[:, 0].mean() + 1], 4), X[X[:, 0] > X[:, 0].mean() + 1]
    )


@pytest.mark.parametrize("solver", ["auto", "svd"])
def test_nan_is_located_in_the_whole_array(solver):
    x = X.copy()
    x[[117, 190], [8, 2]] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 117, column 8"):
        anypca.fit(da.from_array(x, (50, 6)), 2, solver=solver)


@pytest.mark.parametrize(("shape", "chunks"), [((200, 12), (50, 6)), ((10, 20, 12), (3, 6, 7))])
def test_nan_is_located_by_transform(shape, chunks):
    x = X.copy()
    x[117, 8] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 117, column 8"):
        anypca.fit(X, 2).transform(da.from_array(x.reshape(shape), chunks)).compute()


def with_sparse_chunks(x, chunks, kind=sparse.csr_matrix):
    return da.from_array(x, chunks).map_blocks(kind, meta=kind((0, 0), dtype=x.dtype))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array])
@pytest.mark.parametrize("chunks", [(70, -1), (70, 70), (5, 70)])
def test_sparse_chunks(chunks, kind):
    for x in (SPARSE, SPARSE.T):
        lazy = with_sparse_chunks(x, chunks, kind)
        options = {"weights": np.arange(len(x)) % 3.0, "standardize": True}
        model = anypca.fit(lazy, 3, **options)
        assert_contract(HOST, model, x, **options)
        np.testing.assert_allclose(model.transform(lazy).compute(), model.transform(x), atol=1e-12)
        assert_contract(HOST, anypca.fit(lazy, 3, feature_axis=0), x.T)


def test_nan_is_located_in_sparse_chunks():
    x = SPARSE.copy()
    x[117, 8] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*row 117, column 8"):
        anypca.fit(with_sparse_chunks(x, (50, -1)), 2)


def local_cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    return LocalCluster(n_workers=2, threads_per_worker=1, **options)


def test_sparse_chunks_stay_sparse_on_a_cluster():
    n, d, rng = 20_000, 18_000, np.random.default_rng(0)
    gains = np.r_[300, 200, 100, np.ones(d - 3)]
    x = sparse.csr_matrix(sparse.random_array((n, d), density=5e-4, rng=rng) * gains)
    lazy = da.from_array(x, (n // 4, -1), asarray=False, meta=sparse.csr_matrix((0, 0)))
    with local_cluster() as cluster, Client(cluster) as client:
        lazy = lazy.persist()
        client.run(tracemalloc.start)
        model, scores = anypca.fit_transform(lazy, 3)
        scores = scores.compute()
        peaks = [peak for _, peak in client.run(tracemalloc.get_traced_memory).values()]
    dense_chunk = 8 * d * n // 4
    assert max(peaks) < dense_chunk / 10
    mean = np.asarray(x.mean(axis=0)).ravel()
    centred = aslinearoperator(x) - aslinearoperator(np.ones((n, 1))) @ aslinearoperator(mean[None])
    exact = svds(centred, 3, return_singular_vectors=False, rng=0)
    np.testing.assert_allclose(model.singular_values, np.sort(exact)[::-1], rtol=1e-8)
    np.testing.assert_allclose(scores, centred @ model.components.T, atol=1e-9)


def test_a_fit_on_a_cluster_survives_the_loss_of_a_worker(tmp_path):
    marker = tmp_path / "died"

    def die_once(chunk, block_id):
        if block_id[0] == 6 and not marker.exists():
            marker.touch()
            os._exit(1)
        return chunk

    with local_cluster() as cluster, Client(cluster):
        x = da.from_array(X, (20, -1)).map_blocks(die_once, meta=X[:0])
        assert_contract(HOST, anypca.fit(x, 4), X)
        assert marker.exists()
        model = anypca.fit(x.T, 4)
        assert_contract(HOST, model, X.T)
        np.testing.assert_allclose(model.transform(x.T).compute(), model.transform(X.T), atol=1e-12)
