"""Imported only while torch.compile reads code, since its decorator takes a second to load."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@torch.compiler.assume_constant_result
def as_constant(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which the compiler runs once instead of reading it."""
    return function(*args)
