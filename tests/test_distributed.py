"""Several processes with torch.distributed, and several devices with JAX."""

import os
import pickle

import backends
import numpy as np
import pytest
from oracle import assert_contract, everyday

import anypca

X = everyday()
COLLINEAR = np.column_stack([X[:, :11], X[:, 0] + 1e-10 * X[:, 11]])


def run_rank(rank, folder):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    x = torch.tensor(np.split(X, [0, 70])[rank])  # The first rank has no rows.
    whitening = anypca.torch.BatchWhitening(12, momentum=None, distributed=True).double()
    grouped = anypca.torch.BatchWhitening(12, momentum=None, group_size=4, distributed=True)
    batch = torch.tensor(np.split(X, [50, 120])[rank])
    overflowed = batch * (np.inf if rank == 1 else 2)
    for layer in (whitening, grouped.double()):
        layer(batch)
        assert layer(overflowed).isnan().any() == (rank == 1)
        with pytest.raises(ValueError, match="a batch has 1"):
            layer(batch[: 1 + rank])
        assert layer.num_batches_tracked == 1
    with pytest.raises(ValueError, match="rank 1"):
        anypca.torch.PCA(12, 4).fit(overflowed, distributed=True)
    with pytest.raises(ValueError, match="only with distributed=True"):
        anypca.torch.BatchWhitening(12, group=dist.group.WORLD)
    collinear = anypca.torch.BatchWhitening(12, 0, None, distributed=True).double()
    collinear(torch.tensor(np.split(COLLINEAR, [5, 120])[rank]))
    results = {
        "white": collinear.eval()(torch.tensor(COLLINEAR)).detach(),
        "model": anypca.torch.all_reduce(anypca.moments(x)).fit(4),
        "layer": anypca.torch.PCA(12, 4).fit(x.split(9), distributed=True).components,
        "covariance": whitening.running_covariance,
        "mean": grouped.running_mean,
        "groups": grouped.running_covariance,
    }
    try:
        anypca.torch.all_reduce(anypca.moments(X[:, : 12 - rank]))
    except ValueError as error:
        results["error"] = str(error)
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort a process that is shutting down.


def test_every_rank_gets_the_same_fit(tmp_path):
    import torch

    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=3)
    ranks = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(3)]
    lib = backends.load("torch", np.float64)
    for results in ranks:
        assert_contract(lib, results["model"], X)
        assert torch.equal(results["model"].components, ranks[0]["model"].components)
        lib.assert_close(results["layer"], anypca.fit(X, 4).components)
        lib.assert_close(results["covariance"], np.cov(X.T))
        lib.assert_close(results["mean"], X.mean(0))
        lib.assert_close(results["groups"], [np.cov(run) for run in np.split(X.T, 3)])
        np.testing.assert_allclose(np.cov(results["white"].numpy().T), np.eye(12), atol=1e-4)
        assert "11 features" in results["error"]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_jax_rows_are_not_gathered(axis_type, solver):
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    x = everyday(140_000, 40).astype(np.float32)
    mesh = jax.make_mesh((2,), ("rows",), (AxisType[axis_type],), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    model, scores = anypca.fit_transform(sharded, 4, solver=solver)
    np.testing.assert_allclose(model.singular_values, anypca.fit(x, 4).singular_values, rtol=5e-5)
    np.testing.assert_allclose(scores, model.transform(x), atol=1e-4)
    assert scores.sharding.shard_shape(scores.shape) == (70_000, 4)
    program = jax.jit(lambda x: anypca.fit(x, 4, solver=solver)).lower(sharded).compile().as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program


def test_jax_arrays_from_another_device_are_moved():
    import jax

    lib, elsewhere = backends.load("jax"), jax.devices("cpu")[0]
    first, second = lib(X[:100]), jax.device_put(X[100:].astype(np.float32), elsewhere)
    assert_contract(lib, (anypca.moments(first) + anypca.moments(second)).fit(4), X)
    assert_contract(lib, anypca.fit_stream([first, second], 4), X)
    model = anypca.fit(first, 4, weights=abs(second[:, 0]), center=second[0])
    assert_contract(lib, model, X[:100], weights=abs(X[100:, 0]), center=X[100])
