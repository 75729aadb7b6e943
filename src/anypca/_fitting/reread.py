"""A stream too wide for a d×d matrix, solved by reading it once for each product."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from anypca._backend import Array, Backend, DType
from anypca._fitting.batches import Batch, Stream
from anypca._fitting.finish import finish
from anypca._fitting.moments import plan_for
from anypca._fitting.plan import warn_unless
from anypca._input.request import Request, check_choice
from anypca._model.model import Model
from anypca._solvers import randomized
from anypca._solvers.choice import check_size
from anypca._view.base import Centring, Columns, centring_for


def fit_in_passes(
    stream: Stream,
    batches: Iterable[Batch],
    first: Batch,
    request: Request,
    center: Any,
    standardize: Any,
) -> Model:
    """`batches` is the first pass over `stream`, and `first` is its first batch."""
    ops, dtype = first.ops, first.dtype
    check_choice("solver for so wide a stream:", request.solver, ("auto", "randomized"))
    request = dataclasses.replace(request, features=first.features)
    with ops.session():
        columns, rows = _survey(batches, standardize is True, dtype)
        plan, center, standardize = plan_for(
            request, rows, columns.count, first.width, ops, dtype, center, standardize
        )
        check_size("randomized", rows, first.width, 1 if request.fraction else plan.count)
        centring = centring_for(columns, center, standardize, request.ddof)
        view: Any = _StreamView(stream, centring, ops, dtype, (rows, first.width))
        solution = randomized.solve(view, plan.goal)
        warn_unless(solution.accurate, "solver='randomized'", "try a larger tol")
        return finish(solution, centring, plan, "randomized")


def _survey(batches: Iterable[Batch], exact: bool, dtype: DType) -> tuple[Columns, int]:
    total: Any = None
    rows = 0
    for batch in batches:
        columns = dataclasses.replace(batch, dtype=dtype).samples().survey(exact).widened()
        total, rows = columns if total is None else total + columns, rows + batch.used
    return total.narrowed(dtype), rows


@dataclasses.dataclass
class _StreamView:
    """The part of a `View` that the randomized solver needs."""

    stream: Stream
    centring: Centring
    ops: Backend
    dtype: DType
    shape: tuple[int, int]

    def product(self, vectors: Array) -> Array:
        # Kahan's sum, since there may be any number of batches.
        total = lost = self.ops.xp.zeros_like(vectors)
        count = 0.0
        for batch in self.stream:
            samples = dataclasses.replace(batch, dtype=self.dtype).samples()
            term = samples.centred(self.centring).product(vectors) + lost
            total, lost = total + term, term - ((total + term) - total)
            count += batch.count
        if not math.isclose(count, self.centring.count, rel_tol=1e-6):
            raise ValueError(
                f"reread=True promises the same rows each time, but one pass had "
                f"{self.centring.count:,.12g} and another {count:,.12g}"
            )
        return total
