"""Working on real values while torch exports, compiles or transforms a layer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from anypca._backend.torch_transforms import is_plain, is_traced

T = TypeVar("T")


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether a tracer or `vmap` has put this tensor in the place of a real one."""
    return not tensor.is_meta and is_traced(tensor)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """The compiler of torch 2.11 would answer yes for itself, so it is made to run the question."""
    return torch.compiler.is_exporting()


def untraced(work: Callable[[], T]) -> T:
    """`work()`, unseen by any tracer, so that its tensors are real and may outlive the trace."""
    if not _is_tracing():
        return work()
    # Tracers and the transforms of `torch.func` act only on the thread that began them.
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(work).result()


def _is_tracing() -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    probe = torch.empty(0, device="cpu")
    return is_placeholder(probe) or not is_plain(probe)
