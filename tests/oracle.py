"""An independent reference, and the accuracy contract checked against it."""

import hashlib
import pickle

import numpy as np

_known = {}  # Every backend and solver asks about the same data.


def centred(x, weights=None, center=True, standardize=False, ddof=1):
    """The exactly centred, scaled and weighted matrix, in float64."""
    x = np.asarray(x).astype(np.longdouble)
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, dtype=float)
    x, weights = x[weights > 0], weights[weights > 0, None]
    if center is True:
        x = x - x[0]
        x = x - (weights * x).sum(0) / weights.sum()
    elif center is not False:
        x = x - np.asarray(center)
    if standardize is True:
        scale = np.sqrt((weights * x**2).sum(0) / (weights.sum() - ddof))
        x = x / np.where(scale == 0, 1, scale)
    elif standardize is not False:
        x = x / np.asarray(standardize)
    return (x * np.sqrt(weights)).astype(np.float64)


def column_norms(x, weights=None, standardize=False, **options):
    """The norms of the columns once scaled and weighted, but not centred."""
    raw = centred(x, weights, center=False)
    if standardize is not False:
        plain, scaled = (
            centred(x, weights, standardize=s, **options) for s in (False, standardize)
        )
        sizes = abs(scaled).max(0)
        raw = raw / np.where(sizes == 0, 1, abs(plain).max(0) / np.where(sizes == 0, 1, sizes))
    unit = abs(raw).max(0) + 1e-300
    return unit * np.linalg.norm(raw / unit, axis=0)


def floors(components, norms, largest, rank, dtype):
    """The error that rounding may leave in the singular value of each component."""
    u = float(np.finfo(dtype).eps)
    own = np.clip(u * (abs(components) @ norms), 2.0**-52 * largest, u * largest)
    return 32 * max(1, np.sqrt(rank / 1000)) * own


def contract_error(values, components, x, dtype, tol=None, **options):
    """The worst error as a share of what the contract allows, so at most 1 passes."""
    matrix = centred(x, **options)
    unit = abs(matrix).max() or 1.0
    matrix, values, k = matrix / unit, values / unit, len(values)
    tol = tol or (1e-4 if dtype == np.float32 else 1e-8)
    key = hashlib.sha256(pickle.dumps((x, options))).digest()
    if key not in _known:
        _known[key] = np.linalg.svd(matrix, compute_uv=False), column_norms(x, **options)
    exact, norms = _known[key]
    exact = np.append(exact, np.zeros(k))[:k]
    floor = floors(components, norms / unit, exact[0], min(matrix.shape), dtype)
    errors = np.maximum(
        abs(values - exact), abs(np.linalg.norm(matrix @ components.T, axis=0) - exact)
    )
    shares = errors / np.maximum(tol / 2 * exact + floor, 1e-300)
    return np.max([shares.max(), abs(components @ components.T - np.eye(k)).max() / tol])


def assert_contract(lib, model, x, dtype=None, tol=None, **options):
    dtype = dtype or lib.dtype
    values, components = lib.read(model.singular_values, dtype), lib.read(model.components, dtype)
    assert contract_error(values, components, x, dtype, tol, **options) <= 1
    assert (np.diff(values) <= 0).all()


def reference(x, k=None, **options):
    """Variances, and components with the promised signs, for weights that sum to len(x)."""
    _, values, components = np.linalg.svd(centred(x, **options), full_matrices=False)
    return values[:k] ** 2 / (len(x) - 1), with_signs(components[:k])


def with_signs(rows):
    largest = np.take_along_axis(rows, abs(rows).argmax(-1)[..., None], -1)
    return rows * np.sign(largest)


def planted(n, d, values, seed=0, dtype=np.float64, mean=1.0):
    """Rows whose standard deviations along random directions are exactly `values`."""
    rng = np.random.default_rng(seed)
    left = rng.normal(size=(n, len(values)))
    left = np.linalg.qr(left - left.mean(0))[0] * np.sqrt(n - 1)
    right = np.linalg.qr(rng.normal(size=(d, len(values))))[0]
    return ((left * values) @ right.T + mean * rng.normal(size=d) / np.sqrt(d)).astype(dtype)


def everyday(n=200, d=12, seed=0):
    """float32 values, so that every precision is given exactly the same data."""
    return planted(
        n, d, 3 / np.sqrt(np.arange(1, min(n - 1, d) + 1)), seed, np.float32, mean=3
    ).astype(float)
