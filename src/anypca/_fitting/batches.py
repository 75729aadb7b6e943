"""The batches of a stream: read and checked."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from anypca._backend import Array, Backend, backend_of, is_array, map_arrays, step
from anypca._backend.sparse import Csr
from anypca._data.progress import with_progress
from anypca._data.rows import Rows
from anypca._input.data import Data
from anypca._input.features import FeatureAxis, Features, list_names
from anypca._input.finite import refuse_non_finite
from anypca._input.frames import is_frame
from anypca._input.missing import unmasked, without_incomplete_rows
from anypca._input.request import MISSING, check_choice
from anypca._input.weights import check_same_index, read_weights

_MOST_ALIKE = 3  # A loader's item may hold this many arrays of one shape: views, or a target.


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: Rows  # With no gradient.
    used: int  # Rows of nonzero weight, or all the rows where that cannot be read.
    features: Features

    @property
    def ops(self) -> Backend:
        return self.rows.ops

    @property
    def width(self) -> int:
        return self.rows.shape[-1]

    def refuse_non_finite(self) -> None:
        rows, features = self.rows, self.features
        refuse_non_finite(rows.x, rows.weights, features.names, missing=features.missing)

    def checked(self) -> Self:
        ops, x = self.ops, self.rows.x
        if not self.used or not ops.is_float(x.dtype):
            return self
        with ops.session():
            if isinstance(x, Csr) or not ops.holds(_is_finite(x)):
                self.refuse_non_finite()
        return self


@step
def _is_finite(x: Array) -> Array:
    """One quick pass. If the sum has merely overflowed, the search that follows finds nothing."""
    ops = backend_of(x)
    xp = ops.xp
    return xp.isfinite(xp.sum(x, dtype=xp.float32 if ops.bits(x.dtype) < 32 else None))


def read_batch(
    x: Any,
    weights: Any,
    feature_axis: FeatureAxis,
    wanted: Features | None = None,
    stacked: bool = False,
    missing: str = "raise",
) -> Batch:
    # Arrays in a list are the problems of a stack. Their other axes may then be pooled.
    is_pooled = isinstance(x, list | tuple) and feature_axis is not None
    data = Data(unmasked(x, missing), wanted, feature_axis=feature_axis)
    if wanted is not None and data.xarray is not None:
        feature_axis = data.axis  # Its dimensions may be in another order than the first batch's.
    if data.is_lazy:
        raise TypeError("a batch must be in memory; pass a Dask array to fit instead")
    check_same_index(data, weights)
    x, ops = data.samples(feature_axis, stacked), data.ops
    shape, stack = tuple(x.shape[:-1]), ()
    if stacked:
        stack = shape[:1] if is_pooled else shape[:-1]
    with ops.session():
        read = read_weights(weights, shape, stack, ops, data.precision)
        if not data.is_sparse:
            n = math.prod(shape[len(stack) :])
            x = ops.xp.reshape(x, (*stack, n, x.shape[-1]))
        if missing == "drop":
            read = without_incomplete_rows(Rows.of(x, None, data.precision), read)
        rows = Rows(x=x, weights=read.values, count=read.count, dtype=data.precision)
        rows = ops.beside(map_arrays(ops.stop_gradient, rows), x)
    features = dataclasses.replace(data.features(feature_axis, stacked), missing=missing)
    return Batch(rows, read.used, features)


def check_missing_in_batches(missing: str) -> None:
    check_choice("missing", missing, MISSING)
    if missing == "em":
        raise ValueError(
            "missing='em' reads all the rows many times, so it is not possible for batches; "
            "use missing='drop', or pass the whole array to fit"
        )


@dataclasses.dataclass(frozen=True)
class Stream:
    """The user's batches, read and checked. Empty ones are left out."""

    items: Iterable[Any]
    weights: Callable[[Any], Any] | None = None
    feature_axis: FeatureAxis = None
    progress: bool | None = None
    select: Callable[[Any], Any] | None = None
    stacked: bool = False
    missing: str = "raise"

    def __post_init__(self) -> None:
        check_missing_in_batches(self.missing)
        items: Any = self.items
        if is_frame(items) or (is_array(items) and items.ndim <= 2):
            raise TypeError("batches must be an iterable of arrays; pass a single array to fit")
        if self.weights is not None and not callable(self.weights):
            raise TypeError("weights must be a function from a batch to the weights of its rows")
        if self.select is not None and not callable(self.select):
            raise TypeError("select must be a function from a batch to its array")

    def __iter__(self) -> Iterator[Batch]:
        shape: tuple[int, ...] = ()
        features: Features | None = None
        for index, item in enumerate(with_progress(self.items, self.progress, "batch")):
            try:
                batch = self._read(item, features)
                shape = shape or batch.rows.shape
                _check_same_layout(batch.rows.shape, shape)
                # The labels may come with a later batch.
                features = batch.features if features is None else features.joined(batch.features)
                batch.checked()
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"batch {index}: {error}") from error
            if batch.used:
                yield batch

    def _read(self, item: Any, wanted: Features | None) -> Batch:
        weights = None if self.weights is None else self.weights(item)
        x = _data_of(item, self.stacked) if self.select is None else self.select(item)
        return read_batch(x, weights, self.feature_axis, wanted, self.stacked, self.missing)


def _check_same_layout(shape: tuple[int, ...], earlier: tuple[int, ...]) -> None:
    if shape[-1] != earlier[-1]:
        raise ValueError(f"it has {shape[-1]} features, but those before it have {earlier[-1]}")
    if shape[:-2] != earlier[:-2]:
        raise ValueError(
            f"it is a stack of shape {shape[:-2]}, but those before it are {earlier[:-2]}"
        )


def _data_of(item: Any, stacked: bool) -> Any:
    """The data of a loader's item: the array itself, or the first of a tuple or list."""
    if isinstance(item, Mapping):
        raise TypeError(
            f"it is a {type(item).__name__} with the keys {list_names(list(map(str, item)))}; "
            "pass select, a function that takes the array out of it"
        )
    is_record = isinstance(item, tuple | list) and item and len(getattr(item[0], "shape", ())) >= 2
    if not is_record:
        return item
    shapes = {getattr(part, "shape", None) for part in item}
    if len(shapes) > 1:
        return item[0]
    if stacked and (len(item) > 1 or len(item[0].shape) == 2):
        return item
    if len(item) > _MOST_ALIKE:
        raise ValueError(
            f"it holds {len(item)} arrays of one shape, which is ambiguous. Pass select, a "
            "function that takes one of them out, or stacked=True to fit each of them apart"
        )
    return item[0]
