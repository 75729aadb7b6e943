"""`fit_stream`: the fit of rows that come in batches."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anypca._contract import MATRIX_LIMIT
from anypca._fitting.batches import GROUP_BYTES, Batch, Stream, join
from anypca._fitting.moments import TOO_WIDE, Moments, moments_of
from anypca._fitting.reread import fit_in_passes
from anypca._input.request import Request
from anypca._model.model import Model
from anypca._solvers.problem import check_matrix_size


def fit_stream(
    batches: Iterable[Any],
    n_components: int | float | str | None = None,
    *,
    reread: bool = False,
    progress: bool | None = None,
    weights: Callable[[Any], Any] | None = None,
    solver: str = "auto",
    center: Any = True,
    standardize: Any = False,
    ddof: float = 1,
    feature_axis: int | None = None,
    tol: float | None = None,
    seed: int = 0,
) -> Model:
    """The model that `fit` would give for all the batches together, from one pass over them.

    Args:
        batches: Any iterable of arrays, or of tuples or lists whose first item is one.
        reread: A promise that `batches` gives the same rows each time it is iterated. Data too
            wide for a d×d matrix is then solved in several passes.
        progress: Whether to show a bar. By default long work shows one on a terminal.
        weights: A function from an item of `batches` to the weights of its rows.

    The other arguments are those of `fit`. If a batch is bad, the error's `moments` attribute
    holds the statistics of the batches before it.
    """
    options = {"solver": solver, "ddof": ddof, "tol": tol, "seed": seed}
    request = Request(n_components, **options)
    stream = Stream(batches, weights, feature_axis, progress)
    if reread and iter(batches) is batches:
        raise TypeError("reread=True needs batches that can be iterated again, not an iterator")
    read: Iterator[Batch] = iter(stream)
    with _carrying(Moments):
        first = list(itertools.islice(read, 1))
    read = itertools.chain(first, read)
    if first:
        request.count(first[0].width, "d")  # Before the work, rather than after it.
        if reread and (first[0].width > MATRIX_LIMIT or solver == "randomized"):
            return fit_in_passes(stream, read, first[0], request, center, standardize)
    return gather(read, tol).fit(n_components, center=center, standardize=standardize, **options)


def gather(batches: Iterable[Batch], tol: float | None) -> Moments:
    total, group, size = Moments(), list[Batch](), 0

    def flush() -> Moments:
        nonlocal total, size, tol
        if group:
            joined, size = join(group), 0
            group.clear()
            part = moments_of(joined, tol)
            if not part.error and joined.used >= 16 * joined.width:
                tol = 0  # The quick product fell short, and is likely to again.
            total += part
        return total

    with _carrying(flush):
        for batch in batches:
            check_matrix_size(batch.width, TOO_WIDE)
            if group and not batch.can_join(group[0]):
                flush()
            group.append(batch)
            size += batch.size
            is_full = size >= GROUP_BYTES or len(group) >= (32 if batch.ops.compiles else 4096)
            if is_full or not batch.is_small:
                flush()
    return flush()


@contextlib.contextmanager
def _carrying(so_far: Callable[[], Moments]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.moments = so_far()  # type: ignore[attr-defined]
        raise
