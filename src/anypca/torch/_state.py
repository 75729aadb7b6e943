"""A model as the buffers of a PCA layer, and back."""

import math
from typing import Literal

import torch

from anypca import Model
from anypca._linalg.basics import split_at_float32, two_floats
from anypca._model.assemble import assemble
from anypca.torch._base import Buffers, linear

Method = Literal["pca", "zca"]

# A `state_dict` holds its `whiten` as a place in this tuple.
_METHODS = (None, "pca", "zca")


def buffer_shapes(d: int, k: int, out_features: int) -> dict[str, tuple[int, ...]]:
    """The shapes of all buffers but `is_fitted`."""
    return {
        "mean": (d,),
        "weight": (out_features, d),
        "bias": (out_features,),
        "inverse_weight": (d, out_features),
        "inverse_bias": (d,),
        "components": (k, d),
        "explained_variance": (k,),
        "explained_variance_ratio": (k,),
        "whitening": (2,),
        # The rest of the model, for `to_model`.
        "scale": (d,),
        "column_sizes": (d,),
        "singular_values": (k,),
        "leftover_norm": (),
        "n_samples": (),
        "ddof": (),
        "epsilon": (),
    }


def buffers_of(model: Model, whiten: Method | None, eps: float) -> Buffers:
    """The buffers of a layer that applies this torch model."""
    forward = backward = model.components
    if whiten:
        forward, backward = model.whitening(whiten, eps).matrices()
    weight = forward / model.scale
    # The mean is kept to float32 and the rest goes to the bias, so that `.float()` loses nothing.
    mean, rest = split_at_float32(model.mean)
    rest = rest + model.mean_remainder
    return {
        "mean": mean,
        "weight": weight,
        "bias": -linear(rest, weight),
        "inverse_weight": (backward * model.scale).mT,
        "inverse_bias": rest,
        "components": model.components,
        "explained_variance": model.explained_variance,
        "explained_variance_ratio": model.explained_variance_ratio,
        "whitening": mean.new_tensor(whitening_code(whiten, eps)),
        "scale": model.scale,
        "column_sizes": model.column_sizes,
        "singular_values": model.singular_values,
        "leftover_norm": model.leftover_norm,
        "n_samples": mean.new_tensor(float(model.n_samples)),
        "ddof": mean.new_tensor(model.ddof),
        "epsilon": mean.new_tensor(max(float(model.epsilon), torch.finfo(mean.dtype).eps)),
        "is_fitted": torch.tensor(True, device=mean.device),
    }


def model_of(buffers: Buffers, feature_axis: int) -> Model:
    """The model that the buffers came from. It shares no memory with them."""
    k, d = buffers["components"].shape
    n_samples, ddof = float(buffers["n_samples"]), float(buffers["ddof"])
    divisor = math.sqrt(n_samples - ddof)
    mean, remainder = two_floats(buffers["mean"], buffers["inverse_bias"])
    return assemble(
        mean,
        buffers["components"].clone(),
        buffers["singular_values"] / divisor,
        noise_deviation=buffers["leftover_norm"] / (divisor * math.sqrt(max(d - k, 1))),
        n_samples=n_samples,
        ddof=ddof,
        scale=buffers["scale"].clone(),
        mean_remainder=remainder,
        column_sizes=buffers["column_sizes"].clone(),
        epsilon=float(buffers["epsilon"]),
        feature_axis=feature_axis,
    )


def whitening_code(whiten: Method | None, eps: float) -> tuple[int, float]:
    """`whiten` and `eps` as numbers, so that a `state_dict` holds only tensors."""
    return _METHODS.index(whiten), eps if whiten else 0


def mismatch(code: torch.Tensor, whiten: Method | None, eps: float) -> str | None:
    """Why weights saved with this code cannot be those of such a layer, or None if they can."""
    # A state may have been through float32 on its way.
    rounding = torch.finfo(torch.float32).eps
    if torch.allclose(code, code.new_tensor(whitening_code(whiten, eps)), rtol=rounding, atol=0):
        return None
    saved_method, saved_eps = code.tolist()
    saved = "another whiten or eps, or other sizes"
    if not math.isnan(saved_method):
        saved = f"whiten={_METHODS[int(saved_method)]!r}, eps={saved_eps:g}"
    return (
        f"the state_dict is that of a layer with {saved}, but this layer has whiten={whiten!r}, "
        f"eps={eps:g}. Make the layer as the saved one was made"
    )
