"""`fit_stream`: the fit of rows that come in batches."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anypca._contract import MATRIX_LIMIT, check_matrix_size
from anypca._fitting.batches import Batch, Stream
from anypca._fitting.moments import TOO_WIDE, Moments
from anypca._fitting.reread import fit_in_passes
from anypca._fitting.running import RunningMoments
from anypca._input.features import FeatureAxis
from anypca._input.request import ArrayLike, ComponentCount, Request
from anypca._model.model import Model


def fit_stream(
    batches: Iterable[Any],
    n_components: ComponentCount = None,
    *,
    select: Callable[[Any], ArrayLike] | None = None,
    stacked: bool = False,
    reread: bool = False,
    progress: bool | None = None,
    weights: Callable[[Any], ArrayLike] | None = None,
    solver: str = "auto",
    center: bool | ArrayLike = True,
    standardize: bool | ArrayLike = False,
    missing: str = "raise",
    ddof: float = 1,
    feature_axis: FeatureAxis = None,
    tol: float | None = None,
    seed: int = 0,
) -> Model:
    """The model that `fit` would give for all the batches together, from one pass over them.

    Args:
        batches: Any iterable of (n, d) arrays, or of tuples or lists whose first item is one.
        n_components: As in `fit`, except for "parallel", which needs all the rows at once.
        select: A function that takes the array out of an item of `batches`, such as a dict.
        stacked: Whether each batch is (..., n, d), or a list of arrays of one shape: a stack of
            independent problems, such as the layers of a network. Weights broadcast over it.
            With `feature_axis=-1`, the other axes of each array in a list are pooled as samples.
        reread: A promise that `batches` gives the same rows each time it is iterated. Data too
            wide for a d×d matrix is then solved in several passes.
        progress: Whether to show a bar. By default long work shows one on a terminal.
        weights: A function from an item of `batches` to the weights of its rows, (n,).
        solver: As in `fit`.
        center: As in `fit`.
        standardize: As in `fit`.
        missing: "raise", or "drop" to leave out the rows that hold NaN, as in `fit`.
        ddof: As in `fit`.
        feature_axis: As in `fit`, for each batch.
        tol: As in `fit`.
        seed: As in `fit`.

    Returns:
        The model, in the library and on the device of the batches. No gradient reaches them.

    Raises:
        ValueError: If a batch is bad. The error's `moments` attribute holds the statistics of
            the batches before it.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> anypca.fit_stream(np.split(x, 4), 2).components.shape
        (2, 5)
    """
    options: dict[str, Any] = {"solver": solver, "ddof": ddof, "tol": tol, "seed": seed}
    request = Request(n_components, center=center, standardize=standardize, **options)
    request.refuse_parallel("for a stream")
    if stacked:
        request.check_fixed_count("for a stack")
    stream = Stream(batches, weights, feature_axis, progress, select, stacked, missing)
    if reread and iter(batches) is batches:
        raise TypeError("reread=True needs batches that can be iterated again, not an iterator")
    read: Iterator[Batch] = iter(stream)
    with _carrying(Moments):
        first = list(itertools.islice(read, 1))
    read = itertools.chain(first, read)
    if first:
        request.count(first[0].width, "d")  # Before the work, rather than after it.
        if reread and (first[0].width > MATRIX_LIMIT or solver == "randomized"):
            return fit_in_passes(stream, read, first[0], request)
    total = moments_of_stream(read, tol)
    return total.fit(n_components, center=center, standardize=standardize, **options)


def moments_of_stream(batches: Iterable[Batch], tol: float | None) -> Moments:
    running = RunningMoments(tol)
    with _carrying(running.moments):
        for batch in batches:
            check_matrix_size(batch.width, TOO_WIDE)
            running.add(batch)
    return running.moments()


@contextlib.contextmanager
def _carrying(so_far: Callable[[], Moments]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.moments = so_far()  # type: ignore[attr-defined]
        raise
