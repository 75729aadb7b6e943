"""The batches of a stream: read and checked."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from anypca._backend import Array, Backend, DType, backend_of, is_array, step
from anypca._backend.sparse import Csr
from anypca._input.data import Data
from anypca._input.features import FeatureAxis, Features
from anypca._input.finite import refuse_non_finite
from anypca._input.frames import is_frame
from anypca._input.weights import check_same_index, read_weights
from anypca._view.base import Samples
from anypca._view.dense import DenseSamples
from anypca._view.sparse import SparseSamples


@dataclasses.dataclass(frozen=True)
class Batch:
    x: Array  # (n, d), dense or a `Csr`, with no gradient.
    weights: Array | None
    count: float
    used: int  # Rows of nonzero weight.
    dtype: DType  # That of the model.
    features: Features

    @property
    def ops(self) -> Backend:
        return backend_of(self.x)

    @property
    def width(self) -> int:
        return self.x.shape[1]

    def samples(self) -> Samples:
        if isinstance(self.x, Csr):
            return SparseSamples(self.x, self.weights, self.count, self.dtype)
        return DenseSamples(x=self.x, weights=self.weights, count=self.count, dtype=self.dtype)

    def refuse_non_finite(self) -> None:
        refuse_non_finite(self.x, self.weights, self.features.names)

    def checked(self) -> Self:
        ops = self.ops
        with ops.session():
            if self.count and (isinstance(self.x, Csr) or not ops.holds(_is_finite(self.x))):
                self.refuse_non_finite()
        return self


@step
def _is_finite(x: Array) -> Array:
    ops = backend_of(x)
    xp = ops.xp

    def check(block: Array) -> Array:
        block = ops.cast(block, ops.precision(x.dtype))
        return xp.isfinite(xp.max(block)) & xp.isfinite(xp.min(block))

    return ops.reduce_blocks(
        check, [x], ops.block_rows(4 * x.shape[1], least=x.shape[0]), xp.logical_and
    )


def read_batch(
    x: Any, weights: Any, feature_axis: FeatureAxis, wanted: Features | None = None
) -> Batch:
    data = Data(x, wanted, feature_axis=feature_axis)
    if wanted is not None and data.xarray is not None:
        feature_axis = data.axis  # Its dimensions may be in another order than the first batch's.
    if data.is_lazy:
        raise TypeError("a batch must be in memory; pass a Dask array to fit instead")
    check_same_index(data, weights)
    rows, ops = data.samples(feature_axis), data.ops
    shape = tuple(rows.shape[:-1])
    with ops.session():
        read = read_weights(weights, shape, (), ops, data.precision)
        if not data.is_sparse:
            rows = ops.xp.reshape(ops.stop_gradient(rows), (math.prod(shape), rows.shape[-1]))
        values = None if read.values is None else ops.beside(ops.stop_gradient(read.values), rows)
    features = data.features(feature_axis)
    return Batch(rows, values, float(read.least), read.used, data.precision, features)


class Stream:
    """The user's batches, read and checked. Empty ones are left out."""

    def __init__(
        self,
        items: Iterable[Any],
        weights: Callable[[Any], Any] | None = None,
        feature_axis: FeatureAxis = None,
        progress: bool | None = None,
    ) -> None:
        if is_frame(items) or (is_array(items) and items.ndim <= 2):  # type: ignore[attr-defined]
            raise TypeError("batches must be an iterable of arrays; pass a single array to fit")
        if weights is not None and not callable(weights):
            raise TypeError("weights must be a function from a batch to the weights of its rows")
        self.items, self.weights = items, weights
        self.feature_axis, self.progress = feature_axis, progress

    def __iter__(self) -> Iterator[Batch]:
        from tqdm import tqdm

        is_auto = self.progress is None
        disable = None if is_auto else not self.progress
        wanted, width = None, None
        with tqdm(
            self.items, "anypca", unit="batch", disable=disable, delay=2 * is_auto, leave=False
        ) as bar:
            for index, item in enumerate(bar):
                try:
                    weights = None if self.weights is None else self.weights(item)
                    batch = read_batch(_first_item(item), weights, self.feature_axis, wanted)
                    if width not in (None, batch.width):
                        raise ValueError(
                            f"it has {batch.width} features, but those before it have {width}"
                        )
                    wanted, width = (wanted or batch.features).joined(batch.features), batch.width
                    batch = batch.checked()
                except (TypeError, ValueError) as error:
                    kind = TypeError if isinstance(error, TypeError) else ValueError
                    raise kind(f"batch {index}: {error}") from error
                if batch.count:
                    yield batch


def _first_item(item: Any) -> Any:
    """The data of a loader's item: the array itself, or the first of a tuple or list."""
    is_record = isinstance(item, tuple | list) and item and hasattr(item[0], "shape")
    return item[0] if is_record and len(item[0].shape) >= 2 else item
