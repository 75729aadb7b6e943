"""A fitted kernel PCA."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from anypca._backend import Array, Tree, map_arrays, static
from anypca._fitting.live import change_in
from anypca._input.features import FeatureAxis
from anypca._kernel.functions import Kernel
from anypca._linalg.basics import split_at_float32
from anypca._model.apply import apply, features
from anypca._model.spectrum import Spectrum

_PREIMAGE_STEPS = 12
_ROUNDINGS = 32  # In a point's nearness.


class Remainders(Tree):
    """What rounding to float32 took from a model whose scores cancel many digits."""

    coefficients: Array
    shift: Array
    centre: Array
    rows: Array | None
    origin: Array
    unit: Array


class KernelModel(Spectrum):
    """Principal components in a kernel's feature space, as `anypca.fit_kernel` returns them.

    The components have unit length there. `explained_variance` is the eigenvalues of the centred
    kernel matrix over `n - ddof`. One that is negative or lost in rounding is 0, as are its scores.

    Attributes:
        scores: (n, k), of the training rows. The largest of each component is positive.
        trace_left_out: The share of the trace that the landmarks miss: 0 for an exact fit.
        rows: A copy of the training rows or the landmarks, or None for a precomputed kernel.
    """

    scores: Array
    trace_left_out: Array
    similarity: Kernel
    # The scores of x are k(x, rows)·coefficientsᵀ - shift.
    rows: Array | None
    coefficients: Array
    shift: Array
    centre: Array  # The mean in feature space, as weights of the rows.
    slopes: Array | None  # Of the training rows against their scores, by least squares.
    given_gamma: float | None = static(default=None)
    remainders: Remainders | None = None  # Only in a model that must be evaluated in float64.

    @property
    def kernel(self) -> str | Callable[[Array, Array], Array]:
        """The name of the kernel, or the function that was given."""
        return self.similarity.function

    @property
    def gamma(self) -> Any:
        """The gamma that was given or chosen, or None for a kernel that has none."""
        with self.ops.session():
            return self.similarity.gamma if self.given_gamma is None else self.given_gamma

    def transform(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """Project rows onto the components.

        Args:
            x: (..., d) rows, or their (..., n) kernel with the training rows if "precomputed".
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            The scores, (..., k), in the library, device and precision of `x`.
        """
        return apply(self, KernelModel._scores, x, feature_axis, features(self), self._components())

    def inverse_transform(self, z: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """Find pre-images: points whose scores are near these.

        They come from a regression of the training rows on their scores. For "rbf" they are then
        refined by the fixed-point iteration of Mika and others, "Kernel PCA and de-noising in
        feature spaces" (1999).

        Args:
            z: The scores, (..., k).
            feature_axis: Where the components lie in `z`, and the features in the result.

        Returns:
            The points, (..., d).

        Raises:
            ValueError: If the kernel was "precomputed".
        """
        if self.slopes is None:
            raise ValueError("a precomputed kernel has no rows, and so no pre-images")
        return apply(self, KernelModel._points, z, feature_axis, self._components(), features(self))

    def _scores(self, x: Array) -> Array:
        return self._precisely(KernelModel._plain_scores, x)

    def _points(self, z: Array) -> Array:
        return self._precisely(KernelModel._plain_points, z)

    def _plain_scores(self, x: Array) -> Array:
        ops, matrix = self.ops, self.similarity.against(self.rows)

        def scores(block: Array) -> Array:
            block = ops.cast(block, self.mean.dtype)
            # A kernel may turn infinity into a finite number. The last term keeps it in sight.
            unseen = ops.xp.sum(0 * block, axis=-1, keepdims=True)
            return ops.matmul(matrix(block), self.coefficients.mT) - self.shift + unseen

        return self._each_block(x, scores, self.coefficients.shape[-1])

    def _plain_points(self, z: Array) -> Array:
        def offsets(scores: Array) -> Array:
            linear = self.ops.matmul(scores, self.slopes)
            return self._climb(linear, scores) if self.kernel == "rbf" else linear

        return self._restore(z, offsets, self.coefficients.shape[-1])

    def _climb(self, start: Array, scores: Array) -> Array:
        """Mika's fixed point: move each point until its image is nearest to the scores'."""
        ops, xp = self.ops, self.ops.xp
        rows = self._centre(self.rows)
        matrix = self.similarity._replace(origin=0 * self.similarity.origin).against(rows)
        weights = ops.matmul(scores, self.coefficients) + self.centre
        best = trial = start
        nearness = xp.zeros_like(start[:, :1])
        for _ in range(_PREIMAGE_STEPS):
            pulls = weights * matrix(trial)
            total = xp.sum(pulls, axis=1, keepdims=True)
            # The weights have both signs, so a step can overshoot. It is then halved. Near the top
            # the gain is under the rounding, which must not decide.
            is_better = total > nearness * (1 - _ROUNDINGS * ops.epsilon(total.dtype))
            onward = ops.matmul(pulls, rows) / xp.where(is_better, total, 1.0)
            best = xp.where(is_better, trial, best)
            nearness = xp.maximum(total, nearness)
            trial = xp.where(is_better, onward, (best + trial) / 2)
        return best

    def _first(self, count: int) -> Self:
        def leading(parts: Any) -> Any:
            coefficients, shift = parts.coefficients[:count, :], parts.shift[:, :count]
            return parts._replace(coefficients=coefficients, shift=shift)

        return leading(super()._first(count))._replace(
            scores=self.scores[:, :count],
            slopes=None if self.slopes is None else self.slopes[:count, :],
            remainders=self.remainders and leading(self.remainders),
        )

    # Carrying float64 in pairs of float32

    def _precisely(self, function: Callable[["KernelModel", Array], Array], x: Array) -> Array:
        """`function(self, x)`, in float64 if the model has remainders."""
        ops, dtype = self.ops, self.mean.dtype
        if self.remainders is None:
            return function(self, x)
        if ops.wide != ops.xp.float32:
            return ops.cast(function(self._joined(), x), dtype)

        def widely(model: KernelModel, rows: Array) -> Array:
            return function(model._joined(), rows)

        def in_float64(rows: Array) -> Array:
            rough = function(self, rows)
            model = self._replace(similarity=self.similarity.hoisted(self.rows))
            frozen = map_arrays(ops.stop_gradient, (model, ops.cast(rows, dtype)))
            # That route cannot be differentiated, so it takes the derivative of the rough one.
            return ops.in_float64(widely, *frozen) + change_in(rough)

        # A traced fit always has remainders, which are zero if float32 was enough.
        is_plain = self.remainders.coefficients == 0
        return ops.if_all(
            is_plain, lambda: function(self, x), lambda: self._each_block(x, in_float64)
        )

    def _parts(self) -> dict[str, Array]:
        """The arrays that have remainders."""
        fields = vars(self) | vars(self.similarity)
        return {field.name: fields[field.name] for field in dataclasses.fields(Remainders)}

    def _with_parts(self, origin: Array, unit: Array, **parts: Any) -> Self:
        return self._replace(similarity=self.similarity._replace(origin=origin, unit=unit), **parts)

    def _with_zero_remainders(self) -> Self:
        return self._replace(
            remainders=map_arrays(self.ops.xp.zeros_like, Remainders(**self._parts()))
        )

    def _joined(self) -> Self:
        """In float64, with the remainders added in."""
        ops = self.ops
        model = map_arrays(lambda a: ops.cast(a, ops.wide), self)
        lost = vars(model.remainders)
        sums = {name: a if a is None else a + lost[name] for name, a in model._parts().items()}
        return model._with_parts(**sums, remainders=None)

    def _with_split_mean(self) -> Self:
        """Ready for float32: a model that needs remainders gets those of all its parts."""
        model = super()._with_split_mean()
        if self.remainders is None:
            return model
        model = model._joined()
        kept = map_arrays(self.ops.rounded_to_float32, model._parts())
        # With a gamma of 0 the unit is infinite, and has no remainder.
        lost = map_arrays(lambda a: self.ops.finite(split_at_float32(a)[1]), model._parts())
        return model._with_parts(**kept, remainders=Remainders(**lost))
