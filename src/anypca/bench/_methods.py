"""The ways to get a PCA that are timed: anypca's solvers, and other libraries' tuned well.

Each is a function from the data to its leading variances, and computes the components too.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace

import anypca
from anypca._backend import backend_of
from anypca._extras import require
from anypca.bench._workloads import Workload, kernel_gamma

Method = Callable[[Any], Any]


def solver(name: str, workload: Workload) -> Method:
    if workload.kernel:
        return lambda x: anypca.fit_kernel(x, workload.k).explained_variance
    stacked = len(workload.shape) > 2
    return lambda x: anypca.fit(x, workload.k, solver=name, stacked=stacked).explained_variance


def peers(library: str, workload: Workload, on_gpu: bool = False) -> dict[str, Method]:
    """The peers that take this library's arrays, less those that are hopeless for the shape."""
    *stack, n, d = workload.shape
    k, short = workload.k, min(n, d)
    has_covariance = d <= min(4 * n, 4096)
    has_svd = math.prod(workload.shape) * short <= (2e12 if on_gpu else 3e10) and (
        on_gpu or n < 10**6
    )
    is_few = 1 <= k <= short / 15 and short >= 256
    if library == "numpy":
        return _scikit_learn_peers(workload, has_covariance, is_few)
    if workload.kernel or workload.filled < 1:
        return {}
    found: dict[str, Method] = {}
    if has_covariance:
        found["cov + eigh"] = functools.partial(_covariance, k=k, wide=False)
        if workload.outliers:
            found["cov + float64 eigh"] = functools.partial(_covariance, k=k, wide=True)
    if has_svd:
        found["svd"] = functools.partial(_svd, k=k)
    if library == "jax":
        return {name: importlib.import_module("jax").jit(peer) for name, peer in found.items()}
    if library == "torch" and is_few:
        for q, rounds in (
            [(16, 4)] if stack else [(2 * int(k), 5), (2 * int(k), 6), (3 * int(k), 4)]
        ):
            found[f"pca_lowrank q={q} niter={rounds}"] = functools.partial(
                _lowrank, k=k, q=q, niter=rounds
            )
    if on_gpu and not stack:
        found["sklearn array API"] = functools.partial(_array_api, k=k)
    return found


def dearer_peers(library: str, workload: Workload) -> dict[str, Method]:
    """Peers to try, cheapest first, where none of the usual ones is accurate."""
    k = workload.k
    if workload.kernel or workload.filled < 1:
        return {}
    if library == "numpy":
        product = functools.partial(_pca, "sklearn", k=k, svd_solver="covariance_eigh")
        svd = functools.partial(_pca, "sklearn", k=k, svd_solver="full")
    else:
        product = functools.partial(_covariance, k=k, wide=False)
        svd = functools.partial(_svd, k=k)
    found = {"float64 cov + eigh": product, "float64 svd": svd}
    if workload.shape[-1] > workload.shape[-2]:
        del found["float64 cov + eigh"]
    return {name: _in_float64(peer, library) for name, peer in found.items()}


def _in_float64(peer: Method, library: str) -> Method:
    def widened(x: Any) -> Any:
        xp = array_namespace(x)
        return peer(xp.astype(x, xp.float64))

    if library != "jax":
        return widened
    jax = importlib.import_module("jax")
    compiled = jax.jit(widened)

    def with_x64(x: Any) -> Any:
        with jax.enable_x64(True):
            return compiled(x)

    return with_x64


def _scikit_learn_peers(
    workload: Workload, has_covariance: bool, is_few: bool
) -> dict[str, Method]:
    k, is_dense = workload.k, workload.filled == 1
    if workload.kernel:
        return {"sklearn arpack": functools.partial(_kernel_pca, k=k)}
    options: dict[str, dict[str, Any]] = {"default": {}}
    if has_covariance and is_dense:
        options["covariance_eigh"] = {"svd_solver": "covariance_eigh"}
    if is_few and is_dense and min(workload.shape[-2:]) >= 2000:
        options["arpack"] = {"svd_solver": "arpack"}
        options["randomized, tuned"] = {
            "svd_solver": "randomized",
            "n_oversamples": k,
            "iterated_power": 6,
        }
    found: dict[str, Method] = {
        f"sklearn {name}": functools.partial(_pca, "sklearn", k=k, **more)
        for name, more in options.items()
    }
    if has_covariance and is_dense and importlib.util.find_spec("sklearnex"):
        found["sklearn-intelex"] = functools.partial(_pca, "sklearnex", k=k)
    return found


def _pca(package: str, x: Any, k: float, **options: Any) -> Any:
    estimator = require(f"{package}.decomposition", "bench").PCA(k, random_state=0, **options)
    if x.ndim == 2:
        return estimator.fit(x).explained_variance_
    return backend_of(x).xp.stack([estimator.fit(problem).explained_variance_ for problem in x])


def _kernel_pca(x: Any, k: float) -> Any:
    options = {
        "kernel": "rbf",
        "gamma": kernel_gamma(x),
        "eigen_solver": "arpack",
        "random_state": 0,
    }
    return require("sklearn.decomposition", "bench").KernelPCA(k, **options).fit(x).eigenvalues_ / (
        len(x) - 1
    )


def _array_api(x: Any, k: float) -> Any:
    with require("sklearn", "bench").config_context(array_api_dispatch=True):
        return _pca("sklearn", _at_least_float32(x), k, power_iteration_normalizer="QR")


def _at_least_float32(x: Any) -> Any:
    ops = backend_of(x)
    return ops.cast(x, ops.precision(x.dtype))


def _centred(x: Any) -> Any:
    x = _at_least_float32(x)
    return x - backend_of(x).xp.mean(x, axis=-2, keepdims=True)


def _leading(variances: Any, k: float) -> Any:
    return variances[..., : int(k)] if k >= 1 else variances


def _covariance(x: Any, k: float, wide: bool) -> Any:
    ops, centred = backend_of(x), _centred(x)
    covariance = centred.mT @ centred / (x.shape[-2] - 1)
    values, vectors = ops.xp.linalg.eigh(ops.cast(covariance, ops.wide) if wide else covariance)
    return _leading(ops.xp.flip(values + 0 * vectors[..., 0, :], axis=-1), k)


def _svd(x: Any, k: float) -> Any:
    _, values, vectors = backend_of(x).xp.linalg.svd(_centred(x), full_matrices=False)
    # Using the vectors keeps a compiler from skipping them.
    return _leading((values + 0 * vectors[..., 0]) ** 2 / (x.shape[-2] - 1), k)


def _lowrank(x: Any, k: float, q: int, niter: int) -> Any:
    torch = importlib.import_module("torch")
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        torch.manual_seed(0)
        values = torch.pca_lowrank(_at_least_float32(x), q, niter=niter)[1]
    return _leading(values**2 / (x.shape[-2] - 1), k)
