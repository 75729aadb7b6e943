"""Data to time, and its exact variances."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, Self

import numpy as np

from anypca._extras import require

_BLOCK = 2**22
_JITTER = 0.25

# The contract's float32 tolerance, and its floor: so many roundings, and more above this rank.
_TOLERANCE, _FLOOR_ROUNDINGS, _FLOOR_RANK = 1e-4, 32, 1000


@dataclasses.dataclass(frozen=True)
class Workload:
    """Unless `data` is given, the j-th variance falls as 1/j^decay in a rotated basis, and the
    mean is about as large as the spread."""

    name: str
    shape: tuple[int, ...]
    k: int | float
    decay: float = 1.0
    outliers: int = 0  # Columns made 100 times as large.
    filled: float = 1.0  # Below 1 the data is sparse.
    kernel: bool = False  # Whether to fit an rbf kernel.
    data: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def from_file(cls, path: str | Path, k: int | float) -> Self:
        try:
            data = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise ValueError(f"cannot read {path} as a .npy file of numbers: {error}") from None
        if data.ndim != 2 or data.dtype.kind not in "biuf":
            raise ValueError(
                f"{path} holds {data.dtype} of shape {data.shape}; want real numbers, (n, d)"
            )
        return cls(Path(path).stem, data.shape, k, data=data)

    def shrunk(self) -> Self:
        """A workload of the same kind that takes no time, to check that a benchmark runs."""
        *stack, n, d = self.shape
        shape = (*[3] * len(stack), min(n, 150 if n < d else 600), min(d, 600 if n < d else 40))
        return dataclasses.replace(self, shape=shape, k=min(self.k, 5))

    def jittered(self, seed: int) -> Self:
        """A workload of the same kind, with each size and the count moved by up to a quarter."""
        rng = np.random.default_rng([seed, *self.shape])

        def moved(size: float) -> int:
            return max(1, round(size * rng.uniform(1 - _JITTER, 1 + _JITTER)))

        shape, k = tuple(map(moved, self.shape)), self.k
        if k >= 1:
            k = min(moved(k), shape[-2] - 1, shape[-1])
        return dataclasses.replace(self, shape=shape, k=k)

    def make(self, dtype: str = "float32") -> Any:
        if self.data is not None:
            return np.array(self.data, dtype=dtype, order="C")
        rng, (n, d) = np.random.default_rng(0), self.shape[-2:]
        if self.filled < 1:
            x = require("scipy.sparse", "bench").random_array(
                (n, d), density=self.filled, format="csr", dtype=dtype, rng=rng
            )
            x.data *= ((1 + x.indices) ** (-self.decay / 2)).astype(dtype)
            return x
        deviations = rng.permutation(np.arange(1, d + 1) ** (-self.decay / 2)).astype(np.float32)
        signs, mean = rng.choice([-1, 1], d), rng.normal(size=d) * np.sqrt(np.mean(deviations**2))
        signs[: self.outliers] *= 100
        x = np.empty((math.prod(self.shape[:-1]), d), dtype)
        for block in np.array_split(x, math.ceil(x.size / _BLOCK)):
            # Hartley's transform is a rotation that needs no d×d matrix.
            waves = np.fft.fft(
                rng.standard_normal(block.shape, np.float32) * deviations, norm="ortho"
            )
            block[:] = (waves.real - waves.imag + mean) * signs
        return x.reshape(self.shape)

    def exact_variances(self, x: Any) -> np.ndarray:
        """The leading variances of `x`, by NumPy and SciPy in float64."""
        if self.kernel or self.filled < 1:
            return _iterated_variances(self, x.astype(np.float64))
        if x.ndim > 2:
            return np.stack([self.exact_variances(problem) for problem in x])
        mean, is_wide = x.mean(axis=0, dtype=np.float64), x.shape[1] > x.shape[0]
        parts = math.ceil(x.size / (4 * _BLOCK))
        if is_wide:
            pairs = zip(np.array_split(x, parts, axis=1), np.array_split(mean, parts), strict=True)
            blocks = ((block - centre).T for block, centre in pairs)
        else:
            blocks = (block - mean for block in np.array_split(x, parts))
        scatter = functools.reduce(np.add, (block.T @ block for block in blocks))
        values = np.linalg.eigvalsh(scatter)[::-1] / (x.shape[0] - 1)
        if self.k >= 1:
            return values[: int(self.k)]
        return values[: np.searchsorted(values.cumsum(), self.k * values.sum()) + 1]


def _iterated_variances(workload: Workload, x: Any) -> np.ndarray:
    linalg, n = require("scipy.sparse.linalg", "bench"), x.shape[0]
    if workload.kernel:
        matrix = require("sklearn.metrics.pairwise", "bench").rbf_kernel(x, gamma=kernel_gamma(x))
        matrix -= matrix.mean(axis=0)
        matrix -= matrix.mean(axis=1, keepdims=True)
    else:
        mean = x.mean(axis=0)
        matrix = linalg.LinearOperator(
            (len(mean),) * 2, lambda v: x.T @ (x @ v) - n * mean * (mean @ v)
        )
    return np.sort(linalg.eigsh(matrix, workload.k, return_eigenvectors=False))[::-1] / (n - 1)


def kernel_gamma(x: np.ndarray) -> float:
    return 1 / float(x.var(axis=0, ddof=1, dtype=np.float64).sum())


def is_accurate(variances: np.ndarray, exact: np.ndarray, rank: int, dtype: str) -> bool:
    """Whether the singular values meet the contract, with the floor of columns of like size."""
    count = min(variances.shape[-1], exact.shape[-1])
    found, true = (np.sqrt(a[..., :count].clip(0), dtype=np.float64) for a in (variances, exact))
    epsilon = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    floor = _FLOOR_ROUNDINGS * max(1, math.sqrt(rank / _FLOOR_RANK)) * epsilon * true[..., :1]
    return bool(np.all(abs(found - true) <= _TOLERANCE / 2 * true + floor))


def worst_error(variances: np.ndarray, exact: np.ndarray) -> float:
    """The largest relative error, among variances that the float64 reference resolves."""
    count = min(variances.shape[-1], exact.shape[-1])
    variances, exact = variances[..., :count], exact[..., :count]
    resolved = exact > 1e-10 * exact[..., :1]
    return float(np.max(abs(variances - exact)[resolved] / exact[resolved], initial=0))


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("thin", (4_000_000, 32), 8),
        Workload("embeddings", (500_000, 384), 64),
        Workload("pixels", (70_000, 784), 50),
        Workload("outliers", (60_000, 1024), 128, outliers=3),
        Workload("llm", (100_000, 1536), 128),
        Workload("cells", (50_000, 2000), 50),
        Workload("large", (20_000, 6000), 50),
        Workload("genes", (2000, 50_000), 20),
        Workload("wide-all", (1000, 20_000), 999),
        Workload("fraction", (20_000, 2500), 0.95, decay=1.5),
        Workload("small", (150, 4), 2),
        Workload("stack", (256, 256, 384), 3),
        Workload("sparse", (50_000, 5000), 50, filled=0.03),
        Workload("kernel", (10_000, 64), 10, kernel=True),
    ]
}
QUICK = [
    Workload("tall", (200_000, 128), 16),
    Workload("square", (2500, 2000), 20),
    Workload("wide", (500, 20_000), 20),
]
ON_GPU = [
    Workload("tall", (1_000_000, 1024), 64),
    Workload("square", (20_000, 4096), 50),
    WORKLOADS["genes"],
    WORKLOADS["stack"],
]
