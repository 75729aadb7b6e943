"""PCA as a fixed layer."""

from typing import Any, Self

import torch

import anypca
from anypca._backend import is_array
from anypca._fitting.batches import Stream, read_batch
from anypca._fitting.gatherer import Gatherer
from anypca._fitting.stream import gather
from anypca._input.request import Request, check_choice, check_number
from anypca._linalg.basics import split_at_float32
from anypca.torch._base import Layer, buffer_dtype, linear
from anypca.torch._distributed import all_reduce

# Above this width `fit` of one tensor keeps no d×d moments, since it can do without.
_MOST_MOMENTS = 4096


class PCA(Layer):
    """Projects onto principal components, which `fit` finds and keeps in buffers.

    Args:
        in_features: The size of the feature axis.
        n_components: How many components to keep, or None for all.
        whiten: None, "pca" or "zca". With "zca" the output has `in_features` features.
        eps: Added to each variance before whitening.
        feature_axis: The axis of features. All others are pooled as samples.
        center, standardize, ddof: As in `anypca.fit`.
    """

    mean: torch.Tensor
    weight: torch.Tensor  # The output is (x - mean)·weightᵀ + bias.
    bias: torch.Tensor
    inverse_weight: torch.Tensor
    inverse_bias: torch.Tensor
    components: torch.Tensor
    explained_variance: torch.Tensor
    explained_variance_ratio: torch.Tensor
    is_fitted: torch.Tensor

    def __init__(
        self,
        in_features: int,
        n_components: int | None = None,
        *,
        whiten: str | None = None,
        eps: float = 0,
        feature_axis: int = -1,
        center: Any = True,
        standardize: Any = False,
        ddof: float = 1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, feature_axis)
        request = Request(n_components, ddof=ddof)
        request.check_fixed_count("in a layer (see `PCA.from_model`)")
        if whiten is not None:
            check_choice("whiten", whiten, ("pca", "zca"))
        check_number("eps", eps, least=0)
        d, k = in_features, request.count(in_features, "in_features")
        self.n_components, self.out_features = k, d if whiten == "zca" else k
        self.whiten, self.eps = whiten, eps
        self._options = {"center": center, "standardize": standardize, "ddof": ddof}
        shapes = {
            "mean": (d,),
            "weight": (self.out_features, d),
            "bias": (self.out_features,),
            "inverse_weight": (d, self.out_features),
            "inverse_bias": (d,),
            "components": (k, d),
            "explained_variance": (k,),
            "explained_variance_ratio": (k,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, device=device, dtype=buffer_dtype(dtype)))
        self.register_buffer("is_fitted", torch.tensor(False, device=device))
        self._seen: Gatherer | None = _gatherer()
        self._is_stale = False  # Whether there are rows that the buffers do not yet reflect.
        self._is_ready = False  # A copy of `is_fitted` that needs no wait for the device.
        self._changes = 0
        self.register_state_dict_pre_hook(_solve_if_possible)
        self.register_load_state_dict_post_hook(_after_loading)

    @classmethod
    def from_model(
        cls,
        model: anypca.Model,
        *,
        whiten: str | None = None,
        eps: float = 0,
        feature_axis: int | None = None,
    ) -> Self:
        """The layer for a model fitted on any backend."""
        if not isinstance(model, anypca.Model) or model.mean.ndim > 1:
            raise TypeError(f"a layer needs the Model of a single problem, not {model!r}")
        axis = model.feature_axis if feature_axis is None else feature_axis
        options = {"whiten": whiten, "eps": eps, "feature_axis": -1 if axis is None else axis}
        layer = cls(model.n_features, model.n_components, **options)  # type: ignore[arg-type]
        layer._seen = None
        return layer._adopt(model)

    @property
    def moments(self) -> anypca.Moments | None:
        """The statistics of all rows seen, or None if the fit came from elsewhere.

        They are not part of the `state_dict`. Set them to resume or restart `partial_fit`.
        """
        return None if self._seen is None else self._seen.moments()

    @moments.setter
    def moments(self, value: anypca.Moments) -> None:
        self._check_width(value.n_features or self.in_features)
        self._seen = _gatherer(value)
        self._mark(is_stale=bool(value.n_samples))

    def fit(
        self,
        data: Any,
        *,
        weights: Any = None,
        distributed: bool = False,
        group: Any = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit afresh to a tensor, or to an iterable of batches such as a DataLoader.

        `weights` is as in `anypca.fit` for a tensor, and as in `anypca.fit_stream` for batches.
        With `distributed`, every rank of `group` calls this, and all get the fit of all rows.
        """
        if not is_array(data):
            batches = Stream(data, weights, self.feature_axis, progress)
            moments = gather(batches, tol=None)
        elif self.in_features <= _MOST_MOMENTS or distributed:
            moments = anypca.moments(data, weights=weights, feature_axis=self.feature_axis)
        else:
            self._features_last(data, self.in_features)
            options = {"weights": weights, "feature_axis": self.feature_axis, **self._options}
            with torch.no_grad():
                self._adopt(anypca.fit(data, self.n_components, **options))
            self._seen = None
            return self
        if distributed:
            moments = all_reduce(moments, group)
        model = moments.fit(self.n_components, **self._options)
        self.moments = moments
        return self._adopt(model)

    def partial_fit(self, x: torch.Tensor, *, weights: Any = None) -> Self:
        """Add a batch of any size, keeping no graph. The fit is solved when it is next needed."""
        if self._seen is None:
            raise RuntimeError(
                "this layer's fit came without its running statistics. Set layer.moments to the "
                "saved ones, or to anypca.moments() to start afresh"
            )
        batch = read_batch(x, weights, self.feature_axis).checked()
        self._check_width(batch.width)
        self._seen.add(batch)
        self._mark(is_stale=True)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._require_fit()
        rows = self._features_last(x, self.in_features)
        if rows.dtype == torch.bool:
            rows = rows.to(self.mean.dtype)
        return self._like_input(linear(rows - self.mean, self.weight, self.bias), x)

    def inverse(self, z: torch.Tensor) -> torch.Tensor:
        """The points whose outputs are `z`."""
        self._require_fit()
        rows = self._features_last(z, self.out_features)
        rows = rows.to(torch.promote_types(rows.dtype, self.mean.dtype))
        return self._like_input(linear(rows, self.inverse_weight, self.inverse_bias) + self.mean, z)

    def to_linear(self) -> torch.nn.Linear:
        """A plain layer on the last axis. Unlike this one, it loses digits to a very large mean."""
        self._require_fit()
        layer = torch.nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight = torch.nn.Parameter(self.weight.clone())
        layer.bias = torch.nn.Parameter(linear(-self.mean, self.weight, self.bias))
        return layer

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.n_components}"
        return f"{sizes}, whiten={self.whiten!r}, feature_axis={self.feature_axis}"

    def __getattr__(self, name: str) -> Any:
        if self.__dict__.get("_is_stale") and name in self._buffers:
            self._catch_up()
        return super().__getattr__(name)

    def _check_width(self, width: int) -> None:
        if width != self.in_features:
            raise ValueError(
                f"the data has {width} features, but the layer needs {self.in_features}"
            )

    def _mark(self, is_stale: bool) -> None:
        self._is_stale, self._is_ready, self._changes = is_stale, False, self._changes + 1

    def _require_fit(self) -> None:
        if not self._has_fit(self._changes):
            raise RuntimeError("this PCA layer is not fitted: call fit, or load a state_dict")

    @torch.compiler.assume_constant_result
    def _has_fit(self, _changes: int) -> bool:
        """The compiler runs this while it traces, and traces again when `_changes` moves on."""
        if not self._is_ready:
            self._catch_up()
            # Another process may have filled the buffers, as DistributedDataParallel does.
            self._is_ready = self._is_ready or bool(self.is_fitted)
        return self._is_ready

    def _catch_up(self) -> None:
        if self._is_stale and self._seen is not None:
            self._adopt(self._seen.moments().fit(self.n_components, **self._options))

    def _adopt(self, model: anypca.Model) -> Self:
        """Fill the buffers. They stay on an accelerator, and otherwise follow the data."""
        self._is_stale, self._is_ready = False, True
        like, is_single = self.weight, model.ops.itemsize(model.mean.dtype) == 4
        if like.device.type in ("cpu", "meta"):
            like = like.new_zeros(
                1, device=model.mean.device if torch.is_tensor(model.mean) else "cpu"
            )
        # Tensors made in inference mode could not be used in training afterwards.
        with torch.inference_mode(False), torch.no_grad():
            model = model.to(like if is_single or like.is_mps else like.new_zeros(1).double())
            for name, value in _buffers_of(model, self.whiten, self.eps).items():
                setattr(self, name, value.clone(memory_format=torch.contiguous_format))
        return self


def _gatherer(total: anypca.Moments | None = None) -> Gatherer:
    return Gatherer(total=total, share=1 / 8)  # A network may have one on each of its layers.


def _buffers_of(model: anypca.Model, whiten: str | None, eps: float) -> dict[str, torch.Tensor]:
    forward = backward = model.components
    if whiten:
        forward, backward = model.whitening(whiten, eps).matrices()
    # The mean is kept to float32 and the rest goes to the bias, so that `.float()` loses nothing.
    mean, rest = split_at_float32(model.mean)
    rest, weight = rest + model.mean_remainder, forward / model.scale
    return {
        "mean": mean,
        "weight": weight,
        "bias": -linear(rest, weight, None),
        "inverse_weight": (backward * model.scale).mT,
        "inverse_bias": rest,
        "components": model.components,
        "explained_variance": model.explained_variance,
        "explained_variance_ratio": model.explained_variance_ratio,
        "is_fitted": torch.tensor(True, device=mean.device),
    }


def _solve_if_possible(layer: PCA, *_: Any) -> None:
    if layer._seen is not None and layer._seen.count >= max(layer.n_components, 2):
        layer._catch_up()


def _after_loading(layer: PCA, _: Any) -> None:
    layer._is_stale = False
    layer._is_ready = bool(layer.is_fitted)
    layer._seen = None if layer._is_ready else _gatherer()
