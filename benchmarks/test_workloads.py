"""The standard workloads beside their peers, and every solver on every backend."""

import pytest

from anypca.bench import WORKLOADS, Workload, _devices, _methods

RACES = [
    (name, library, method)
    for name, workload in WORKLOADS.items()
    for library in ("numpy", "torch")
    if library == "numpy" or workload.filled == 1
    for method in ["anypca", *_methods.peers(library, workload)]
]
SQUARE = Workload("square", (3000, 1000), 20)


@pytest.mark.parametrize(("name", "library", "method"), RACES)
def test_beside_the_peers(timed, prepare, name, library, method):
    workload, x, exact = prepare(WORKLOADS[name])
    methods = {"anypca": _methods.solver("auto", workload), **_methods.peers(library, workload)}
    if method not in methods:
        pytest.skip("this peer does not suit the shrunk shape")
    x = _devices.open_device(library).put(x, "float32")
    figures = timed(f"{name}, {library}", method, lambda: methods[method](x), exact())
    assert method != "anypca" or figures["error"] < 1e-4


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.parametrize("solver", ["auto", "covariance", "svd", "gram", "randomized"])
def test_solvers(timed, prepare, lib, solver):
    workload, x, exact = prepare(SQUARE)
    x, method = lib(x), _methods.solver(solver, workload)
    figures = timed(f"solvers, {lib.name} {lib.dtype.__name__}", solver, lambda: method(x), exact())
    assert figures["error"] < 1e-4
