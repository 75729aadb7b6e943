"""Threads for NumPy, taken from BLAS so that the user's limit on those holds for these.

BLAS's own threads spin for a while after each call, and would compete with ours. So a large fit
takes them from start to end, and lends them back only for work that it cannot split itself.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class _Team(threading.local):
    size = 1
    is_long_job = False


_team = _Team()
_is_taken = threading.Lock()  # The limit on BLAS is process-wide, so one fit at a time may set it.
_limits_to_restore: list[Any] = []


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def available() -> int:
    return _team.size


def is_long_job() -> bool:
    return _team.is_long_job and _team.size > 1


@contextlib.contextmanager
def taken(is_long: bool = False) -> Iterator[None]:
    if not _is_taken.acquire(blocking=False):
        yield
        return
    try:
        _team.size = min((blas.num_threads for blas in _blas().lib_controllers), default=1)
        _team.is_long_job = is_long
        _limits_to_restore.append(_blas().limit())
        _blas().limit(limits=1)
        yield
    finally:
        _give_back()


def _give_back() -> None:
    _team.size = 1
    while _limits_to_restore:
        _limits_to_restore.pop().restore_original_limits()
    if _is_taken.locked():
        _is_taken.release()


if hasattr(os, "register_at_fork"):  # A child has none of its parent's fits.
    os.register_at_fork(after_in_child=_give_back)


def lent() -> contextlib.AbstractContextManager[Any]:
    return _blas().limit(limits=_team.size) if _team.size > 1 else contextlib.nullcontext()


def run(
    work: Callable[[Sequence[Any], Callable[[Any], Any]], T],
    items: Sequence[Any],
    function: Callable[[Any], Any],
    count: int,
) -> list[T]:
    """`work(share, function)` for `count` consecutive shares of the items, a thread for each.

    After an error or Ctrl-C the threads end with the item that they are on.
    """
    from concurrent.futures import CancelledError, ThreadPoolExecutor

    is_cancelled = threading.Event()

    def unless_cancelled(item: Any) -> Any:
        if is_cancelled.is_set():
            raise CancelledError
        return function(item)

    def share(i: int) -> T:
        start, stop = i * len(items) // count, (i + 1) * len(items) // count
        with np.errstate(all="ignore"):
            return work(items[start:stop], unless_cancelled)

    size, _team.size = _team.size, 1  # Work within a share gets no more threads.
    with ThreadPoolExecutor(count - 1) as pool:
        try:
            others = pool.map(share, range(1, count))
            return [share(0), *others]
        finally:
            is_cancelled.set()
            _team.size = size
