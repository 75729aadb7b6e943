"""ZCA whitening as a normalisation layer."""

import math
from typing import Any

import torch

import anypca
from anypca._backend import backend_of
from anypca._input.axes import is_integer
from anypca._input.request import check_number
from anypca.torch._base import FEWEST_ROWS, Buffers, Layer, buffer_dtype, linear
from anypca.torch._distributed import check_group, least, pooled, pooled_factor
from anypca.torch._migration import migrate, migrate_pickled
from anypca.torch._running import (
    is_widest,
    joined,
    moved_factor,
    needs_factor,
    whitening_matrix,
    widened,
)
from anypca.torch._tracing import is_exporting, untraced

_STATISTICS = (
    "running_mean",
    "running_covariance",
    "running_covariance_remainder",
    "running_factor",
)


class BatchWhitening(Layer):
    """Like BatchNorm, but it decorrelates the features too.

    In training each batch is whitened by the ZCA of its own statistics, with gradients through
    them. In evaluation the layer is a linear map, which is solved from the running statistics
    and kept until they change. That map compiles with `fullgraph=True`, and exports.

    Args:
        num_features: d, the size of the feature axis.
        eps: Added to each variance.
        momentum: The newest batch's share of the running statistics, or None for a plain average.
        affine: Whether to learn a scale and a shift for each feature.
        group_size: Whiten each run of this many features apart, which needs fewer rows and less
            time. It must divide `num_features`. None whitens all features together.
        feature_axis: 1 as in BatchNorm, or -1 for tokens. All other axes are pooled as samples.
        distributed: Whether the running statistics take in the batches of every rank of `group`.
            Each rank still whitens its batch by that batch's own statistics.
        group: The process group for `distributed`, or None for the default one.
        device: That of the parameters and buffers.
        dtype: That of the parameters. Buffers are float32 at least.

    Attributes:
        weight: (d,), the scale, or None without `affine`.
        bias: (d,), the shift, or None without `affine`.
        running_mean: (d,).
        running_covariance: (d, d), or (d / group_size, group_size, group_size).
        running_covariance_remainder: What rounding took from `running_covariance`.
        running_factor: A square root of `running_covariance`, kept up only where float64, or a
            device's widest dtype, has too few digits for the covariance itself.
        num_batches_tracked: How many batches the running statistics have taken in.

    Examples:
        >>> layer = BatchWhitening(32, group_size=8)
        >>> layer(torch.randn(16, 32, 7, 7)).shape
        torch.Size([16, 32, 7, 7])
    """

    running_mean: torch.Tensor
    running_covariance: torch.Tensor
    running_covariance_remainder: torch.Tensor
    running_factor: torch.Tensor
    num_batches_tracked: torch.Tensor
    group_size: int | None = None  # For a pickled layer that has none.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        group_size: int | None = None,
        feature_axis: int = 1,
        distributed: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, feature_axis)
        check_number("eps", eps, least=0)
        _check_momentum(momentum)
        check_group(group, distributed)
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.group_size, self.distributed, self.group = group_size, distributed, group

        for name in ("weight", "bias"):
            values = torch.empty(num_features, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if affine else None)
        mean = torch.empty(num_features, device=device, dtype=buffer_dtype(dtype))
        covariance = mean.new_empty(_covariance_shape(num_features, group_size))
        self.register_buffer("running_mean", mean)
        self.register_buffer("running_covariance", covariance)
        self.register_buffer("num_batches_tracked", torch.tensor(0, device=device))
        self.register_buffer("running_covariance_remainder", torch.empty_like(covariance))
        self.register_buffer("running_factor", torch.empty_like(covariance))
        self.reset_parameters()

    @property
    def num_features(self) -> int:
        """The size of the feature axis."""
        return self.in_features

    def reset_running_stats(self) -> None:
        """Forget every batch: the running mean becomes 0, and the covariance the identity."""
        self.running_mean.zero_()
        self.running_covariance.zero_()
        self.running_covariance.diagonal(dim1=-2, dim2=-1).fill_(1)
        self.running_covariance_remainder.zero_()
        self.running_factor.zero_()
        self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set the scale to 1 and the shift to 0."""
        self.reset_running_stats()
        if self.affine:
            torch.nn.init.ones_(self.weight)
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Whiten a batch.

        A training batch that holds an infinity or a NaN gives NaN, in the gradients too, and
        leaves the running statistics alone. So `GradScaler` skips that step.

        Args:
            x: Any shape with d along `feature_axis`. In training it needs two samples or more.

        Returns:
            A tensor with the shape, dtype and memory format of `x`.
        """
        rows = self._features_last(x, self.in_features)
        if self.training:
            white = self._whiten_batch(self._grouped(rows))
        else:
            white = linear(self._grouped(rows - self.running_mean), self._running_matrix())
        if self.group_size is not None:
            white = white.transpose(0, 1)
        white = white.reshape(rows.shape)
        if self.affine:
            white = white * self.weight + self.bias
        return self._like_input(white, x)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"group_size={self.group_size}, feature_axis={self.feature_axis}"
        )

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows (..., d) as one problem (n, d), or as a stack (groups, n, group_size)."""
        if self.group_size is None:
            return rows.reshape(-1, self.in_features)
        groups = self.in_features // self.group_size
        return rows.reshape(-1, groups, self.group_size).transpose(0, 1)

    # Training

    @torch.compiler.disable  # A fit chooses its route by the values.
    def _whiten_batch(self, rows: torch.Tensor) -> torch.Tensor:
        count = rows.shape[-2]
        self._check_count(count, rows.device)
        if backend_of(rows).holds(rows.isfinite()) is False:
            # The other ranks wait for this one's statistics, and the NaN tells them to skip too.
            unknown = widened(torch.full_like(self.running_covariance, math.nan))
            self._track(count, unknown[..., 0], unknown)
            return rows * math.nan
        model = anypca.fit(rows, stacked=self.group_size is not None)
        loadings = widened(model.loadings.detach())
        mean = widened(model.mean.detach()) + model.mean_remainder.detach()
        self._track(count, mean, loadings)
        return model.whitening("zca", self.eps).transform(rows)

    def _check_count(self, count: int, device: torch.device) -> None:
        if self.distributed:
            count = least(count, device, self.group)  # So that all ranks raise, and none waits.
        if count < FEWEST_ROWS:
            raise ValueError(
                f"BatchWhitening needs at least {FEWEST_ROWS} samples in training, but a batch "
                f"has {count}. Call eval(), or drop a short last batch with drop_last=True"
            )

    def _track(self, count: int, own_mean: torch.Tensor, loadings: torch.Tensor) -> None:
        """Move the running statistics towards a batch's, unless that would make them infinite."""
        mean, covariance = own_mean, linear(loadings, loadings)
        if self.distributed:
            mean, covariance = pooled(count, mean, covariance, self.group)
        share = self.momentum
        if share is None:
            share = 1 / widened(self.num_batches_tracked + 1)
        before = joined(self.running_covariance, self.running_covariance_remainder)
        covariance = (1 - share) * before + share * covariance
        if is_widest(self.running_covariance) and self._needs_factor(covariance):
            rows = loadings.mT
            if self.distributed:
                rows = pooled_factor(count, own_mean - mean, rows, self.group)
            self.running_factor.copy_(moved_factor(self.running_factor, before, rows, share))
            covariance = linear(self.running_factor.mT, self.running_factor.mT)
        mean = (1 - share) * widened(self.running_mean) + share * mean.flatten()

        rounded = covariance.to(self.running_covariance.dtype)
        is_finite = rounded.isfinite().all()
        for buffer, value in (
            (self.running_mean, mean),
            (self.running_covariance, rounded),
            (self.running_covariance_remainder, covariance - rounded),
        ):
            buffer.copy_(torch.where(is_finite, value, buffer))
        self.num_batches_tracked.add_(is_finite)

    def _needs_factor(self, covariance: torch.Tensor) -> bool:
        is_needed = needs_factor(covariance, self.eps)
        if self.distributed:  # So that no rank waits alone, even if their statistics differ.
            return not least(int(not is_needed), covariance.device, self.group)
        return is_needed

    # Evaluation

    def _running_matrix(self) -> torch.Tensor:
        if is_exporting() or torch.jit.is_tracing():
            return self._constant_matrix()
        return whitening_matrix(*(getattr(self, name) for name in _STATISTICS), self.eps)

    @torch.compiler.assume_constant_result
    def _constant_matrix(self) -> torch.Tensor:
        """The matrix as it is now, so that an exported graph has no step that needs anypca."""
        buffers = self._real_buffers()
        statistics = [buffers[name] for name in _STATISTICS]
        return untraced(lambda: whitening_matrix(*statistics, self.eps))

    # Loading

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrate_pickled(self)

    def _load_from_state_dict(self, state: Buffers, prefix: str, *arguments: Any) -> None:
        migrate(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)


def _check_momentum(momentum: float | None) -> None:
    if momentum is None:
        return
    check_number("momentum", momentum)
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be between 0 and 1, or None, but is {momentum!r}")


def _covariance_shape(num_features: int, group_size: int | None) -> tuple[int, ...]:
    if group_size is None:
        return (num_features, num_features)
    if not is_integer(group_size) or group_size < 1 or num_features % group_size:
        raise ValueError(
            f"group_size must be a positive divisor of num_features = {num_features}, "
            f"but is {group_size!r}"
        )
    return (num_features // group_size, group_size, group_size)
