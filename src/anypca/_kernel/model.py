"""A fitted kernel PCA."""

from collections.abc import Callable
from typing import Any, Self

from anypca._backend import Array, static
from anypca._kernel.functions import Kernel
from anypca._model.apply import apply, features
from anypca._model.spectrum import Spectrum

_PREIMAGE_STEPS = 12


class KernelModel(Spectrum):
    """Principal components in a kernel's feature space, as `anypca.fit_kernel` returns them."""

    scores: Array  # Of the training rows, (n, k).
    trace_left_out: Array  # The share of the trace that the landmarks miss: 0 for an exact fit.
    similarity: Kernel
    # The scores of x are k(x, rows)·coefficientsᵀ - shift. A precomputed kernel has no rows.
    rows: Array | None
    coefficients: Array
    shift: Array
    centre: Array  # The mean in feature space, as weights of the rows.
    slopes: Array | None  # Of the training rows against their scores, by least squares.
    given_gamma: float | None = static(default=None)

    @property
    def kernel(self) -> str | Callable[[Array, Array], Array]:
        return self.similarity.function

    @property
    def gamma(self) -> Any:
        """The gamma that was given or chosen, or None for a kernel that has none."""
        with self.ops.session():
            return self.similarity.gamma if self.given_gamma is None else self.given_gamma

    def transform(self, x: Any, *, feature_axis: int | None = None) -> Any:
        """The scores of rows, or of their kernel matrix with the training rows if precomputed."""
        return apply(self, KernelModel._scores, x, feature_axis, features(self), self._components())

    def inverse_transform(self, z: Any, *, feature_axis: int | None = None) -> Any:
        """Pre-images: points whose scores are near these."""
        if self.slopes is None:
            raise ValueError("a precomputed kernel has no rows, and so no pre-images")
        return apply(self, KernelModel._points, z, feature_axis, self._components(), features(self))

    def _scores(self, x: Array) -> Array:
        ops, matrix = self.ops, self.similarity.against(self.rows)

        def scores(block: Array) -> Array:
            block = ops.cast(block, self.mean.dtype)
            # A kernel may turn infinity into a finite number. The last term keeps it in sight.
            unseen = ops.xp.sum(0 * block, axis=-1, keepdims=True)
            return ops.matmul(matrix(block), self.coefficients.mT) - self.shift + unseen

        return self._each_block(x, scores, self.coefficients.shape[-1])

    def _points(self, z: Array) -> Array:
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
            # The weights have both signs, so a step can overshoot. It is then halved.
            is_better = total > nearness
            onward = ops.matmul(pulls, rows) / xp.where(is_better, total, 1.0)
            best, nearness = xp.where(is_better, trial, best), xp.maximum(total, nearness)
            trial = xp.where(is_better, onward, (best + trial) / 2)
        return best

    def _first(self, count: int) -> Self:
        return (
            super()
            ._first(count)
            ._replace(
                scores=self.scores[:, :count],
                coefficients=self.coefficients[:count, :],
                shift=self.shift[:, :count],
                slopes=None if self.slopes is None else self.slopes[:count, :],
            )
        )
