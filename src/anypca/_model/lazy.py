"""Running a function of rows on data that is not in memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anypca._backend import Array, DType
from anypca._backend.sparse import readable
from anypca._data.rows import ROWS
from anypca._data.stored import Stored
from anypca._model.mapping import Mapping

# From a model, rows in memory and the number of the first of them, to their results.
PartFunction = Callable[[Mapping, Any, int], Array]


def map_lazy(model: Mapping, function: PartFunction, x: Any, width: int, dtype: DType) -> Array:
    """A Dask array gives another. An array on disk is read now, and its result is in memory."""
    if not isinstance(x, Stored):
        return _map_dask(model, function, x, width, dtype)
    result = np.empty((x.length(ROWS), width), dtype)

    def fill(rows: Any, span: slice) -> None:
        result[span] = function(model, readable(rows), span.start)

    with model.ops.session():
        list(x.map_parts(fill))
    return result.reshape(*x.shape[:-1], width)


def _map_dask(model: Mapping, function: PartFunction, x: Any, width: int, dtype: DType) -> Array:
    import dask

    if x.numblocks[-1] > 1:
        x = x.rechunk({0: "auto", -1: -1})
    # As one task, the model is sent to each worker once, and not with every chunk.
    shared = dask.delayed(model, traverse=False)
    meta = model.ops.xp.empty((0,) * x.ndim, dtype=dtype)
    return x.map_blocks(_of_chunk, shared, function, chunks=(*x.chunks[:-1], (width,)), meta=meta)


def _of_chunk(chunk: Any, model: Mapping, function: PartFunction, block_info: Any) -> Array:
    *whole, _ = block_info[0]["shape"]
    starts = [start for start, _ in block_info[0]["array-location"][:-1]]

    def first_row(*offsets: int) -> int:
        place = map(sum, itertools.zip_longest(starts, offsets, fillvalue=0))
        return sum(index * math.prod(whole[axis + 1 :]) for axis, index in enumerate(place))

    with model.ops.session():
        try:
            return function(model, readable(chunk), first_row())
        except ValueError as error:
            refusal = error
        # Only along its last axis of samples are a chunk's rows consecutive in the whole array.
        if chunk.ndim > 2:
            for index in np.ndindex(chunk.shape[:-2]):
                function(model, chunk[index], first_row(*index))
        raise refusal
