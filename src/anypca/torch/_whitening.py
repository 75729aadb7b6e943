"""ZCA whitening as a normalisation layer."""

from typing import Any

import torch

import anypca
from anypca._input.request import check_number
from anypca.torch._base import Layer, buffer_dtype, linear
from anypca.torch._distributed import all_reduce


class BatchWhitening(Layer):
    """Like BatchNorm, but it decorrelates the features too.

    In training each batch is whitened by its own statistics, with gradients through them. In
    evaluation running statistics are used.

    Args:
        num_features: The size of the feature axis.
        eps: Added to each variance.
        momentum: The newest batch's share of the running statistics, or None for a plain average.
        affine: Whether to learn a scale and a shift for each feature.
        feature_axis: 1 as in BatchNorm, or -1 for tokens.
        distributed: Whether the running statistics take in the batches of every rank of `group`.
    """

    running_mean: torch.Tensor
    running_covariance: torch.Tensor
    num_batches_tracked: torch.Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        *,
        feature_axis: int = 1,
        distributed: bool = False,
        group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, feature_axis)
        check_number("eps", eps, least=0)
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.distributed, self.group = distributed, group
        ones = torch.ones(num_features, device=device, dtype=dtype)
        self.register_parameter("weight", torch.nn.Parameter(ones) if affine else None)
        self.register_parameter("bias", torch.nn.Parameter(0 * ones) if affine else None)
        ones = ones.to(buffer_dtype(dtype))
        self.register_buffer("running_mean", 0 * ones)
        self.register_buffer("running_covariance", torch.diag(ones))
        self.register_buffer("num_batches_tracked", torch.tensor(0, device=device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self._features_last(x, self.in_features)
        if self.training:
            white = self._whiten_batch(rows)
        else:
            white = linear(rows - self.running_mean, self._running_matrix(), None)
        return self._like_input(white * self.weight + self.bias if self.affine else white, x)

    def extra_repr(self) -> str:
        return f"{self.in_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}"

    @torch.compiler.disable  # A fit chooses its route by the values.
    def _whiten_batch(self, rows: torch.Tensor) -> torch.Tensor:
        model = anypca.fit(rows, feature_axis=-1)
        with torch.no_grad():
            if self.distributed:
                pooled = all_reduce(anypca.moments(rows, feature_axis=-1), self.group)
                mean, covariance = pooled.mean, pooled.covariance()
            else:
                mean, covariance = model.mean, linear(model.loadings, model.loadings, None)
            self.num_batches_tracked += 1
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean += share * (mean - self.running_mean)
            self.running_covariance += share * (covariance - self.running_covariance)
        return model.whitening("zca", self.eps).transform(rows)

    def _running_matrix(self) -> torch.Tensor:
        covariance = self.running_covariance
        wide = covariance.cpu() if covariance.is_mps else covariance
        values, vectors = torch.linalg.eigh(wide.double())
        # A variance lost in the rounding of the running sums is taken to be that rounding.
        rounding = torch.finfo(covariance.dtype).eps * (vectors**2).mT @ wide.double().diagonal()
        gains = (torch.maximum(values, rounding) + self.eps).rsqrt().nan_to_num(posinf=0.0)
        return ((vectors * gains) @ vectors.mT).to(covariance.dtype).to(covariance.device)
