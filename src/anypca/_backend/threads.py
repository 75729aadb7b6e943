"""Threads for NumPy, taken from BLAS so that the user's limit on those holds for these.

BLAS's own threads spin for a while after each call, and would compete with ours. So a large fit
takes them from start to end, and lends them back only for work that it cannot split itself.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class _Team(threading.local):
    size = 1
    pool: Any = None


_team = _Team()
_is_taken = threading.Lock()  # The limit on BLAS is process-wide, so one fit at a time may set it.


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def available() -> int:
    return _team.size


@contextlib.contextmanager
def taken() -> Iterator[None]:
    if not _is_taken.acquire(blocking=False):
        yield
        return
    try:
        from concurrent.futures import ThreadPoolExecutor

        _team.size = min((blas.num_threads for blas in _blas().lib_controllers), default=1)
        with _blas().limit(limits=1), ThreadPoolExecutor(_team.size) as _team.pool:
            yield
    finally:
        _team.size = 1
        _is_taken.release()


def lent() -> contextlib.AbstractContextManager[Any]:
    return _blas().limit(limits=_team.size) if _team.size > 1 else contextlib.nullcontext()


def run(work: Callable[[slice], T], length: int, count: int) -> list[T]:
    """The results of `work` on `count` consecutive shares of range(length), a thread for each."""
    size = _team.size
    if count == 1:
        return [work(slice(0, length))]

    def share(i: int) -> T:
        with np.errstate(all="ignore"):
            return work(slice(i * length // count, (i + 1) * length // count))

    _team.size = 1  # Work within a share gets no more threads.
    try:
        others = _team.pool.map(share, range(1, count))
        return [share(0), *others]
    finally:
        _team.size = size
