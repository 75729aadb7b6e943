"""Where the features of the data lie, and what they are called."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

Names: TypeAlias = tuple[str, ...]
Labels: TypeAlias = tuple[Hashable, ...]
Axis: TypeAlias = int | tuple[int, ...] | None
# What users may pass. Text is the name of a dimension of an xarray.
FeatureAxis: TypeAlias = int | str | Sequence[int | str] | None

_MOST_LISTED = 100
_MOST_EXAMPLES = 5


@dataclasses.dataclass(frozen=True)
class Features:
    """All that a fit remembers of its input. It is hashable, as JAX needs.

    Attributes:
        axis: The axis of features, several that together are the features, or None for the last.
        shape: The sizes of those axes, if there are several.
        labels: For each of the axes, its column labels or coordinates, or None if it has none.
        levels: For each of the axes, the names of the levels of its pandas index.
        dimensions: The names of the axes in an xarray.
        library: The library of the frame or labelled array.
        missing: What is done with a row that holds NaN, as in `fit`.
    """

    axis: Axis = None
    shape: tuple[int, ...] | None = None
    labels: tuple[Labels | None, ...] = (None,)
    levels: tuple[Labels, ...] = ()
    dimensions: Labels = ()
    library: str | None = None
    missing: str = "raise"

    @property
    def is_labelled(self) -> bool:
        return all(labels is not None for labels in self.labels)

    @property
    def flat_labels(self) -> Labels | None:
        """One label for each feature. Over several axes, each is a tuple."""
        if not self.is_labelled:
            return None
        if len(self.labels) == 1:
            return self.labels[0]
        return tuple(itertools.product(*filter(None, self.labels)))

    @property
    def names(self) -> Names | None:
        """The labels as text, by which features are matched."""
        labels = self.flat_labels
        return None if labels is None else as_text(labels)

    def index(self, position: int | None = None) -> Any:
        """The labels of one of the axes, or of all the features, as a pandas index."""
        import pandas

        if position is None and len(self.labels) > 1:
            return pandas.MultiIndex.from_product(self.labels, names=self.dimensions)
        labels = list(self.labels[position or 0] or ())
        levels = self.levels[position or 0] if self.levels else (None,)
        if len(levels) > 1:
            return pandas.MultiIndex.from_tuples(labels, names=levels)
        return pandas.Index(labels, name=levels[0], tupleize_cols=False)

    def has_any(self, labels: Iterable[Hashable]) -> bool:
        return not set(self.names or ()).isdisjoint(map(str, labels))

    def joined(self, other: "Features") -> "Features":
        """The features of this data with `other`'s rows added, in this one's order."""
        if self.shape and other.shape and self.shape != other.shape:
            raise ValueError(f"features of shape {other.shape} cannot join those of {self.shape}")
        mine, theirs = self.dimensions, other.dimensions
        if mine != theirs and set(mine) == set(theirs):
            raise ValueError(f"features along {theirs} cannot join those along {mine}")
        if other.missing != "raise":
            self = dataclasses.replace(self, missing=other.missing)
        if other.is_labelled and not self.is_labelled and len(other.labels) == len(self.labels):
            return dataclasses.replace(other, axis=self.axis, missing=self.missing)
        return self


PLAIN = Features()  # Along the last axis, with no labels.


class HasFeatures:
    """What models and moments tell of the features that they were given."""

    features: Features

    @property
    def feature_axis(self) -> Axis:
        """The axis or axes that are taken for the features, or None for the last."""
        return self.features.axis

    @property
    def feature_names(self) -> Names | None:
        """The frame's column labels or the xarray's coordinates, as text, or None."""
        return self.features.names


def as_text(labels: Labels) -> Names:
    return tuple(map(str, labels))


def list_names(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    listed = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        return f"{listed} and {len(names) - most} more"
    return listed


def check_unique(names: Names, kind: str) -> None:
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"{kind} names must be unique, also when read as text: {list_names(repeated)}"
        )


def find_names(wanted: Names, found: Names, kind: str) -> list[int]:
    """The place of each wanted name among those found."""
    check_unique(wanted, kind)
    check_unique(found, kind)
    places = {name: i for i, name in enumerate(found)}
    if missing := [name for name in wanted if name not in places]:
        raise ValueError(
            f"missing {kind} {list_names(missing)}; found {list_names(found, _MOST_EXAMPLES)}"
        )
    return [places[name] for name in wanted]
