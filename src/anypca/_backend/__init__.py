"""The only part of the core that names an array library."""

from anypca._backend.dispatch import backend_of, is_array, is_plain_array, opaque, step
from anypca._backend.portable import Array, Backend, DType
from anypca._backend.trees import Tree, map_arrays, static

__all__ = [
    "Array",
    "Backend",
    "DType",
    "Tree",
    "backend_of",
    "is_array",
    "is_plain_array",
    "map_arrays",
    "opaque",
    "static",
    "step",
]
