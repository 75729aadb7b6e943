"""PCA and ZCA whitening."""

import math
from typing import Any

from anypca._backend import Array, is_array, static, step
from anypca._input.features import FeatureAxis
from anypca._input.request import check_choice, check_number
from anypca._linalg.basics import hypot, nonzero
from anypca._linalg.orthogonal import project_out
from anypca._model.apply import Side, apply, features
from anypca._model.mapping import Mapping, per_problem


class Whitening(Mapping):
    """A linear map to unit covariance, as `Model.whitening` returns it.

    Its methods read their input as those of `Model` do.

    Attributes:
        method: "pca" or "zca".
        eps: What was added to each variance.
    """

    forward: Array  # Centred rows times forwardᵀ are white, and those times `backward` centred.
    backward: Array
    # For a ZCA of fewer components than features, the rotation back to the features.
    rotation: Array | None
    method: str = static()
    eps: float = static()
    outside_gain: Array  # For the directions that no component spans: 1/√eps, or 0.

    def transform(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The white rows.

        Args:
            x: (..., d), or with its features along the fit's `feature_axis`.
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            For "zca", an array of the shape of `x`. For "pca", one laid out as scores are.
        """
        return self._transform(x, feature_axis, check=True)

    def inverse_transform(self, z: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The points that have these white rows, in the units of the data.

        Args:
            z: Laid out as `transform` gives it.
            feature_axis: Where the features lie in the result, if not where the fit had them.
        """
        return apply(self, Whitening._colour, z, feature_axis, self._white(), features(self))

    def matrices(self) -> tuple[Array, Array]:
        """W and V: centred and scaled rows times Wᵀ are white, and white rows times V are those.

        Returns:
            Two arrays of shape (d, d) for "zca", or (k, d) for "pca".
        """
        if self.rotation is None:
            return self.forward, self.backward
        with self.ops.session():
            identity = self.ops.eye(self.n_features, self.mean.dtype)
            return self._zca(identity), self._inverse_zca(identity)

    def __repr__(self) -> str:
        return (
            f"Whitening({self.method!r}, {self.forward.shape[-2]} components of {self.n_features} "
            f"features, eps={self.eps:g}, {self.ops.describe(self.forward)})"
        )

    def _transform(self, x: Any, axis: FeatureAxis, check: bool) -> Any:
        return apply(self, Whitening._whiten, x, axis, features(self), self._white(), check)

    def _white(self) -> Side:
        if self.method == "zca":
            return features(self)
        return Side("components", self.forward.shape[-2])

    def _whiten(self, x: Array) -> Array:
        if self.rotation is None:
            return self._project(x, self.forward)
        return self._each_block(x, lambda block: self._zca(self._centre(block)))

    def _colour(self, z: Array) -> Array:
        if self.rotation is None:
            return self._restore(z, lambda block: self.ops.matmul(block, self.backward))
        return self._restore(z, self._inverse_zca)

    def _zca(self, rows: Array) -> Array:
        return self._stretch(rows, self.forward, self.outside_gain)

    def _inverse_zca(self, rows: Array) -> Array:
        return self._stretch(rows, self.backward, self.outside_gain * self.eps)

    def _stretch(self, rows: Array, scaled_components: Array, outside_gain: Array) -> Array:
        ops = self.ops
        result = ops.matmul(ops.matmul(rows, scaled_components.mT), self.rotation)
        if self.eps == 0 or (isinstance(outside_gain, float) and outside_gain == 0):
            return result
        # Twice, since the gain may be large enough to show the rounding of the first.
        outside = project_out(project_out(rows, self.rotation), self.rotation)
        return result + per_problem(outside_gain, 2) * outside


def whitening_of(model: Any, method: str, eps: float) -> Whitening:
    check_choice("method", method, ("pca", "zca"))
    check_number("eps", eps, least=0)
    k, d = model.components.shape[-2:]
    fuse = method == "zca" and k == d
    forward, backward = _matrices(model, math.sqrt(eps), eps == 0, fuse)
    outside_gain = 0.0
    if method == "zca" and eps > 0 and k < d:
        # An untruncated model of few rows has seen no variance outside its components.
        is_complete = model.max_components == k
        if is_array(is_complete):
            is_complete = model.ops.cast(is_complete, forward.dtype)
        outside_gain = is_complete / math.sqrt(eps)
    return Whitening(
        mean=model.mean,
        mean_remainder=model.mean_remainder,
        scale=model.scale,
        features=model.features,
        imputer=model.imputer,
        forward=forward,
        backward=backward,
        rotation=model.components if method == "zca" and not fuse else None,
        method=method,
        eps=float(eps),
        outside_gain=outside_gain,
    )


@step
def _matrices(model: Any, ridge: float, drop_null: bool, fuse: bool) -> tuple[Array, Array]:
    ops, components = model.ops, model.components
    xp = ops.xp
    deviations = model._deviations()
    is_live = ~model._is_null() if drop_null else xp.ones_like(deviations, dtype=xp.bool)
    roots = xp.where(is_live, hypot(deviations, ridge + xp.zeros_like(deviations)), 1.0)[..., None]
    live = ops.cast(is_live, roots.dtype)[..., None]
    forward, backward = live / roots * components, live * roots * components
    if model.ties is not None:
        # The divided differences of λ^(±1/2), in a form that holds at a tie.
        total = nonzero(model._deviation_of(model.total_norm))[..., None, None]
        shares = roots / total
        slopes = model.ties * live * live.mT / (shares + shares.mT)
        forward = forward - ops.matmul(slopes / nonzero(shares * shares.mT * total), components)
        backward = backward + ops.matmul(slopes * total, components)
        # The second-order terms of the same powers.
        relative = slopes / nonzero(shares)
        bend = ops.matmul(ops.matmul(relative, relative), components)
        forward, backward = forward + 3 * bend / (2 * roots), backward - bend * roots / 2
    if fuse:
        return ops.inner(components, forward), ops.inner(components, backward)
    return forward, backward
