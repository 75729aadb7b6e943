"""Finding the backend of an array."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import array_api_compat as compat
import numpy as np

from anypca._backend.numpy import NUMPY
from anypca._backend.portable import Array, Backend

P = ParamSpec("P")
R = TypeVar("R")

_finders: dict[type, Callable[[Array], Backend]] = {}


def is_plain_array(value: Any) -> bool:
    """A quick test for the commonest dense arrays. Unlike the others, torch.compile can read it."""
    if type(value) is np.ndarray:
        return value.dtype.kind != "O"
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided


def is_array(value: object) -> bool:
    if is_plain_array(value):
        return True
    if not hasattr(value, "dtype"):
        return False
    # The class `numpy.float32`, which serves as a dtype, has an array's methods too.
    return not isinstance(value, type) and compat.is_array_api_obj(value)


def backend_of(x: Array) -> Backend:
    """The backend of an array's library and device, or of an object that has one as `ops`."""
    kind = type(x)
    if kind not in _finders:
        _finders[kind] = _finder_for(x)
    return _finders[kind](x)


def _finder_for(x: Array) -> Callable[[Array], Backend]:
    if hasattr(type(x), "ops"):
        return lambda holder: holder.ops
    if isinstance(x, np.ndarray | np.generic):
        return lambda _: NUMPY
    if compat.is_jax_array(x):
        from anypca._backend.jax import jax_backend

        return jax_backend
    if compat.is_torch_array(x):
        from anypca._backend.torch import torch_backend

        return lambda tensor: torch_backend(tensor.device)
    if compat.is_cupy_array(x):
        from anypca._backend.cupy import cupy_backend

        return lambda array: cupy_backend(array.device.id)
    xp, known = compat.array_namespace(x), dict[str, Backend]()
    return lambda array: known.setdefault(str(array.device), Backend(xp, array.device))


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Mark array code that reads no values, so that a backend may compile it as a whole.

    The backend is that of the first argument. Arguments are arrays, floats, or trees of them;
    anything else must be hashable, and is a constant of the compiled code.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return backend_of(args[0]).run(function, args, kwargs)

    return run


def opaque(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a call that reads values, so that `torch.compile` runs it eagerly, as one step."""
    hidden: list[Callable[P, R]] = []

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:  # It is slow to import, and nothing is compiling.
            return function(*args, **kwargs)
        if not hidden:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return hidden[0](*args, **kwargs)

    return run
