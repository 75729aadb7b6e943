"""Timing with pytest-benchmark, and a summary that puts each error beside its time."""

import functools
import time
import tracemalloc

import numpy as np
import pytest

from anypca._backend import backend_of
from anypca.bench._reference import worst_error

_results = []


@functools.lru_cache(maxsize=1)
def _made(workload):
    x = workload.make()
    return x, functools.cache(lambda: workload.exact_variances(x))


@pytest.fixture
def small(request):
    return request.config.getoption("small")


@pytest.fixture
def prepare(small):
    """For a workload: itself at the size asked for, its data, and a function for its variances."""

    def prepare(workload):
        workload = workload.shrunk() if small else workload
        return workload, *_made(workload)

    return prepare


@pytest.fixture
def timed(benchmark, small):
    """Time a call. If it returns variances, pass the exact ones."""

    def timed(group, name, call, exact=None, memory=False):
        def finished():
            result = call()
            return backend_of(result).to_numpy(result) if exact is not None else result

        benchmark.group = group
        time.sleep(0 if small else 0.15)  # The last library's threads may still be spinning.
        if memory:
            tracemalloc.start()
        start = time.perf_counter()
        result = finished()
        first = time.perf_counter() - start
        rounds = int(np.clip(1 / first, 3 if first < 5 else 1, 3000))
        if memory:
            benchmark.extra_info["MB"] = round(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        if exact is not None:
            benchmark.extra_info["error"] = worst_error(result, exact)
        benchmark.pedantic(finished, rounds=rounds)
        if benchmark.stats:
            _results.append((group, name, benchmark.stats.stats.median, benchmark.extra_info))
        return benchmark.extra_info

    return timed


def pytest_terminal_summary(terminalreporter):
    if _results:
        terminalreporter.section("median time, error and memory")
    for group, name, seconds, extra in sorted(_results, key=lambda result: result[0]):
        figures = "  ".join(f"{key} {value:.3g}" for key, value in extra.items())
        terminalreporter.write_line(f"{group:34} {name:28} {seconds * 1e3:10.3f} ms  {figures}")
