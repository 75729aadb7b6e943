"""Data to time, and its exact variances."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from anypca._extras import require
from anypca.bench._devices import Device
from anypca.bench._reference import Reference, dense_reference

_BLOCK = 2**22
_JITTER = 0.25
_OUTLIER_SIZE = 100


@dataclasses.dataclass(frozen=True)
class Workload:
    """Data to time, and how many components to find.

    Made-up data has its variances in a rotated basis, and a mean about as large as its spread.

    Attributes:
        name: What the table calls it.
        shape: (n, d), or (..., n, d) for a stack of problems.
        k: The number of components, or a fraction of the variance.
        decay: The j-th variance is 1/j^decay.
        outliers: How many columns are made 100 times as large, as in a network's hidden states.
        filled: The share of entries that are stored. Below 1 the data is sparse.
        kernel: Whether to fit an rbf kernel.
        data: An (n, d) array of your own, in place of made-up data.
        dtype: The dtype in which it is timed, unless the run names others.
    """

    name: str
    shape: tuple[int, ...]
    k: int | float
    decay: float = 1.0
    outliers: int = 0
    filled: float = 1.0
    kernel: bool = False
    data: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    dtype: str = "float32"

    @classmethod
    def from_file(cls, path: str | Path, k: int | float) -> Self:
        """The (n, d) array in a .npy file, with `k` components to find."""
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
        """The data, as a NumPy array or a SciPy sparse one."""
        if self.data is not None:
            return np.array(self.data, dtype=dtype, order="C")
        if self.filled == 1:
            return _made_up(self, Device(), dtype)
        x = require("scipy.sparse", "bench").random_array(
            self.shape, density=self.filled, format="csr", dtype=dtype, rng=np.random.default_rng(0)
        )
        x.data *= ((1 + x.indices) ** (-self.decay / 2)).astype(dtype)
        return x

    def exact_variances(self, x: Any) -> np.ndarray:
        """The leading variances of the NumPy or SciPy array `x`, in float64, of shape (..., k)."""
        return reference_for(self, x, x.dtype.name).variances


def made_on(device: Device, workload: Workload, dtype: str) -> Any:
    """The data on a device. Dense made-up data never passes through the host."""
    if workload.data is None and workload.filled == 1:
        return _made_up(workload, device, dtype)
    return device.put(workload.make(host_dtype(dtype)), dtype)


def host_dtype(dtype: str) -> str:
    """NumPy lacks bfloat16, so each library rounds float32 data itself."""
    return "float64" if dtype == "float64" else "float32"


def _made_up(workload: Workload, device: Device, dtype: str) -> Any:
    rng, d = np.random.default_rng(0), workload.shape[-1]
    deviations = rng.permutation(np.arange(1, d + 1) ** (-workload.decay / 2))
    signs, mean = rng.choice([-1, 1], d), rng.normal(size=d) * np.sqrt(np.mean(deviations**2))
    signs[: workload.outliers] *= _OUTLIER_SIZE
    deviations, signs, mean = (device.put(a, "float32") for a in (deviations, signs, mean))
    xp, n, rows = array_namespace(mean), math.prod(workload.shape[:-1]), math.ceil(_BLOCK / d)

    def block(start: int) -> Any:
        noise = device.normal((min(rows, n - start), d), seed=start + 1)
        # Hartley's transform is a rotation that needs no d×d matrix.
        waves = xp.fft.fft(xp.astype(noise * deviations, xp.complex64), norm="ortho")
        return device.cast((xp.real(waves) - xp.imag(waves) + mean) * signs, dtype)

    return xp.reshape(xp.concat([block(start) for start in range(0, n, rows)]), workload.shape)


def reference_for(workload: Workload, x: Any, dtype: str) -> Reference:
    if not workload.kernel and workload.filled == 1:
        return dense_reference(x, workload.k, dtype)
    variances = _iterated_variances(workload, x.astype(np.float64))
    # These have columns of like size, so every direction has the floor of the first.
    return Reference(variances, np.full_like(variances, np.inf), min(x.shape))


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
    Workload("tall", (500_000, 1024), 64),
    Workload("hidden", (131_072, 2048), 128, dtype="bfloat16"),
    dataclasses.replace(WORKLOADS["embeddings"], dtype="float16"),
    WORKLOADS["thin"],
    WORKLOADS["large"],
    WORKLOADS["genes"],
    WORKLOADS["stack"],
    Workload("whiten", (200_000, 768), 768),
    Workload("massive columns", (40_000, 768), 200, outliers=3),
]
