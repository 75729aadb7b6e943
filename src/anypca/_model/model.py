"""A fitted PCA."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from anypca._backend import Array, backend_of
from anypca._contract import FLOAT64_EPSILON
from anypca._input.features import FeatureAxis
from anypca._input.request import ArrayLike
from anypca._linalg.basics import length, nonzero, squared_norms
from anypca._model.apply import RowFunction, Side, apply, features, labelled_loadings
from anypca._model.mapping import per_problem
from anypca._model.probabilistic import imputed, imputer_of, is_singular, log_likelihood
from anypca._model.rotation import Rotation, rotation_of
from anypca._model.spectrum import Spectrum
from anypca._model.whitening import Span, Whitening, whitening_of

_MAIN_FEATURES = 3  # Named for each component in the summary.


class Model(Spectrum):
    """Principal components, as `anypca.fit` returns them.

    A model is frozen, pickles, and is a pytree if it holds JAX arrays. Its arrays are in the
    library and on the device of the data. Its methods follow their input's instead, and take any
    leading axes. A frame or an xarray is matched to the features by its labels, and gives a
    labelled result.

    The methods compile under `torch.compile(fullgraph=True)` once the model holds tensors (see
    `to`). There, as under any tracing, NaN in the input is passed on instead of refused.

    What the methods make of a row that holds NaN follows the fit's `missing`. With "raise" they
    refuse it, and with "drop" they give NaN. With "em" they take the row that `impute` gives, but
    `log_likelihood` is the density of the entries that are there, and `remove` leaves the holes.
    The model's whitenings and rotations do likewise.

    A fit with `stacked=True` gives a stack of models. Every array then has the stack's axes in
    front, and so must the input of a method. `models[i]` is one of them.

    Attributes:
        components: (k, d), orthonormal rows. The largest entry of each is positive.
        singular_values: (k,), of the centred, scaled and weighted data, descending.
        mean: (d,), what is subtracted from each feature.
        scale: (d,), what each feature is then divided by.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> model = anypca.fit(x, 2)
        >>> model.inverse_transform(model.transform(x)).shape
        (100, 5)
    """

    components: Array  # (k, d), orthonormal rows.
    leftover_norm: Array  # As `total_norm`, for the components not kept.
    # (d,): the norm of each scaled and weighted column before centring, as a share of the first
    # singular value, and 1 for a constant column. Rounding in a column is in proportion to it.
    column_sizes: Array
    epsilon: Array  # That of the dtype that was fitted. A leaf, as `floor` is.
    # Zero, but carries the gradient that tied components cannot. Absent if none is wanted,
    # except in JAX, where a tree's structure must not depend on that.
    ties: Array | None = None
    span: Span | None = None  # Likewise, for ZCA.

    @property
    def loadings(self) -> Any:
        """(d, k): componentsᵀ·√variance. It is labelled if a frame or an xarray was fitted."""
        with self.ops.session():
            loadings = (self.components * self._deviations()[..., None]).mT
        return labelled_loadings(loadings, self.features, self._components())

    @property
    def noise_variance(self) -> Array:
        """The mean variance of the d - k directions that were not kept."""
        return self._variance_of(self._noise_norm())

    def transform(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The scores: each row's coordinates along the components.

        Args:
            x: (..., d), or with its features along the fit's `feature_axis`.
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            `x` with k scores in place of the features. If those have several axes, the scores
            come last.
        """
        return self._transform(x, feature_axis, check=True)

    def inverse_transform(self, z: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """The points that have these scores, in the units of the data.

        Args:
            z: (..., k), laid out as `transform` gives it.
            feature_axis: Where the features lie in the result, if not where the fit had them.

        Returns:
            (..., d), or the features in the shape and along the axes of the fitted data.
        """
        return apply(self, Model._points, z, feature_axis, self._components(), features(self))

    def remove(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """`x` with the components projected out, and its mean kept.

        The work is done in float32 at least and rounded once, so half precision loses no more
        than it must.

        Args:
            x: (..., d), or with its features along the fit's `feature_axis`.
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            An array of the shape and floating dtype of `x`, whose scores are all 0.
        """
        return apply(self, Model._remainder, x, feature_axis, features(self), features(self))

    def impute(self, x: ArrayLike, *, feature_axis: FeatureAxis = None) -> Any:
        """`x` with each NaN replaced by its conditional mean, given the rest of its row.

        Any model can do this, by probabilistic PCA. One that "em" fitted to data with holes uses
        the factor model of that fit instead. A row with no entries gets the mean.

        Args:
            x: (..., d), or with its features along the fit's `feature_axis`. A frame's nulls and
                a NumPy masked array's masked entries count as NaN.
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Returns:
            An array or frame of the shape and floating dtype of `x`, whose other entries are kept.

        Examples:
            >>> x = np.array([[0, 0], [1, 2], [2, 4], [3, np.nan]])
            >>> anypca.fit(x, 1, missing="em").impute(x)[3].round(2)
            array([3., 6.])
        """
        model = self if self.missing == "em" else self._imputing()
        return apply(model, imputed, x, feature_axis, features(self), features(self))

    def reconstruction_error(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """Each row's squared distance from the components' subspace, after scaling.

        Args:
            x: (..., d). The result has shape (...).
            feature_axis: Where the features lie in `x`, if not where the fit had them.
        """
        return self._per_row("reconstruction_error", Model._reconstruction_error, x, feature_axis)

    def hotelling_t2(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """Each row's squared Mahalanobis distance within the subspace. Null directions add 0.

        Args:
            x: (..., d). The result has shape (...).
            feature_axis: Where the features lie in `x`, if not where the fit had them.
        """
        return self._per_row("hotelling_t2", Model._hotelling_t2, x, feature_axis)

    def log_likelihood(self, x: Any, *, feature_axis: FeatureAxis = None) -> Any:
        """Each row's log density under probabilistic PCA, in the units of the data.

        Args:
            x: (..., d). The result has shape (...).
            feature_axis: Where the features lie in `x`, if not where the fit had them.

        Raises:
            ValueError: If some direction has no variance. Under tracing the result is NaN instead.
        """
        with self.ops.session():
            if not self.ops.is_capturing() and self.ops.holds(~is_singular(self)) is False:
                raise ValueError(
                    "the model's covariance is singular, so it has no density: some direction has "
                    "no variance. Keep fewer components than the rank of the data"
                )
        return self._per_row("log_likelihood", log_likelihood, x, feature_axis)

    def whitening(self, method: str = "zca", eps: float = 0) -> Whitening:
        """The map that divides each component by √(variance + eps).

        Args:
            method: "pca" gives one column per component. "zca" rotates back to the features.
            eps: Added to each variance. With 0, null directions are mapped to 0.
        """
        return whitening_of(self, method, eps)

    def rotate(self, method: str = "varimax") -> Rotation:
        """Turn the components within their subspace, so that each loads on few features.

        The result is that of R's `varimax` or `promax` on `loadings`, up to order and sign, with
        Kaiser's normalisation. It is iterated until it has converged, so it matches R's with a
        small `eps`: R's default stops sooner. No gradient passes through it.

        Args:
            method: "varimax" keeps the scores uncorrelated. "promax" lets them correlate.

        Raises:
            ValueError: If a component is null, since its scores cannot have unit variance.
        """
        return rotation_of(self.detach(), method)

    def detach(self) -> Self:
        """The same model with no autograd graph, so that no gradient reaches the fitted data."""
        return super().detach()._replace(ties=None, span=None)._with_fixed_structure()

    def _with_fixed_structure(self) -> Self:
        if self.span is not None:
            return self
        absent = gradient_placeholders(self.components)
        if self.ties is not None:
            absent.pop("ties", None)
        return self._replace(**absent)

    def _imputing(self) -> Self:
        """The same model, but it fills the holes in rows."""
        with self.ops.session():
            imputer = imputer_of(self)
        filling = dataclasses.replace(self.features, missing="em")
        return self._replace(features=filling, imputer=imputer)

    def _transform(self, x: Any, axis: FeatureAxis, check: bool) -> Any:
        return apply(self, Model._scores, x, axis, features(self), self._components(), check)

    def _per_row(self, name: str, function: RowFunction, x: Any, axis: FeatureAxis) -> Any:
        return apply(self, function, x, axis, features(self), Side(name))

    def _scores(self, x: Array) -> Array:
        return self._project(x, self.components)

    def _points(self, z: Array) -> Array:
        return self._restore(z, lambda block: self.ops.matmul(block, self.components))

    def _remainder(self, x: Array) -> Array:
        ops = self.ops
        in_units = self.components * self.scale[..., None, :]

        def remainder(block: Array) -> Array:
            scores = ops.matmul(self._centre(block), self.components.mT)
            return ops.cast(block, self.mean.dtype) - ops.matmul(scores, in_units)

        return self._each_block(x, remainder)

    def _split(self, block: Array) -> tuple[Array, Array]:
        """The scores of rows, and what the components leave of them."""
        centred = self._centre(block)
        scores = self.ops.matmul(centred, self.components.mT)
        return scores, centred - self.ops.matmul(scores, self.components)

    def _reconstruction_error(self, x: Array) -> Array:
        return self._each_block(x, lambda block: squared_norms(self._split(block)[1])[..., None])

    def _hotelling_t2(self, x: Array) -> Array:
        gains = self.ops.xp.where(self._is_null(), 0.0, 1 / nonzero(self._deviations()))
        return squared_norms(self._project(x, gains[..., None] * self.components))[..., None]

    def _noise_norm(self) -> Array:
        with self.ops.session():
            discarded = max(self.n_features - self.n_components, 1)
            return (self.leftover_norm[..., None] / math.sqrt(discarded))[..., 0]

    def _is_null(self) -> Array:
        sizes = self.ops.xp.sum(abs(self.components) * self.column_sizes[..., None, :], axis=-1)
        return self.singular_values <= self._floor_of(sizes)

    def _floor_of(self, sizes: Array) -> Array:
        """The largest singular value that rounding gives directions whose columns are this size."""
        xp = self.ops.xp
        least = xp.zeros_like(sizes) + FLOAT64_EPSILON / per_problem(self.epsilon)
        return self._highest_floor() * xp.where(sizes < 1, xp.maximum(sizes, least), 1.0)

    def _first(self, count: int) -> Self:
        if count == self.n_components:
            return self
        dropped = [self.singular_values[..., count:], self.leftover_norm[..., None]]
        first = super()._first(count)
        first = first._replace(
            components=self.components[..., :count, :],
            leftover_norm=length(self.ops.xp.concat(dropped, axis=-1))[..., 0],
            ties=None if self.ties is None else self.ties[..., :count, :count],
            span=None,
        )
        return first._with_fixed_structure()

    def _main_features(self) -> list[tuple[str, ...]] | None:
        if (names := self.feature_names) is None:
            return None
        order = np.argsort(-abs(self.ops.to_numpy(self.components)), axis=-1, kind="stable")
        return [tuple(names[i] for i in row[:_MAIN_FEATURES]) for row in order]


def gradient_placeholders(components: Array) -> dict[str, Any]:
    """A model's `ties` and `span`, where a tree's structure must not depend on having them."""
    ops = backend_of(components)
    if not ops.profile.fixed_shapes:
        return {}
    turn = ops.xp.zeros_like(components)
    zeros = turn[..., : components.shape[-2]]
    return {"ties": zeros, "span": Span(turn=turn, coupling=zeros, is_given=turn[..., 0, :1])}
