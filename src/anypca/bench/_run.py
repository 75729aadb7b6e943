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

from threadpoolctl import threadpool_info
from tqdm import tqdm

from anypca._backend import backend_of
from anypca._contract import AccuracyWarning
from anypca._input.request import SOLVERS, check_choice
from anypca.bench import _methods
from anypca.bench._devices import CPU, GPU, NAMES, Device, open_device
from anypca.bench._reference import Reference, worst_error
from anypca.bench._report import Report, Row
from anypca.bench._workloads import QUICK, Workload, host_dtype, made_on, reference_for

DTYPES = ("float32", "float64", "bfloat16", "float16")
_TURNS = 4
_PAUSE = 0.15  # A library's threads spin for a while after a call, and would slow the next one.
_SQUARE_ON_CPU, _SQUARE_ON_GPU = 1536, 8192  # Products of these sizes run at the peak rate.


def run(
    workloads: Sequence[Workload] = tuple(QUICK),
    *,
    backends: Sequence[str] = CPU + GPU,
    dtypes: Sequence[str] | None = None,
    solvers: Sequence[str] = ("auto",),
    peers: bool = False,
    routes: bool = False,
    on_device: bool = False,
    seconds: float = 1.0,
    deadline: float = math.inf,
    progress: bool | None = None,
) -> Report:
    """Time each solver, and the peers if asked, on the same data in each backend.

    Args:
        workloads: The data, and how many components to find.
        backends: Libraries and devices, such as "numpy", "torch-cuda", "cupy" and "jax-gpu". One
            that is missing or fails is a row that says why.
        dtypes: The dtypes in which to time each workload. By default, its own.
        solvers: Values of `fit`'s `solver`.
        peers: Whether to time other libraries' methods too. Where the usual ones miss the
            contract, dearer ones are added until one meets it.
        routes: Whether to time the default fit with each of its routes turned off in turn, such
            as half-precision products and the top-k solve, to show what each gains.
        on_device: Whether each device makes its own data and exact answer. That is quicker on a
            GPU, but the backends then get different random numbers.
        seconds: About how long each method is repeated, after a first call. The median counts.
        deadline: Rows that would start this many seconds into the run are skipped, and say so.
        progress: Whether to show a bar. By default there is one on a terminal.

    Returns:
        A row for each workload, dtype, backend and method. Print it for a table.
    """
    for kind, chosen, allowed in [
        ("backend", backends, NAMES),
        ("dtype", dtypes or [workload.dtype for workload in workloads], DTYPES),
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
    race = _Race(solvers, peers, routes, seconds, time.monotonic() + deadline)
    jobs = [(workload, dtype) for workload in workloads for dtype in dtypes or [workload.dtype]]
    disable = None if progress is None else not progress
    with tqdm(total=len(jobs) * len(devices), disable=disable, leave=False) as bar:
        for workload, dtype in jobs:
            data = _Data(workload, dtype, on_device)
            for name, device in devices.items():
                bar.set_description(f"{workload.name}, {name}, {dtype}")
                row = Row(workload.name, workload.shape, workload.k, name, dtype)
                if name == "numpy" or workload.filled == 1:
                    with _noting(rows, row), device.context(dtype):
                        rows += race.rows(data, device, row)
                bar.update()
    return Report(rows + missing, _machine(devices))


@dataclasses.dataclass
class _Data:
    """A workload in one dtype. Half precision rounds the data, so each has its own answer."""

    workload: Workload
    dtype: str
    on_device: bool
    _reference: Reference | None = None

    @functools.cached_property
    def _on_host(self) -> Any:
        return self.workload.make(host_dtype(self.dtype))

    def on(self, device: Device) -> tuple[Any, Reference]:
        workload, dtype = self.workload, self.dtype
        if self.on_device and not workload.kernel:
            x = made_on(device, workload, dtype)
            with device.context("float64"):
                return x, reference_for(workload, x, dtype)
        x = device.put(self._on_host, dtype)
        if self._reference is None:
            rounded = x if workload.filled < 1 else backend_of(x).to_numpy(x)
            self._reference = reference_for(workload, rounded, dtype)
        return x, self._reference


@dataclasses.dataclass
class _Race:
    solvers: Sequence[str]
    peers: bool
    routes: bool
    seconds: float
    deadline: float

    def rows(self, data: _Data, device: Device, blank: Row) -> list[Row]:
        self._check_clock()
        workload, (x, reference) = data.workload, data.on(device)
        if workload.filled == 1:
            blank = dataclasses.replace(blank, floor=_floor(workload, x, device))
        failures: list[Row] = []
        calls: dict[Row, Callable[[], Any]] = {}

        def enter(method: _methods.Method, /, **fields: Any) -> None:
            row, call = dataclasses.replace(blank, **fields), functools.partial(method, x)
            with _noting(failures, row):
                calls[self._warm_up(row, call, device, reference)] = call

        def enter_until_accurate(peers: dict[str, _methods.Method], kind: str = "") -> None:
            """Stop once a peer with `kind` in its name is accurate."""
            for name, peer in peers.items():
                if any(row.is_peer and row.is_accurate and kind in row.method for row in calls):
                    return
                if all(row.method != name for row in [*calls, *failures] if row.is_peer):
                    enter(peer, method=name, is_peer=True)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AccuracyWarning)  # The error is in the table.
            for name in self.solvers:
                enter(_methods.solver(name, workload), method=name)
            for route in _methods.ROUTES if self.routes else ():
                method = _methods.without(route, _methods.solver("auto", workload))
                enter(method, method=f"auto, no {route}", without=route)
            if self.peers:
                library, on_gpu = device.library, blank.backend not in CPU
                for name, peer in _methods.peers(library, workload, on_gpu).items():
                    enter(peer, method=name, is_peer=True)
                enter_until_accurate(_methods.careful_products(library, workload, on_gpu), "eigh")
                enter_until_accurate(_methods.last_resorts(library, workload))
            return self._take_turns(calls, device) + failures

    def _warm_up(
        self, row: Row, call: Callable[[], Any], device: Device, reference: Reference
    ) -> Row:
        self._check_clock()
        first, variances = _timed(call, device)
        found = backend_of(variances).to_numpy(variances)
        return dataclasses.replace(
            row,
            first_seconds=first,
            error=worst_error(found, reference.variances),
            is_accurate=reference.accepts(found, row.dtype),
        )

    def _take_turns(self, calls: dict[Row, Callable[[], Any]], device: Device) -> list[Row]:
        """The methods alternate, so that a machine whose speed drifts favours none."""
        times: dict[Row, list[float]] = {row: [] for row in calls}
        for turn in range(1, _TURNS + 1):
            for row, call in calls.items():
                if row.backend in CPU and (turn == 1 or sum(times[row]) < self.seconds):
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
    ops, (n, d), k = backend_of(x), workload.shape[-2:], workload.k
    with ops.session():
        reading = min(_timed(lambda: ops.xp.max(x), device)[0] for _ in range(2))
    per_entry = min(n, d, 16 * k) if k >= 1 else min(n, d)
    operations = math.prod(workload.shape) * per_entry
    if workload.kernel:
        operations = n * n * (2 * d + 8 * k)
    dtype = "float64" if ops.bits(x.dtype) == 64 else "float32"
    return max(reading, operations * _operation_seconds(device, dtype))


@functools.lru_cache(len(NAMES) * len(DTYPES))
def _operation_seconds(device: Device, dtype: str) -> float:
    size = _SQUARE_ON_CPU if device.hardware.upper() == "CPU" else _SQUARE_ON_GPU
    a, b = (device.cast(device.normal((size, size), seed), dtype) for seed in (0, 1))
    ops = backend_of(a)
    with ops.session():
        return min(_timed(lambda: ops.matmul(a, b), device)[0] for _ in range(3)) / (2 * size**3)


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
