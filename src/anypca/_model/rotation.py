"""Varimax and promax rotations of a model's components."""

import math
from collections.abc import Callable
from typing import Any

from anypca._backend import Array, DType, backend_of, static, step
from anypca._contract import warn
from anypca._input.features import FeatureAxis
from anypca._input.request import check_choice
from anypca._linalg.basics import length, nonzero, squared_norms
from anypca._model.apply import Side, apply, features, labelled_loadings
from anypca._model.mapping import Mapping
from anypca._model.signs import leading_signs

_PROMAX_POWER = 4
# Progress is measured over a round of steps, since a single one may move less than its rounding.
_STEPS_IN_ROUND = 16
_MOST_ROUNDS = 64
_MOST_SWEEPS = 1000
# A round that moves less than epsilon to this power, and no less than the last, is rounding.
_SETTLED_POWER = 0.75
# Undamped, the steps swing for ever about a structure that is perfectly simple.
_DAMPING = 0.25
# Where the criterion is flat, rounding alone would set the angle in a plane.
_PLANE_DAMPING = 1e-3
# Symmetric data can put the start exactly on a minimum, which no step would leave.
_NUDGE = 1e-3


class Rotation(Mapping):
    """Rotated components, as `Model.rotate` returns them.

    They span the same subspace as the model's. They are ordered by `explained_variance`, and the
    largest loading of each is positive. The methods read their input as those of `Model` do.

    Attributes:
        method: "varimax" or "promax".
        correlations: (k, k), of the scores. For varimax it is the identity.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> anypca.fit(x, 2, standardize=True).rotate("varimax").loadings.shape
        (5, 2)
    """

    forward: Array  # Centred rows times forwardᵀ are scores, and those times `backward` centred.
    backward: Array
    correlations: Array
    method: str = static()

    @property
    def n_components(self) -> int:
        """k, the number of components."""
        return self.forward.shape[-2]

    @property
    def loadings(self) -> Any:
        """(d, k): each feature's weights on the scores, which for promax is the pattern matrix.

        It is labelled if a frame or an xarray was fitted.
        """
        return labelled_loadings(self.backward.mT, self.features, self._components())

    @property
    def explained_variance(self) -> Array:
        """(k,): the sum of each component's squared loadings, descending.

        For varimax these add up to the model's. For promax they do not, as the scores correlate.
        """
        with self.ops.session():
            return squared_norms(self.backward)

    def transform(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The scores, each of which has unit variance on the fitted data.

        Args:
            x: (..., d), or with its features along the fit's `feature_axis`.
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            `x` with k scores in place of the features.
        """
        return apply(self, Rotation._scores, x, feature_axis, features(self), self._components())

    def inverse_transform(self, z: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The points that have these scores, in the units of the data.

        Args:
            z: (..., k), laid out as `transform` gives it.
            feature_axis: Where the features lie in the result, if not where the fit had them.
        """
        return apply(self, Rotation._points, z, feature_axis, self._components(), features(self))

    def __repr__(self) -> str:
        return (
            f"Rotation({self.method!r}, {self.n_components} components of {self.n_features} "
            f"features, {self.ops.describe(self.forward)})"
        )

    def _components(self) -> Side:
        return Side("components", self.n_components, prefix="RC")

    def _scores(self, x: Array) -> Array:
        return self._project(x, self.forward)

    def _points(self, z: Array) -> Array:
        return self._restore(z, lambda block: self.ops.matmul(block, self.backward))


def rotation_of(model: Any, method: str) -> Rotation:
    check_choice("method", method, ("varimax", "promax"))
    ops = model.ops
    with ops.session():
        is_live = ops.holds(~model._is_null())
        if is_live is None:
            raise ValueError("rotate repeats until it converges, which tracing does not allow")
        if not is_live:
            raise ValueError(
                "a component with no variance cannot be rotated; keep fewer, as "
                "model.truncate(model.components_for(1)) does"
            )
        turn = _varimax(_normalised_loadings(model))
        forward, backward, correlations = _matrices(model, turn, method == "promax")
    return Rotation._centred_as(
        model, forward=forward, backward=backward, correlations=correlations, method=method
    )


@step
def _normalised_loadings(model: Any) -> Array:
    """Kaiser's normalisation: rows of length 1, or 0 for a feature that has only rounding."""
    ops = model.ops
    rows = (model.components * model.singular_values[..., None]).mT
    lengths = length(rows)
    has_loadings = lengths > model._floor_of(model.column_sizes)[..., None]
    return ops.cast(ops.xp.where(has_loadings, rows / nonzero(lengths), 0.0), ops.wide)


def _varimax(rows: Array) -> Array:
    """The orthogonal (k, k) matrix that maximises the variance of the squared loadings.

    The criterion is from Kaiser, "The varimax criterion for analytic rotation in factor analysis"
    (1958). The search starts with gradient steps from no rotation, as R's does, so as to near the
    same maximum. But those crawl in a plane of weak components, at a rate that goes as the fourth
    power of their size. So it ends with Kaiser's own sweeps, to which size does not matter.
    """
    ops, k = backend_of(rows), rows.shape[-1]
    turn = ops.eye(k, rows.dtype) + _NUDGE * ops.random((k, k), [0], rows.dtype)
    turn, _ = _repeat(_round_of_steps, rows, turn, _MOST_ROUNDS)
    turn, has_settled = _repeat(_sweep, rows, turn, _MOST_SWEEPS)
    if not has_settled:
        warn("varimax did not converge: other rotations are nearly as simple")
    return turn


def _repeat(
    improve: Callable[[Array, Array], Array], rows: Array, turn: Array, most: int
) -> tuple[Array, bool]:
    """The turn once the loadings have stopped moving, and whether they have."""
    ops = backend_of(rows)
    settled = ops.epsilon(rows.dtype) ** _SETTLED_POWER * math.sqrt(rows.shape[-1])
    previous = math.inf
    for _ in range(most):
        start, turn = turn, improve(rows, turn)
        distance = float(ops.xp.max(abs(ops.matmul(rows, turn - start))))
        if previous <= distance <= settled:
            break
        previous = distance
    return turn, distance <= settled


def _round_of_steps(rows: Array, turn: Array) -> Array:
    for _ in range(_STEPS_IN_ROUND):
        turn = _varimax_step(rows, turn)
    return turn


def _sweep(rows: Array, turn: Array) -> Array:
    """Turn every pair of columns once."""
    ops, k = backend_of(rows), rows.shape[-1]
    rotated, places = ops.matmul(rows, turn), ops.arange(k)
    for total in range(k):  # The pairs whose places have one sum share no column.
        rotated, turn = _turn_pairs(rotated, turn, ops.beside((total - places) % k, rows))
    return _varimax_step(rows, turn)  # This makes it orthogonal again after rounding.


@step
def _turn_pairs(rotated: Array, turn: Array, partners: Array) -> tuple[Array, Array]:
    """Turn each column of both with its partner, by the best angle for their plane."""
    ops = backend_of(rotated)
    xp, sums = ops.xp, ops.column_sums

    def swapped(a: Array) -> Array:
        return xp.take(a, partners, axis=-1)

    count = xp.sum(sums(rotated**2), axis=-1, keepdims=True)  # Of the rows that are not 0.
    others = swapped(rotated)
    u, v = rotated**2 - others**2, 2 * rotated * others
    sum_u, sum_v, sum_uu, sum_vv = map(sums, (u, v, u**2, v**2))
    sine = 2 * (sums(u * v) - sum_u * sum_v / count)
    cosine = sum_uu - sum_vv - (sum_u**2 - sum_v**2) / count
    angles = xp.atan2(sine, cosine + _PLANE_DAMPING * (sum_uu + sum_vv)) / 4
    angles = (angles - swapped(angles)) / 2  # Exactly opposite in a pair, and 0 for a lone column.
    cos, sin = xp.cos(angles), xp.sin(angles)
    return cos * rotated + sin * others, cos * turn + sin * swapped(turn)


@step
def _varimax_step(rows: Array, turn: Array) -> Array:
    """Move to the orthogonal matrix nearest to the criterion's gradient."""
    ops, k = backend_of(rows), rows.shape[-1]
    xp = ops.xp
    rotated = ops.matmul(rows, turn)
    sums = ops.column_sums(rotated**2)
    count = xp.sum(sums, axis=-1, keepdims=True)  # Of the rows that are not 0.
    gradient = ops.inner(rows, rotated**3 - rotated * sums / count) / count
    left, _, right = ops.factorise("svd", gradient + _DAMPING / k * turn, full_matrices=False)
    return ops.matmul(left, right)


@step
def _matrices(model: Any, turn: Array, is_oblique: bool) -> tuple[Array, Array, Array]:
    """The maps to and from scores, and the scores' correlations."""
    ops, dtype = model.ops, model.mean.dtype
    components = ops.cast(model.components, turn.dtype)
    deviations = ops.cast(model._deviations(), turn.dtype)[..., None]
    # Rows of `mixing` give the new scores from the white ones, and rows of `pattern` the reverse.
    mixing = pattern = turn.mT
    if is_oblique:
        mixing, pattern = _promax(components, deviations / deviations[..., :1, :], turn)
    arrange = _arrangement(ops.matmul(pattern, deviations * components), dtype)
    mixing = ops.matmul(arrange, mixing)
    pattern = ops.matmul(arrange, pattern)
    forward = ops.matmul(mixing, components / deviations)
    backward = ops.matmul(pattern, components * deviations)
    correlations = ops.matmul(mixing, mixing.mT)
    return ops.cast(forward, dtype), ops.cast(backward, dtype), ops.cast(correlations, dtype)


def _promax(components: Array, deviations: Array, turn: Array) -> tuple[Array, Array]:
    """The oblique loadings nearest to a power of varimax's, as `mixing` and `pattern`.

    From Hendrickson and White, "Promax: a quick method for rotation to oblique simple structure"
    (1964).
    """
    ops = backend_of(turn)
    loadings = ops.matmul(turn.mT, deviations * components)
    loadings = loadings / length(loadings)  # Their sizes do not matter, and could underflow.
    target = loadings * abs(loadings) ** (_PROMAX_POWER - 1)
    # This is least squares, since the components are orthonormal.
    pattern = ops.matmul(target, (components / deviations).mT)
    mixing = ops.factorise("inv", pattern).mT
    spreads = length(mixing)
    return mixing / spreads, pattern * spreads


def _arrangement(loadings: Array, dtype: DType) -> Array:
    """The signed permutation that puts long rows first, each with its largest entry positive."""
    ops = backend_of(loadings)
    signs = ops.cast(leading_signs(ops.cast(loadings, dtype)), loadings.dtype)
    order = ops.xp.argsort(-length(loadings), axis=-2)
    return ops.cast(order == ops.arange(order.shape[-2], order.dtype), signs.dtype) * signs.mT
