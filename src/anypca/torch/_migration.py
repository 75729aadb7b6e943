"""Bringing the layers' state from release 0.1.0 up to date.

This is the part of `anypca._saving.migrations` that needs torch.
"""

import math
from typing import Any

import torch

from anypca.torch._base import buffer_dtype
from anypca.torch._state import whitening_code

# How far, relative to their norm, stored weights may be from those that their fit implies.
_AGREEMENT = 1e-3
_PCA_KEYS = {
    "weight",
    "inverse_weight",
    "components",
    "explained_variance",
    "explained_variance_ratio",
}


def migrate(layer: Any, state: dict[str, torch.Tensor], prefix: str) -> None:
    """Add to a `state_dict`, or to a pickled layer's buffers, what release 0.1.0 did not store."""
    own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    added = {}
    for name in ("running_covariance_remainder", "running_factor"):
        if "running_covariance" in own and name not in own:
            added[name] = torch.zeros_like(own["running_covariance"])
    if hasattr(layer, "whiten") and own.keys() >= _PCA_KEYS and "whitening" not in own:
        added = _pca_additions(layer, own)
    state.update({prefix + key: value for key, value in added.items()})


def migrate_pickled(layer: Any) -> None:
    """Bring a layer that has just been unpickled up to date."""
    state = vars(layer)
    migrate(layer, state["_buffers"], prefix="")
    state.pop("_changes", None)
    for hooks in (state["_state_dict_pre_hooks"], state["_load_state_dict_post_hooks"]):
        for key in [key for key, hook in hooks.items() if hook is retired_hook]:
            del hooks[key]


def retired_hook(*_: Any) -> None:
    """Stands for the `state_dict` hooks of a pickled layer, whose work the layer now does."""


def _pca_additions(layer: Any, old: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    like, (k, d) = old["components"], old["components"].shape
    variances, shares = old["explained_variance"], old["explained_variance_ratio"]
    scale = _implied_scale(layer, old)
    whitening: tuple[float, float] = whitening_code(layer.whiten, layer.eps)
    if scale is None:
        scale, whitening = like.new_ones(d), (math.nan, math.nan)

    # The number of rows was not stored, so this is the fewest that give every direction variance.
    # Only the ZCA of k rows is invertible outside its k components, which shows in this trace.
    n_samples = d + 1
    if (old["weight"] * old["inverse_weight"].mT).sum() > k + 1 / 2:
        n_samples = max(k, 2)
    leftover = like.new_zeros(())
    if k < d and shares[0] > 0:
        leftover = variances[0] / shares[0] * (1 - shares.sum()).clamp(min=0)
    return {
        "scale": scale,
        "column_sizes": like.new_ones(d),  # Every direction is judged against the largest.
        "singular_values": variances.sqrt() * math.sqrt(n_samples - 1),
        "leftover_norm": leftover.sqrt() * math.sqrt(n_samples - 1),
        "n_samples": like.new_tensor(n_samples),
        "ddof": like.new_tensor(1),
        "epsilon": like.new_tensor(torch.finfo(buffer_dtype(like.dtype)).eps),
        "whitening": like.new_tensor(whitening),
    }


def _implied_scale(layer: Any, old: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """The features' divisors, if any explain the weights under the layer's `whiten` and `eps`."""
    components = old["components"].cpu().double()
    stored = old["inverse_weight"].mT.cpu().double()
    if stored.shape != (layer.out_features, layer.in_features):
        return None
    expected = components
    if layer.whiten:
        variances = old["explained_variance"].cpu().double()
        expected = (variances + layer.eps).sqrt()[:, None] * components
    if layer.whiten == "zca":
        stored = components @ stored

    tolerance = max(_AGREEMENT, torch.finfo(old["components"].dtype).eps) * expected.norm()
    fitted = (stored * expected).sum(0) / (expected**2).sum(0)
    for scale in (torch.ones_like(fitted), torch.where(fitted > 0, fitted, 1)):
        if (stored / scale - expected).norm() <= tolerance:
            return scale.to(old["components"])
    return None
