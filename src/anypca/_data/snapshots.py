"""A first pass over parts of whole columns, which also forms XXᵀ.

Each part has all that is needed to centre its own columns, so data on disk is read one time less.
"""

import functools

from anypca._backend import Array, DType, Tree, is_array
from anypca._data.accumulator import Scatter
from anypca._data.centring import centring_for
from anypca._data.operator import Centred
from anypca._data.rows import COLUMNS, Rows, Source
from anypca._data.statistics import Statistics, side_by_side, statistics_of
from anypca._linalg.basics import hypot, nonzero


class _Columns(Tree):
    statistics: Statistics
    scatter: Scatter  # XXᵀ for these columns alone, with a trace of 1.
    size: Array  # As in `Centring`.


def statistics_and_gram(
    source: Source, precision: DType, center: Array, standardize: Array, ddof: float
) -> tuple[Statistics, Scatter]:
    """The arguments are those of `statistics_of` and `centring_for`."""
    of_part = functools.partial(_of_part, precision, center, standardize, ddof)
    whole = source.reduce(of_part, _joined, COLUMNS)
    return whole.statistics, whole.scatter


def _of_part(
    precision: DType, center: Array, standardize: Array, ddof: float, rows: Rows, columns: slice
) -> _Columns:
    statistics = statistics_of(rows, None, is_exact=standardize is not False)
    center, standardize = (a[..., columns] if is_array(a) else a for a in (center, standardize))
    is_single, is_sparse = rows.dtype == rows.ops.xp.float32, rows.filled is not None
    centring, _ = centring_for(statistics, center, standardize, ddof, is_single, is_sparse)
    scatter = Centred(rows, centring.terms, rows.count).transposed().scatter(precision)
    return _Columns(statistics=statistics, scatter=scatter, size=centring.size)


def _joined(first: _Columns, second: _Columns) -> _Columns:
    size = hypot(first.size, second.size)
    scatters = [part.scatter.scaled(part.size / nonzero(size)) for part in (first, second)]
    statistics = side_by_side(first.statistics, second.statistics)
    return _Columns(statistics=statistics, scatter=scatters[0] + scatters[1], size=size)
