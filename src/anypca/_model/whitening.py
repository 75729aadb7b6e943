"""PCA and ZCA whitening."""

import math
from typing import Any

from anypca._backend import Array, Tree, is_array, static, step
from anypca._input.features import FeatureAxis
from anypca._input.request import check_choice, check_number
from anypca._linalg.basics import hypot, nonzero
from anypca._linalg.orthogonal import project_out
from anypca._model.apply import Side, apply, features
from anypca._model.mapping import Mapping, per_problem


class Span(Tree):
    """Zeros that carry the derivatives of a model's components as one subspace.

    Those of single components grow as the gaps between variances shrink. In a ZCA they cancel,
    but their rounding does not, so it takes these instead.
    """

    turn: Array  # (k, d), of an orthonormal basis that starts as the components.
    coupling: Array  # (k, k), the change of the covariance in that basis, as shares of the total.
    is_given: Array  # (1,), 0 where these are only there to keep the structure of a tree.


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
    if method == "zca" and model.span is not None:
        model = _as_one_tie(model)
    forward, backward = _matrices(model, math.sqrt(eps), eps == 0, fuse)
    outside_gain = 0.0
    if method == "zca" and eps > 0 and k < d:
        # An untruncated model of few rows has seen no variance outside its components.
        is_complete = model.max_components == k
        if is_array(is_complete):
            is_complete = model.ops.cast(is_complete, forward.dtype)
        outside_gain = is_complete / math.sqrt(eps)
    return Whitening._centred_as(
        model,
        forward=forward,
        backward=backward,
        rotation=model.components if method == "zca" and not fuse else None,
        method=method,
        eps=float(eps),
        outside_gain=outside_gain,
    )


@step
def _as_one_tie(model: Any) -> Any:
    """An equal model, whose derivatives are those of its `span`."""
    ops, span = model.ops, model.span
    where, is_given = ops.xp.where, span.is_given > 0
    components, values, total = map(
        ops.stop_gradient, (model.components, model.singular_values, model.total_norm)
    )
    return model._replace(
        components=where(is_given[..., None], components + span.turn, model.components),
        singular_values=where(is_given, values, model.singular_values),
        total_norm=where(is_given[..., 0], total, model.total_norm),
        ties=where(is_given[..., None], span.coupling, model.ties),
    )


@step
def _matrices(model: Any, ridge: float, drop_null: bool, fuse: bool) -> tuple[Array, Array]:
    ops, components = model.ops, model.components
    xp = ops.xp
    deviations = model._deviations()
    is_live = ~model._is_null() if drop_null else xp.ones_like(deviations, dtype=xp.bool)
    roots = xp.where(is_live, hypot(deviations, ridge + xp.zeros_like(deviations)), 1.0)[..., None]
    live = ops.cast(is_live, roots.dtype)[..., None]
    forward = live / roots * components
    backward = live * roots * components
    if model.ties is not None:
        # The changes in the matrix's root and in its inverse, to second order, with no gaps.
        total = nonzero(model._deviation_of(model.total_norm))[..., None, None]
        shares = roots / total
        slopes = model.ties * live * live.mT / (shares + shares.mT)
        of_root = slopes - ops.matmul(slopes, slopes) / (shares + shares.mT)
        of_inverse = (ops.matmul(slopes, slopes / shares) - of_root) / shares / shares.mT
        forward = forward + ops.matmul(of_inverse / total, components)
        backward = backward + ops.matmul(of_root * total, components)
    if fuse:
        return ops.inner(components, forward), ops.inner(components, backward)
    return forward, backward
