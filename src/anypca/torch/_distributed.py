"""Statistics summed across the ranks of torch.distributed."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from anypca import Moments


def all_reduce(moments: Moments, group: "dist.ProcessGroup | None" = None) -> Moments:
    """The sum of every rank's moments, the same on all of them. Every rank must call this.

    It sends pickled objects, so under NCCL call `torch.cuda.set_device` first.

    Args:
        moments: This rank's moments, of any library. They may be empty.
        group: The process group, or None for the default one.

    Returns:
        The sum, which lies where this rank's moments did, and on the CPU if they were empty.

    Raises:
        ValueError: On every rank, if the ranks' features do not agree.
    """
    check_group(group, distributed=True)
    # Sent from the CPU, since a pickled tensor would return to its sender's GPU.
    total = _total(moments.to(torch.zeros(1, dtype=torch.float64)), group)
    if not moments.n_samples:
        return total
    return total.to(moments.mean)


def all_reduce_call(gather: Callable[[], Moments], group: "dist.ProcessGroup | None") -> Moments:
    """`all_reduce(gather())`, where bad data on one rank raises on all of them."""
    try:
        moments = gather()
    except ValueError as error:
        return _total(ValueError(f"rank {dist.get_rank(group)}: {error}"), group)
    return all_reduce(moments, group)


def _total(total: Moments | ValueError, group: "dist.ProcessGroup | None") -> Moments:
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    # A binomial tree: in each round, every second rank still active hands over its sum.
    distance = 1
    while distance < size and rank % (2 * distance) == 0:
        if rank + distance < size:
            received = [total]
            dist.recv_object_list(received, group=group, group_src=rank + distance)
            total = _add(total, received[0])
        distance *= 2
    if rank:
        dist.send_object_list([total], group=group, group_dst=rank - distance)

    shared = [total]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    (total,) = shared
    if isinstance(total, ValueError):
        raise total
    return total


def pooled(
    count: int, mean: torch.Tensor, covariance: torch.Tensor, group: "dist.ProcessGroup | None"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean (..., d) and covariance (..., d, d) of every rank's rows, from those of its own.

    Unlike `all_reduce`, this stays on the device, and a NaN on one rank reaches all of them.
    """
    total = _sum(mean.new_tensor(count), group)
    whole_mean = _sum(count * mean, group) / total
    shift = mean - whole_mean
    scatter = (count - 1) * covariance + count * shift[..., :, None] * shift[..., None, :]
    return whole_mean, _sum(scatter, group) / (total - 1)


def pooled_factor(
    count: int, shift: torch.Tensor, factor: torch.Tensor, group: "dist.ProcessGroup | None"
) -> torch.Tensor:
    """A factor of the pooled covariance, from this rank's and its mean less the pooled one."""
    rows = torch.cat([count**0.5 * shift[..., None, :], (count - 1) ** 0.5 * factor], dim=-2)
    missing = factor.shape[-1] - factor.shape[-2]  # All ranks must send the same shape.
    rows = torch.nn.functional.pad(rows, (0, 0, 0, missing)).contiguous()
    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, rows, group=group)
    return torch.cat(parts, dim=-2) / (_sum(shift.new_tensor(count), group) - 1).sqrt()


def least(count: int, device: torch.device, group: "dist.ProcessGroup | None") -> int:
    """The smallest count of any rank."""
    smallest = torch.tensor(count, device=device)
    dist.all_reduce(smallest, dist.ReduceOp.MIN, group)
    return int(smallest)


def check_group(group: object, distributed: bool) -> None:
    """Refuse a `group` that would have no effect."""
    if group is None:
        return
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a process group of torch.distributed, but is {group!r}. "
            "To whiten runs of features apart, use group_size of BatchWhitening"
        )
    if not distributed:
        raise ValueError("a process group is used only with distributed=True")


def _sum(term: torch.Tensor, group: "dist.ProcessGroup | None") -> torch.Tensor:
    total = term.contiguous()
    dist.all_reduce(total, group=group)
    return total


def _add(first: Moments | ValueError, second: Moments | ValueError) -> Moments | ValueError:
    """An error travels as a value, so that every rank raises it and none waits for ever."""
    if isinstance(first, ValueError):
        return first
    if isinstance(second, ValueError):
        return second
    try:
        return first + second
    except ValueError as error:
        return error
