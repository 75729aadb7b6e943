"""Immutable records of arrays, which JAX knows as pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from anypca._backend.dispatch import backend_of, is_array
from anypca._backend.portable import Backend

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds no array, and so stays a constant under tracing."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Tree:
    """Subclasses are frozen dataclasses."""

    kinds: ClassVar[list[type]] = []

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)
        Tree.kinds.append(cls)

    @property
    def ops(self) -> Backend:
        """The backend of the first field."""
        return backend_of(next(iter(vars(self).values())))

    def _replace(self, **changes: Any) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Loading the JAX backend is what makes these classes pytrees in a new process.
        map_arrays(backend_of, self)


def map_arrays(function: Callable[[Any], Any], tree: T) -> T:
    """A copy of a tree, tuple, dict or array with `function` applied to every array in it."""
    if isinstance(tree, Tree):
        return tree._replace(**{key: map_arrays(function, v) for key, v in vars(tree).items()})
    if isinstance(tree, tuple):
        return tuple(map_arrays(function, item) for item in tree)  # type: ignore[return-value]
    if isinstance(tree, dict):
        return {key: map_arrays(function, v) for key, v in tree.items()}  # type: ignore[return-value]
    return function(tree) if is_array(tree) else tree
