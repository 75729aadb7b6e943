"""PCA as a fixed layer."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

import anypca
from anypca._backend import backend_of, is_array
from anypca._data.rows import subtract
from anypca._fitting.batches import Stream, read_batch
from anypca._fitting.running import RunningMoments
from anypca._fitting.stream import moments_of_stream
from anypca._input.request import Request, check_choice, check_number
from anypca.torch._base import FEWEST_ROWS, Buffers, Layer, buffer_dtype, linear
from anypca.torch._distributed import all_reduce_call, check_group
from anypca.torch._migration import migrate, migrate_pickled, retired_hook
from anypca.torch._state import Method, buffer_shapes, buffers_of, mismatch, model_of
from anypca.torch._tracing import is_placeholder, untraced

# Above this width `fit` of one tensor keeps no d×d moments, since it can do without.
_WIDEST_MOMENTS = 4096
# Of the memory in which a stream's batches wait. A network may have a PCA on each of its layers.
_WAITING_SHARE = 1 / 8

# Layers that release 0.1.0 pickled look for these here.
_solve_if_possible = _after_loading = retired_hook


class PCA(Layer):
    """Projects onto principal components, which `fit` finds and keeps in buffers.

    The layer has no parameters, and gradients flow through it to its input. It compiles with
    `fullgraph=True`, and exports. A `state_dict` loads into a fresh layer of the same sizes,
    `whiten` and `eps`.

    Args:
        in_features: d, the size of the feature axis.
        n_components: k, how many components to keep, or None for all.
        whiten: None, "pca" or "zca". With "zca" the output has d features, and otherwise k.
        eps: Added to each variance before whitening.
        feature_axis: The axis of features: 1 for NCHW images. All others are pooled as samples.
        center: Whether a fit subtracts the mean, or one value per feature to subtract.
        standardize: Whether a fit scales features to unit variance, or one divisor per feature.
        ddof: A fit's variances divide by n - ddof.
        device: That of the buffers. A layer on the CPU moves to the data that it is fitted to.
        dtype: That of the buffers, which are float32 at least, and float64 after a float64 fit.

    Attributes:
        components: (k, d), orthonormal rows.
        explained_variance: (k,).
        explained_variance_ratio: (k,).

    Examples:
        >>> x = torch.randn(100, 32)
        >>> PCA(32, 8).fit(x)(x).shape
        torch.Size([100, 8])
    """

    # The output is (x - mean)·weightᵀ + bias.
    mean: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    # Its inverse is z·inverse_weightᵀ + inverse_bias + mean.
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
        whiten: Method | None = None,
        eps: float = 0,
        feature_axis: int = -1,
        center: bool | torch.Tensor = True,
        standardize: bool | torch.Tensor = False,
        ddof: float = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, feature_axis)
        request = Request(n_components, ddof=ddof)
        request.check_fixed_count("in a layer (see `PCA.from_model`)")
        if whiten is not None:
            check_choice("whiten", whiten, ("pca", "zca"))
        check_number("eps", eps, least=0)
        self.n_components = request.count(in_features, "in_features")
        self.out_features = in_features if whiten == "zca" else self.n_components
        self.whiten, self.eps = whiten, eps
        self._options: dict[str, Any] = {"center": center, "standardize": standardize, "ddof": ddof}

        self._seen: RunningMoments | None = _running()
        self._is_stale = False  # Whether there are rows that the buffers do not yet reflect.
        self._is_ready = False  # Set where `is_fitted` is known to be, to spare a wait for it.

        shapes = buffer_shapes(in_features, self.n_components, self.out_features)
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, device=device, dtype=buffer_dtype(dtype)))
        self.register_buffer("is_fitted", torch.tensor(False, device=device))

    @classmethod
    def from_model(
        cls,
        model: anypca.Model,
        *,
        whiten: Method | None = None,
        eps: float = 0,
        feature_axis: int | None = None,
    ) -> Self:
        """The layer for a fitted model.

        Args:
            model: The model of a single problem, in any library.
            whiten: None, "pca" or "zca".
            eps: Added to each variance before whitening.
            feature_axis: By default the model's, or the last axis if it has none.
        """
        if not isinstance(model, anypca.Model) or model.mean.ndim > 1:
            raise TypeError(f"a layer needs the Model of a single problem, not {model!r}")
        axis: Any = model.feature_axis if feature_axis is None else feature_axis
        if axis is None:
            axis = -1
        layer = cls(model.n_features, model.n_components, whiten=whiten, eps=eps, feature_axis=axis)
        layer._seen = None
        return layer._adopt(model)

    def to_model(self) -> anypca.Model:
        """The fit as a `Model`, on the layer's device, and sharing no memory with it.

        Its `transform` gives the scores before whitening. For the output of a layer that whitens,
        use `model.whitening(layer.whiten, layer.eps)`.

        Release 0.1.0 did not save the number of rows. After loading its `state_dict`, the model's
        `n_samples` is nominal, and so is the common factor in its `singular_values`.
        """
        self._require_fit()
        return model_of(self._buffers, self.feature_axis)

    def to_linear(self) -> torch.nn.Linear:
        """A plain layer on the last axis. Unlike this one, it loses digits to a very large mean."""
        self._require_fit()
        layer = torch.nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight = torch.nn.Parameter(self.weight.clone())
        layer.bias = torch.nn.Parameter(self.bias - linear(self.mean, self.weight))
        return layer

    @property
    def moments(self) -> anypca.Moments | None:
        """The statistics of all rows seen, or None if the fit came from elsewhere.

        They are not part of the `state_dict`. Set them to resume or restart `partial_fit`.
        """
        if self._seen is None:
            return None
        return untraced(self._seen.moments)

    @moments.setter
    def moments(self, value: anypca.Moments) -> None:
        self._check_width(value.n_features or self.in_features)
        self._seen = _running(value)
        self._mark(is_stale=bool(value.n_samples))

    @torch.compiler.disable
    def fit(
        self,
        data: torch.Tensor | Iterable[Any],
        *,
        weights: torch.Tensor | Callable[[Any], torch.Tensor] | None = None,
        distributed: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        progress: bool | None = None,
    ) -> Self:
        """Fit afresh, keeping no graph, and return the layer.

        Args:
            data: A tensor with d along `feature_axis`, or an iterable of such batches, or of tuples
                that start with one, as a DataLoader gives.
            weights: For a tensor, counts in its shape without the feature axis. For batches, a
                function from an item of `data` to those counts.
            distributed: Whether to fit the rows of every rank of `group`. All must then call this,
                and all get the same fit.
            group: The process group for `distributed`, or None for the default one.
            progress: Whether to show a bar for batches. By default long work shows one.
        """
        check_group(group, distributed)
        if distributed:
            moments = all_reduce_call(lambda: self._moments_of(data, weights, progress), group)
        elif self.in_features <= _WIDEST_MOMENTS or not is_array(data):
            moments = self._moments_of(data, weights, progress)
        else:
            return self._fit_without_moments(data, weights)
        model = moments.fit(self.n_components, **self._options)
        self.moments = moments
        return self._adopt(model)

    @torch.compiler.disable
    def partial_fit(self, x: torch.Tensor, *, weights: torch.Tensor | None = None) -> Self:
        """Add a batch, keeping no graph, and return the layer. The fit is solved when next needed.

        Args:
            x: Any number of samples, with d along `feature_axis`.
            weights: Counts, in the shape of `x` without the feature axis.
        """
        if self._seen is None:
            raise RuntimeError(
                "this layer's fit came without its running statistics. Set layer.moments to the "
                "saved ones, or to anypca.moments() to start afresh"
            )
        self._check_rows(x)
        batch = read_batch(x, weights, self.feature_axis).checked()
        self._seen.add(self._of_right_width(batch))
        self._mark(is_stale=True)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The scores of `x`, whitened if the layer whitens.

        Args:
            x: Any shape with d along `feature_axis`.

        Returns:
            A tensor with `out_features` along that axis, in the dtype and memory format of `x`.
        """
        self._require_fit()
        rows = self._features_last(x, self.in_features)
        centred = rows - self.mean if rows.is_floating_point() else subtract(rows, self.mean)
        return self._like_input(linear(centred, self.weight) + self.bias, x)

    def inverse(self, z: torch.Tensor) -> torch.Tensor:
        """The points whose outputs are `z`.

        Args:
            z: Any shape with `out_features` along `feature_axis`.

        Returns:
            A tensor with d along that axis, in the dtype and memory format of `z`.
        """
        self._require_fit()
        rows = self._features_last(z, self.out_features)
        rows = rows.to(torch.promote_types(rows.dtype, self.mean.dtype))
        centred = linear(rows, self.inverse_weight) + self.inverse_bias
        return self._like_input(centred + self.mean, z)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.n_components}, whiten={self.whiten!r}, eps={self.eps}, "
            f"feature_axis={self.feature_axis}"
        )

    # Reading data

    def _moments_of(self, data: Any, weights: Any, progress: bool | None) -> anypca.Moments:
        if not is_array(data):
            batches = Stream(data, weights, self.feature_axis, progress)
            return moments_of_stream(map(self._of_right_width, batches), tol=None)
        self._check_rows(data)
        return anypca.moments(data, weights=weights, feature_axis=self.feature_axis)

    def _fit_without_moments(self, x: torch.Tensor, weights: Any) -> Self:
        self._check_rows(x)
        options = {"weights": weights, "feature_axis": self.feature_axis, **self._options}
        with torch.no_grad():
            self._adopt(anypca.fit(x, self.n_components, **options))
        self._seen = None
        return self

    def _of_right_width(self, batch: Any) -> Any:
        self._check_width(batch.width)
        return batch

    def _check_rows(self, x: Any) -> None:
        if torch.is_tensor(x) and (x.is_meta or is_placeholder(x)):
            raise RuntimeError(
                "a PCA layer cannot be fitted to a tensor that has no values, as under export or "
                "vmap. Fit it beforehand, and remove any hook that feeds it"
            )
        if is_array(x) and x.ndim > 1:
            self._feature_axis_of(x, self.in_features)

    def _check_width(self, width: int) -> None:
        if width != self.in_features:
            raise ValueError(
                f"the data has {width} features, but the layer needs {self.in_features}. "
                f"It reads them along feature_axis={self.feature_axis}"
            )

    # Solving when the fit is needed

    def _require_fit(self) -> None:
        if not (self._is_ready or self._has_fit()):
            raise RuntimeError("this PCA layer is not fitted: call fit, or load a state_dict")

    @torch.compiler.assume_constant_result
    def _has_fit(self) -> bool:
        """The compiler runs this while it traces, and traces again for a layer that is stale."""
        self._catch_up()
        # The buffers may have been filled from outside, as DistributedDataParallel does.
        is_fitted = self._real_buffers()["is_fitted"]
        return untraced(lambda: bool(is_fitted))

    def __getattr__(self, name: str) -> Any:
        if self.__dict__.get("_is_stale") and name in self.__dict__["_buffers"]:
            self._catch_up()
        return super().__getattr__(name)

    def _refresh_buffers(self) -> None:
        fewest = max(self.n_components, FEWEST_ROWS)
        if self._seen is not None and self._seen.rows >= fewest:
            self._catch_up()

    def _mark(self, is_stale: bool) -> None:
        self._is_stale, self._is_ready = is_stale, False

    def _catch_up(self) -> None:
        if self._is_stale and (moments := self.moments) is not None:
            untraced(lambda: self._adopt(moments.fit(self.n_components, **self._options)))

    def _adopt(self, model: anypca.Model) -> Self:
        """Fill the buffers from a model."""
        self._is_stale, self._is_ready = False, True
        # Tensors made in inference mode could not be used in training afterwards.
        with torch.inference_mode(False), torch.no_grad():
            model = model.to(self._place_for(model))
            for name, value in buffers_of(model, self.whiten, self.eps).items():
                setattr(self, name, value.clone(memory_format=torch.contiguous_format))
        return self

    def _place_for(self, model: anypca.Model) -> torch.Tensor:
        """A tensor like the buffers to be. They stay on an accelerator, or else follow the data."""
        device, dtype = self.weight.device, self.weight.dtype
        if device.type in ("cpu", "meta"):
            device = model.mean.device if torch.is_tensor(model.mean) else "cpu"
        like = torch.zeros(1, device=device, dtype=dtype)
        if backend_of(model.mean).itemsize(model.mean.dtype) > like.itemsize:
            return like.to(backend_of(like).wide)
        return like

    # Loading

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migrate_pickled(self)

    def _load_from_state_dict(self, state: Buffers, prefix: str, *arguments: Any) -> None:
        if prefix + "is_fitted" not in state:
            super()._load_from_state_dict(state, prefix, *arguments)
            return
        migrate(self, state, prefix)
        is_fitted = bool(state[prefix + "is_fitted"])
        stored = state.get(prefix + "whitening")
        if is_fitted and stored is not None:
            complaint = mismatch(stored, self.whiten, self.eps)
            if complaint:
                *_, errors = arguments  # torch raises these together, once all layers have loaded.
                errors.append(f"{prefix}weight: {complaint}")
                return
        self._mark(is_stale=False)
        self._is_ready = is_fitted
        self._seen = None if is_fitted else _running()
        super()._load_from_state_dict(state, prefix, *arguments)


def _running(total: anypca.Moments | None = None) -> RunningMoments:
    return RunningMoments(total=total, share=_WAITING_SHARE)
