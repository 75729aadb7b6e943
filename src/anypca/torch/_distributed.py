"""Moments summed across the ranks of torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist

from anypca._fitting.moments import Moments


def all_reduce(moments: Moments, group: Any = None) -> Moments:
    """The sum of every rank's moments, the same on all of them. Every rank must call this.

    The result lies where this rank's moments did, and on the CPU if they were empty.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    # Sent from the CPU, since a pickled tensor would return to its sender's GPU.
    total: Any = moments.to(torch.zeros(1, dtype=torch.float64))
    # A binomial tree: in each round, every second rank still active hands over its sum.
    distance = 1
    while distance < size and rank % (2 * distance) == 0:
        if rank + distance < size:
            received: list[Any] = [None]
            dist.recv_object_list(received, group=group, group_src=rank + distance)
            total = _add(total, received[0])
        distance *= 2
    if rank:
        dist.send_object_list([total], group=group, group_dst=rank - distance)
    result = [total]
    dist.broadcast_object_list(result, group=group, group_src=0)
    if isinstance(result[0], ValueError):
        raise result[0]
    return result[0].to(moments.mean) if moments.n_samples else result[0]


def _add(first: Any, second: Any) -> Any:
    """An error travels as a value, so that every rank raises it and none waits for ever."""
    if isinstance(first, ValueError) or isinstance(second, ValueError):
        return first if isinstance(first, ValueError) else second
    try:
        return first + second
    except ValueError as error:
        return error
