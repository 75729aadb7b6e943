"""A stream too wide for a d×d matrix, as a source that is read again for each pass."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from anypca import _tuning
from anypca._data.rows import ROWS, Rows, fold_in_pairs
from anypca._data.statistics import statistics_of
from anypca._fitting.batches import Batch, Stream
from anypca._fitting.pipeline import centred, fit_centred
from anypca._fitting.plan import make_plan
from anypca._input.data import check_row_count
from anypca._input.request import Request, check_choice
from anypca._input.weights import Weights
from anypca._model.model import Model
from anypca._solvers.choice import check_size

T = TypeVar("T")

_SAME_COUNT = 1e-6  # Rounding may move the sum of the weights by this share between passes.


def fit_in_passes(
    stream: Stream, batches: Iterable[Batch], first: Batch, request: Request
) -> Model:
    """`batches` is the first pass over `stream`, and `first` is its first batch."""
    check_choice("solver for so wide a stream:", request.solver, ("auto", "randomized"))
    if stream.stacked:
        raise ValueError("stacked=True is not supported with reread=True; fit each problem")
    request = dataclasses.replace(request, solver="randomized", features=first.features)
    source = _StreamSource(stream, batches, first.rows)
    with source.ops.session():
        statistics = statistics_of(source, None, is_exact=request.standardize is not False)
        n, d = source.shape
        weights = Weights.of_counts(source.count, source.count, n)
        check_row_count(weights.samples, source.shape)
        plan = make_plan(request, weights, (n, d), source.ops, source.dtype)
        check_size("randomized", n, d, 1 if request.fraction else plan.n_components)
        return fit_centred(*centred(source, statistics, plan), "randomized", plan)


class _StreamSource:
    """Its first pass counts the rows, and the others check that count."""

    has_columns = False
    read_cost = _tuning.READ_COST

    def __init__(self, stream: Stream, first_pass: Iterable[Batch], first: Rows) -> None:
        self.ops, self.dtype, self.filled = first.ops, first.dtype, first.filled
        self.shape, self.count = (0, first.shape[1]), 0.0
        self._stream, self._next_pass = stream, first_pass

    def reduce(
        self, function: Callable[[Rows, slice], T], combine: Callable[[T, T], T], cut: int = ROWS
    ) -> T:
        return fold_in_pairs((function(rows, slice(None)) for rows in self._parts()), combine)

    def _parts(self) -> Iterator[Rows]:
        batches, self._next_pass = self._next_pass, self._stream
        used, count = 0, 0.0
        for batch in batches:
            if batch.ops is not self.ops:
                raise TypeError("with reread=True, all batches must be of one library and device")
            used += batch.used
            count = count + batch.rows.count
            yield batch.rows._replace(dtype=self.dtype)
        if self.count and not math.isclose(count, self.count, rel_tol=_SAME_COUNT):
            raise ValueError(
                "reread=True promises the same rows each time, but one pass had "
                f"{self.count:,.12g} and another {count:,.12g}"
            )
        self.shape, self.count = (used, self.shape[1]), count
