"""Finding the backend of an array."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import array_api_compat as compat
import numpy as np

from anypca._backend.numpy import NUMPY
from anypca._backend.portable import Array, Backend

P = ParamSpec("P")
R = TypeVar("R")

_known: dict[tuple[type, Any], Backend] = {}


def is_array(value: object) -> bool:
    if type(value) is np.ndarray:
        return True
    # The class `numpy.float32`, which serves as a dtype, has an array's methods too.
    return not isinstance(value, type) and compat.is_array_api_obj(value)


def backend_of(x: Array) -> Backend:
    """The backend of an array's library and device, or of an object that has one as `ops`."""
    if type(x) is np.ndarray:
        return NUMPY
    if hasattr(type(x), "ops"):
        return x.ops
    if compat.is_jax_array(x):
        from anypca._backend.jax import JAX

        return JAX
    key = (type(x), str(compat.device(x)))
    if key not in _known:
        _known[key] = _create(x)
    return _known[key]


def _create(x: Array) -> Backend:
    if compat.is_numpy_array(x):
        return NUMPY
    if compat.is_torch_array(x):
        from anypca._backend.torch import torch_backend

        return torch_backend(x.device)
    if compat.is_cupy_array(x):
        from anypca._backend.cupy import CupyBackend

        return CupyBackend(x.device)
    return Backend(compat.array_namespace(x), compat.device(x))


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Mark array code that reads no values, so that a backend may compile it as a whole.

    It runs in the session of its first argument's backend. Arguments are arrays, floats, or
    trees of them; anything else must be hashable, and is a constant of the compiled code.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return backend_of(args[0]).run(function, args, kwargs)

    return run
