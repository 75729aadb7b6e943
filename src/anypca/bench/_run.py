"""Timing every method on every backend."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import math
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info
from tqdm import tqdm

from anypca._backend import backend_of
from anypca._contract import AccuracyWarning
from anypca._input.request import SOLVERS, check_choice
from anypca.bench import _methods
from anypca.bench._devices import CPU, GPU, NAMES, Device, open_device
from anypca.bench._report import Report, Row
from anypca.bench._workloads import QUICK, Workload, is_accurate, worst_error

DTYPES = ("float32", "float64", "bfloat16", "float16")
_TURNS = 4
_PAUSE = 0.15  # A library's threads spin for a while after a call, and would slow the next one.


def run(
    workloads: Sequence[Workload] = tuple(QUICK),
    *,
    backends: Sequence[str] = CPU + GPU,
    dtypes: Sequence[str] = ("float32",),
    solvers: Sequence[str] = ("auto",),
    peers: bool = False,
    seconds: float = 1.0,
    deadline: float = math.inf,
    progress: bool | None = None,
) -> Report:
    """Time each solver, and the peers if asked, on the same data in each backend.

    Each is warmed up, then repeated for about `seconds`, and the median is reported. Rows that
    would start more than `deadline` seconds into the run are skipped, and say so.
    """
    for kind, chosen, allowed in [
        ("backend", backends, NAMES),
        ("dtype", dtypes, DTYPES),
        ("solver", solvers, SOLVERS),
    ]:
        for choice in chosen:
            check_choice(kind, choice, allowed)
    rows: list[Row] = []
    devices: dict[str, Device] = {}
    for name in backends:
        with _noting(rows, Row(backend=name)):
            devices[name] = open_device(name)
    missing, rows = rows, []
    race = _Race(solvers, peers, seconds, time.monotonic() + deadline)
    disable = None if progress is None else not progress
    with tqdm(
        total=len(workloads) * len(dtypes) * len(devices), disable=disable, leave=False
    ) as bar:
        for workload in workloads:
            # Half precision rounds the data, so each dtype has its own exact answer.
            for dtype in dtypes:
                x = workload.make("float64" if dtype == "float64" else "float32")
                race.exact = None
                for name, device in devices.items():
                    bar.set_description(f"{workload.name}, {name}, {dtype}")
                    row = Row(workload.name, workload.shape, workload.k, name, dtype)
                    if name == "numpy" or workload.filled == 1:
                        with _noting(rows, row), device.context(dtype):
                            rows += race.rows(workload, device.put(x, dtype), device, row)
                    bar.update()
    return Report(rows + missing, _machine(devices))


@dataclasses.dataclass
class _Race:
    solvers: Sequence[str]
    peers: bool
    seconds: float
    deadline: float
    exact: np.ndarray | None = None

    def rows(self, workload: Workload, x: Any, device: Device, blank: Row) -> list[Row]:
        self._check_clock()
        is_sparse = workload.filled < 1
        if self.exact is None:
            self.exact = workload.exact_variances(x if is_sparse else backend_of(x).to_numpy(x))
        blank = dataclasses.replace(blank, floor=None if is_sparse else _floor(workload, x, device))
        methods = {(name, False): _methods.solver(name, workload) for name in self.solvers}
        if self.peers:
            found = _methods.peers(device.library, workload, blank.backend not in CPU)
            methods |= {(name, True): peer for name, peer in found.items()}
        failures: list[Row] = []
        calls: dict[Row, Callable[[], Any]] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AccuracyWarning)  # The error is in the table.
            for (name, is_peer), method in methods.items():
                row = dataclasses.replace(blank, method=name, is_peer=is_peer)
                with _noting(failures, row):
                    call = functools.partial(method, x)
                    calls[self._warm_up(row, call, device)] = call
            if self.peers:
                # A product in float64 is often quicker than an accurate SVD in float32.
                for name, method in _methods.dearer_peers(device.library, workload).items():
                    if not any(r.is_peer and r.is_accurate and r.method != "svd" for r in calls):
                        row = dataclasses.replace(blank, method=name, is_peer=True)
                        with _noting(failures, row):
                            call = functools.partial(method, x)
                            calls[self._warm_up(row, call, device)] = call
            return self._take_turns(calls, device) + failures

    def _warm_up(self, row: Row, call: Callable[[], Any], device: Device) -> Row:
        self._check_clock()
        first, variances = _timed(call, device)
        found, exact = backend_of(variances).to_numpy(variances), np.asarray(self.exact)
        return dataclasses.replace(
            row,
            first_seconds=first,
            error=worst_error(found, exact),
            is_accurate=is_accurate(found, exact, min(row.shape[-2:]), row.dtype),
        )

    def _take_turns(self, calls: dict[Row, Callable[[], Any]], device: Device) -> list[Row]:
        """The methods alternate, so that a machine whose speed drifts favours none."""
        times: dict[Row, list[float]] = {row: [] for row in calls}
        for turn in range(1, _TURNS + 1):
            for row, call in calls.items():
                if turn == 1 or sum(times[row]) < self.seconds:
                    time.sleep(min(_PAUSE, self.seconds))
                while not times[row] or sum(times[row]) < self.seconds * turn / _TURNS:
                    times[row].append(_timed(call, device)[0])
        return [
            dataclasses.replace(
                row, seconds=statistics.median(times[row]), peak_bytes=device.peak_bytes(call)
            )
            for row, call in calls.items()
        ]

    def _check_clock(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError("the run is past its deadline")


@contextlib.contextmanager
def _noting(rows: list[Row], row: Row) -> Iterator[None]:
    """A failure becomes a row that says why."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        rows.append(dataclasses.replace(row, note=f"{type(error).__name__}: {reason}"))


def _timed(call: Callable[[], Any], device: Device) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    device.wait(result)
    return time.perf_counter() - start, result


def _floor(workload: Workload, x: Any, device: Device) -> float:
    """The least that the arithmetic and the reading could take on this device.

    The arithmetic is the symmetric product, or four Krylov passes of k vectors if that is less.
    """
    ops, (n, d) = backend_of(x), workload.shape[-2:]
    size = 1536 if device.hardware in ("CPU", "cpu") else 8192
    square = ops.random((size, size), (0,), ops.precision(x.dtype))
    square = ops.beside(square, x)
    with ops.session():
        product = min(
            _timed(lambda: ops.matmul(square, square.mT + 0), device)[0] for _ in range(3)
        )
        reading = min(_timed(lambda: ops.xp.max(x), device)[0] for _ in range(2))
    per_entry = min(n, d, 16 * workload.k) if workload.k >= 1 else min(n, d)
    flops = (
        n * n * (2 * d + 8 * workload.k)
        if workload.kernel
        else math.prod(workload.shape) * per_entry
    )
    return max(reading, flops / (2 * size**3) * product)


def _machine(devices: dict[str, Device]) -> dict[str, str]:
    facts = {
        "processor": f"{_processor()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
    }
    for package in ("anypca", "numpy", "torch", "jax", "scikit-learn"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    if "cupy" in devices:
        facts["cupy"] = importlib.import_module("cupy").__version__
    for blas in itertools.islice((i for i in threadpool_info() if i["user_api"] == "blas"), 1):
        facts["blas"] = (
            f"{blas['internal_api']} {blas.get('architecture', '')}, {blas['num_threads']} threads"
        )
    return facts | {f"{name} device": d.hardware for name, d in devices.items() if name not in CPU}


def _processor() -> str:
    with contextlib.suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return platform.processor() or platform.machine()
