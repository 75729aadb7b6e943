"""The ways to get a PCA that are timed: anypca's solvers, and other libraries' tuned well.

Each is a function from the data to its leading variances, and computes the components too.
"""

import dataclasses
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

# Each route, and the costs in a backend's profile that turn it off.
ROUTES: dict[str, dict[str, Any]] = {
    "half-precision products": {"half_scatter_cost": math.inf},
    "top-k solve": {"filter_step_cost": math.inf},
    "unshifted first pass": {"unshifted_entries": math.inf},
    "float32 eigh": {"largest_float64_eigh": math.inf},
}
# Past these sizes a product with `eigh`, or an SVD, is tried only if nothing else is accurate.
_LARGEST_EIGH, _LARGEST_EIGH_ON_GPU = 4096, 8192
_SMALL_SVD_WORK = 1e8  # n·d·min(n, d)
# Iteration has a chance where the short side is at least this, and this many times k.
_SHORTEST_ITERATED, _SIZE_PER_COMPONENT = 256, 15
_SHORTEST_ITERATED_BY_SKLEARN = 2000


def solver(name: str, workload: Workload) -> Method:
    if workload.kernel:
        return lambda x: anypca.fit_kernel(x, workload.k).explained_variance
    stacked = len(workload.shape) > 2
    return lambda x: anypca.fit(x, workload.k, solver=name, stacked=stacked).explained_variance


def without(route: str, method: Method) -> Method:
    """One of anypca's methods, with a route turned off."""

    def call(x: Any) -> Any:
        ops = backend_of(x)
        usual, ops.profile = ops.profile, dataclasses.replace(ops.profile, **ROUTES[route])
        try:
            return method(x)
        finally:
            ops.profile = usual

    return call


def peers(library: str, workload: Workload, on_gpu: bool = False) -> dict[str, Method]:
    """The peers that take this library's arrays, less those that are hopeless for the shape."""
    *stack, n, d = workload.shape
    k, short = workload.k, min(n, d)
    is_few = 1 <= k <= short / _SIZE_PER_COMPONENT and short >= _SHORTEST_ITERATED
    if library == "numpy":
        return _scikit_learn_peers(workload, d <= min(4 * n, _LARGEST_EIGH), is_few)
    if workload.kernel or workload.filled < 1:
        return {}
    found = {}
    if _eigh_is_cheap(workload, on_gpu):
        name, product = _product_for(workload)
        found[f"{name} + eigh"] = _prepared(product, library)
    if math.prod(workload.shape) * short <= _SMALL_SVD_WORK:
        found["svd"] = _prepared(functools.partial(_svd, k=k), library)
    if library == "torch" and is_few:
        settings = [(16, 4)] if stack else [(2 * int(k), 5), (2 * int(k), 6), (3 * int(k), 4)]
        for q, rounds in settings:
            lowrank = functools.partial(_lowrank, k=k, q=q, niter=rounds)
            found[f"pca_lowrank q={q} niter={rounds}"] = lowrank
    if on_gpu and not stack:
        found["sklearn array API"] = functools.partial(_array_api, k=k)
    return found


def careful_products(library: str, workload: Workload, on_gpu: bool) -> dict[str, Method]:
    """Peers to try, cheapest first, until a product with `eigh` is accurate."""
    if not _eigh_is_cheap(workload, on_gpu):
        return {}
    return _products(library, workload)


def last_resorts(library: str, workload: Workload) -> dict[str, Method]:
    """Peers to try, cheapest first, until any peer is accurate. A float64 SVD always is."""
    if workload.kernel or workload.filled < 1:
        return {}
    svd = functools.partial(_svd, k=workload.k)
    if library == "numpy":
        svd = functools.partial(_pca, "sklearn", k=workload.k, svd_solver="full")
    return _products(library, workload) | {
        "svd": _prepared(svd, library),
        "float64 svd": _prepared(_in_float64(svd), library, needs_float64=True),
    }


def _eigh_is_cheap(workload: Workload, on_gpu: bool) -> bool:
    return min(workload.shape[-2:]) <= (_LARGEST_EIGH_ON_GPU if on_gpu else _LARGEST_EIGH)


