"""The exact answer, found in float64 without anypca, and the contract that judges each method."""

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from anypca._backend import backend_of

_BLOCK_ENTRIES = 2**24
_SINGLE, _DOUBLE = 2.0**-23, 2.0**-52
# The contract: its tolerance for each epsilon, and a floor of so many roundings.
_TOLERANCES = {_SINGLE: 1e-4, _DOUBLE: 1e-8}
_FLOOR_ROUNDINGS = 32
_FLOOR_GROWS_FROM = 1000
# A float64 product serves as the reference where its rounding is this far inside the tolerance.
_MARGIN = 100
# The error column leaves out variances below this share of the largest.
_SMALLEST_SHOWN = 1e-10


@dataclasses.dataclass(frozen=True)
class Reference:
    """The leading variances, and the size of the columns that each direction draws on."""

    variances: np.ndarray  # (..., k)
    reach: np.ndarray  # (..., k): Σᵢ |vᵢⱼ|·‖xᵢ‖, in the units of a standard deviation.
    rank: int
    # Directions past this many lie in constant columns. Any method could drop those beforehand.
    varying_columns: Any = math.inf  # (..., 1)

    def accepts(self, variances: np.ndarray, dtype: str) -> bool:
        """Whether these variances, from data of this dtype, meet the contract."""
        count = min(variances.shape[-1], self.variances.shape[-1])
        found = np.sqrt(variances[..., :count].clip(0), dtype=np.float64)
        exact = np.sqrt(self.variances[..., :count].clip(0))
        epsilon, largest = _epsilon(dtype), exact[..., :1]
        rounding = np.clip(epsilon * self.reach[..., :count], _DOUBLE * largest, epsilon * largest)
        floor = _FLOOR_ROUNDINGS * max(1, math.sqrt(self.rank / _FLOOR_GROWS_FROM)) * rounding
        is_close = abs(found - exact) <= _TOLERANCES[epsilon] / 2 * exact + floor
        return bool(np.all(is_close | (np.arange(count) >= self.varying_columns)))


def worst_error(variances: np.ndarray, exact: np.ndarray) -> float:
    """The largest relative error, among variances that are not next to nothing."""
    count = min(variances.shape[-1], exact.shape[-1])
    variances, exact = variances[..., :count], exact[..., :count]
    shown = exact > _SMALLEST_SHOWN * exact[..., :1]
    return float(np.max(abs(variances - exact)[shown] / exact[shown], initial=0))


def dense_reference(x: Any, k: float, dtype: str) -> Reference:
    """The reference for (..., n, d) data, computed by its own library on its own device."""
    xp, to_numpy, (n, d) = array_namespace(x), backend_of(x).to_numpy, x.shape[-2:]
    sums = _sum(xp.sum(block, axis=-2, keepdims=True) for block in _blocks(x))
    squares = _sum(xp.sum(block**2, axis=-2, keepdims=True) for block in _blocks(x))
    mean = sums / n
    if d > n:
        values, directions = _by_gram(xp.astype(x, xp.float64) - mean, k)
    else:
        scatter = _sum(block.mT @ block for block in (rows - mean for rows in _blocks(x)))
        values, directions = _leading_eigenpairs(scatter, k)
    resolved = _MARGIN * _DOUBLE / _TOLERANCES[_epsilon(dtype)] * values[..., :1]
    if np.any(values <= resolved):
        values, directions = _by_svd(xp.astype(x, xp.float64) - mean, values.shape[-1])
    reach = to_numpy(xp.sum(abs(directions) * xp.sqrt(squares), axis=-1))
    varying = to_numpy(xp.max(x, axis=-2) > xp.min(x, axis=-2)).sum(axis=-1, keepdims=True)
    return Reference(values / (n - 1), reach / math.sqrt(n - 1), min(n, d), varying)


def _epsilon(dtype: str) -> float:
    return _DOUBLE if dtype == "float64" else _SINGLE


def _sum(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def _blocks(x: Any) -> Any:
    xp, n = array_namespace(x), x.shape[-2]
    rows = math.ceil(n * _BLOCK_ENTRIES / math.prod(x.shape))
    return (xp.astype(x[..., start : start + rows, :], xp.float64) for start in range(0, n, rows))


def _leading_eigenpairs(matrix: Any, k: float) -> tuple[np.ndarray, Any]:
    """Descending values on the host, and their vectors as rows. `k` may be a fraction."""
    xp = array_namespace(matrix)
    ascending, vectors = xp.linalg.eigh(matrix)
    values, count = backend_of(matrix).to_numpy(ascending)[..., ::-1], int(k)
    if k < 1:
        count = int(np.searchsorted(values.cumsum(), k * values.sum())) + 1
    return values[..., :count], xp.flip(vectors[..., -count:], axis=-1).mT


def _by_gram(centred: Any, k: float) -> tuple[np.ndarray, Any]:
    xp = array_namespace(centred)
    values, left = _leading_eigenpairs(centred @ centred.mT, k)
    directions = left @ centred
    lengths = xp.linalg.vector_norm(directions, axis=-1, keepdims=True)
    return values, directions / xp.where(lengths == 0, 1.0, lengths)


def _by_svd(centred: Any, count: int) -> tuple[np.ndarray, Any]:
    _, roots, directions = array_namespace(centred).linalg.svd(centred, full_matrices=False)
    return backend_of(roots).to_numpy(roots)[..., :count] ** 2, directions[..., :count, :]
