"""Finding the first NaN or infinity, once a small result has shown that there may be one."""

from typing import Any, TypeAlias

import numpy as np

from anypca._backend import Array, backend_of
from anypca._backend.sparse import Csr
from anypca._input.features import Names, list_names

Found: TypeAlias = tuple[float, list[int]]  # A value, and its indices.


def refuse_non_finite(
    x: Any, weights: Array | None, names: Names | None, first_row: int = 0, missing: str = "raise"
) -> None:
    """Raise if a row of nonzero weight holds infinity, or NaN if `missing` says so."""
    found = first_non_finite(x, weights, missing)
    if found is None:
        return
    error = non_finite_error(found, names, first_row)
    if names is not None and missing == "raise":
        columns = [names[i] for i in _bad_columns(x, weights)]
        if len(columns) > 1:
            raise ValueError(f"{error}. They are in columns {list_names(columns)}")
    raise error


def first_non_finite(x: Any, weights: Array | None, missing: str) -> Found | None:
    if not backend_of(x).is_float(x.dtype):
        return None
    if isinstance(x, Csr):
        return _first_stored(x, weights, missing)
    return _first_dense(x, weights, missing)


def non_finite_error(found: Found, names: Names | None = None, first_row: int = 0) -> ValueError:
    value, (*problem, row, column) = found
    what = "NaN (a missing value)" if np.isnan(value) else f"infinity ({value})"
    where = f"row {row + first_row}, column {column}"
    if names is not None:
        where += f" ({names[column]!r})"
    if problem:
        where += f" of problem {', '.join(map(str, problem))}"
    advice = "drop or fill in such values"
    if np.isnan(value):
        advice += ", or pass missing='drop' (or, to anypca.fit, missing='em')"
    return ValueError(f"x contains {what}, first at {where}; {advice}")


def _bad_columns(x: Any, weights: Array | None) -> np.ndarray:
    """The columns of a labelled matrix that hold NaN or infinity."""
    ops = backend_of(x)
    is_used = np.ones(x.shape[0], bool)
    if weights is not None:
        is_used = ops.to_numpy(weights)[:, 0] > 0
    if isinstance(x, Csr):
        return np.unique(x.columns[~np.isfinite(x.data) & is_used[x.entry_rows()]])
    return np.flatnonzero(~np.isfinite(ops.to_numpy(x)).all(axis=0, where=is_used[:, None]))


def _is_refused(values: Array, missing: str) -> Array:
    xp = backend_of(values).xp
    return ~xp.isfinite(values) if missing == "raise" else xp.isinf(values)


def _first_dense(x: Array, weights: Array | None, missing: str) -> Found | None:
    ops = backend_of(x)
    rows = ops.block_rows(8 * x.shape[-1])
    for i, cut in enumerate(ops.blocks([x, weights], rows)):
        block, block_weights = cut()
        block = ops.cast(block, ops.precision(block.dtype))
        is_bad = _is_refused(block, missing)
        if block_weights is not None:
            is_bad = is_bad & (block_weights > 0)
        if ops.holds(~is_bad) is False:
            place = np.argwhere(ops.to_numpy(is_bad))[0].tolist()
            value = float(ops.to_numpy(ops.stop_gradient(block))[tuple(place)])
            place[-2] += i * rows
            return value, place
    return None


def _first_stored(x: Csr, weights: Array | None, missing: str) -> Found | None:
    xp, rows = x.ops.xp, x.entry_rows()
    is_bad = _is_refused(x.data, missing)
    if weights is not None:
        is_bad = is_bad & xp.take(weights[:, 0] > 0, rows)
    (entries,) = xp.nonzero(is_bad)
    if entries.shape[0] == 0:
        return None
    return float(x.data[entries[0]]), [int(rows[entries[0]]), int(x.columns[entries[0]])]