def _product_for(workload: Workload) -> tuple[str, Callable[..., Any]]:
    n, d = workload.shape[-2:]
    if d > n:
        return "gram", functools.partial(_gram, k=workload.k)
    return "cov", functools.partial(_covariance, k=workload.k)


def _products(library: str, workload: Workload) -> dict[str, Method]:
    if workload.kernel or workload.filled < 1:
        return {}
    name, product = _product_for(workload)
    mixed, double = functools.partial(product, float64_eigh=True), _in_float64(product)
    found = {
        f"{name} + eigh": _prepared(product, library),
        f"{name} + float64 eigh": _prepared(mixed, library, needs_float64=True),
        f"float64 {name} + eigh": _prepared(double, library, needs_float64=True),
    }
    if library == "numpy" and name == "cov":  # scikit-learn's makes no centred copy.
        theirs = functools.partial(_pca, "sklearn", k=workload.k, svd_solver="covariance_eigh")
        found["float64 cov + eigh"] = _in_float64(theirs)
    return found


def _in_float64(peer: Method) -> Method:
    def widened(x: Any) -> Any:
        xp = array_namespace(x)
        return peer(xp.astype(x, xp.float64))

    return widened


def _prepared(peer: Method, library: str, needs_float64: bool = False) -> Method:
    """JAX's peers are compiled, with TF32 off."""
    if library != "jax":
        return peer
    jax = importlib.import_module("jax")
    compiled = jax.jit(peer)

    def call(x: Any) -> Any:
        has_float64 = needs_float64 or jax.config.jax_enable_x64
        with jax.enable_x64(has_float64), jax.default_matmul_precision("highest"):
            return compiled(x)

    return call


def _scikit_learn_peers(
    workload: Workload, has_covariance: bool, is_few: bool
) -> dict[str, Method]:
    k, is_dense = workload.k, workload.filled == 1
    if workload.kernel:
        return {"sklearn arpack": functools.partial(_kernel_pca, k=k)}
    options: dict[str, dict[str, Any]] = {"default": {}}
    if has_covariance and is_dense:
        options["covariance_eigh"] = {"svd_solver": "covariance_eigh"}
    if is_few and is_dense and min(workload.shape[-2:]) >= _SHORTEST_ITERATED_BY_SKLEARN:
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


def _eigh(product: Any, in_float64: bool) -> tuple[Any, Any]:
    """Descending values, and vectors as rows."""
    xp = array_namespace(product)
    values, vectors = xp.linalg.eigh(xp.astype(product, xp.float64) if in_float64 else product)
    return xp.flip(values, axis=-1), xp.flip(vectors, axis=-1).mT


def _covariance(x: Any, k: float, float64_eigh: bool = False) -> Any:
    centred = _centred(x)
    values, vectors = _eigh(centred.mT @ centred, float64_eigh)
    # Using the vectors keeps a compiler from skipping them.
    return _leading(values + 0 * vectors[..., 0], k) / (x.shape[-2] - 1)


def _gram(x: Any, k: float, float64_eigh: bool = False) -> Any:
    xp, centred = array_namespace(x), _centred(x)
    values, left = _eigh(centred @ centred.mT, float64_eigh)
    values = _leading(values, k)
    directions = xp.astype(left[..., : values.shape[-1], :], centred.dtype) @ centred
    return (values + 0 * xp.sum(directions, axis=-1)) / (x.shape[-2] - 1)


def _svd(x: Any, k: float) -> Any:
    _, values, vectors = backend_of(x).xp.linalg.svd(_centred(x), full_matrices=False)
    return _leading((values + 0 * vectors[..., 0]) ** 2 / (x.shape[-2] - 1), k)


def _lowrank(x: Any, k: float, q: int, niter: int) -> Any:
    torch = importlib.import_module("torch")
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        torch.manual_seed(0)
        values = torch.pca_lowrank(_at_least_float32(x), q, niter=niter)[1]
    return _leading(values**2 / (x.shape[-2] - 1), k)
