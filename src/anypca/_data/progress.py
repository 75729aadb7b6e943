"""The progress bar of a long pass."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_DELAY = 2  # Seconds.


def with_progress(items: Iterable[T], progress: bool | None, unit: str) -> Iterator[T]:
    """By default a bar appears on a terminal, once the work has taken a while."""
    from tqdm import tqdm

    disable, delay = (None, _DELAY) if progress is None else (not progress, 0)
    with tqdm(items, "anypca", unit=unit, disable=disable, delay=delay, leave=False) as bar:
        yield from bar
