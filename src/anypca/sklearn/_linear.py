"""What the linear estimators share: a core model, its attributes, and its methods."""

from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError

from anypca import Model
from anypca._backend import Array, backend_of
from anypca._model.assemble import assemble
from anypca._saving.migrations import upgraded_estimator
from anypca.sklearn._validation import for_output, promoted, validated, validated_scores

# The attributes that `_keep` sets.
KEPT = (
    "_fitted",
    "_reported",
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "mean_",
)
# Those that are the model's own arrays, so that a change in place reaches both.
_SHARED = {"components_": "components", "mean_": "mean"}


class LinearMethods(TransformerMixin):
    """The methods use the fitted model, or one assembled from attributes that a program set."""

    whiten: bool

    @property
    def model_(self) -> Model:
        """The `anypca.Model` of the fit, which follows any attributes that a program has set."""
        return self._model(needs_variances=True)

    def transform(self, X: Any) -> Array:
        """Project rows onto the components, and scale them to unit variance if `whiten` is set.

        Args:
            X: (n, d).

        Returns:
            The scores, (n, k), in the library and on the device of X.
        """
        mapping = self._mapping()
        scores = mapping.transform(promoted(validated(self, X, reset=False), self.components_))
        if not self.components_.shape[0]:
            scores = scores[:, :0]
        return for_output(self, scores)

    def inverse_transform(self, X: Any) -> Array:
        """Map scores back to the features, undoing any whitening.

        Args:
            X: The scores, (n, k).

        Returns:
            The points that have these scores, (n, d).
        """
        mapping, scores = self._mapping(), validated_scores(X)
        if not self.components_.shape[0]:
            return mapping.ops.xp.sum(scores, axis=1, keepdims=True) + mapping.mean
        return mapping.inverse_transform(promoted(scores, self.components_))

    def get_covariance(self) -> Array:
        """The (d, d) covariance under probabilistic PCA, whatever `whiten` is."""
        return _covariance_power(self._gaussian(), 1)

    def get_precision(self) -> Array:
        """The (d, d) inverse of `get_covariance()`.

        Raises:
            numpy.linalg.LinAlgError: If some direction has no variance.
        """
        model = self._gaussian()
        if is_singular(model):
            raise np.linalg.LinAlgError("the covariance is singular: keep fewer components")
        return _covariance_power(model, -1)

    def __sklearn_is_fitted__(self) -> bool:
        return "components_" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        # joblib would write a shared array twice.
        state = dict(super().__getstate__())
        for name, field in _SHARED.items():
            if "_fitted" in state and state.get(name) is getattr(state["_fitted"], field):
                del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_estimator(state)
        super().__setstate__(state)
        if "_fitted" in state:
            for name, field in _SHARED.items():
                self.__dict__.setdefault(name, getattr(self._fitted, field))

    def _keep(self, model: Model, count: int) -> None:
        """Report the first `count` components of a model, in attributes that are not yet set."""
        ops = model.ops
        with ops.session():
            variances, noise = model.explained_variance[:count], _noise_variance(model)
            attributes = {
                "_fitted": model,
                "_reported": (ops.copy(variances), ops.copy(noise)),  # To notice a change.
                "mean_": model.mean,
                "components_": model.components,
                "singular_values_": ops.copy(model.singular_values[:count]),
                "explained_variance_": variances,
                "explained_variance_ratio_": model.explained_variance_ratio[:count],
                "noise_variance_": noise,
            }
            if not count:  # A model has at least one component.
                attributes["components_"] = model.components[:0, :]
                attributes["noise_variance_"] = model.total_variance / _directions(model)
        self.__dict__.update(attributes | vars(self))

    def _mapping(self) -> Any:
        model = self._model(needs_variances=self.whiten)
        return model.whitening("pca") if self.whiten else model

    def _model(self, needs_variances: bool) -> Model:
        if not hasattr(self, "components_"):
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        fitted = getattr(self, "_fitted", None)
        if fitted is not None and self._still_describes(fitted, needs_variances):
            return fitted
        with backend_of(self.components_).session():
            if needs_variances:
                return self._assembled(self.explained_variance_**0.5)
            return self._assembled(abs(self.components_[:, 0]))  # Only their number matters.

    def _gaussian(self) -> Model:
        """The model of scikit-learn's covariance, whose noise is not the core's if n < d."""
        model = self._model(needs_variances=True)
        if model is getattr(self, "_fitted", None) and model.n_samples >= model.n_features:
            return model
        variances, noise = self.explained_variance_, self.noise_variance_
        with model.ops.session():
            return self._assembled(model.ops.xp.where(variances > noise, variances, noise) ** 0.5)

    def _still_describes(self, model: Model, needs_variances: bool) -> bool:
        """Whether the attributes that matter are still those that the model gave."""
        if self.components_ is not model.components or self.mean_ is not model.mean:
            return False
        if not needs_variances:
            return True
        ours, (variances, noise) = self.explained_variance_, self._reported
        if backend_of(ours) is not model.ops or ours.shape != variances.shape:
            return False
        with model.ops.session():
            is_same = (ours == variances) & (self.noise_variance_ == noise)
            return bool(model.ops.holds(is_same))

    def _assembled(self, deviations: Array) -> Model:
        """The model of the attributes as they are now, with these standard deviations."""
        components, ops = self.components_, backend_of(self.components_)
        k, d = components.shape
        if deviations.shape != (k,):
            raise ValueError(
                f"components_ has {k} rows, but explained_variance_ has shape {deviations.shape}"
            )
        noise = getattr(self, "noise_variance_", 0.0) ** 0.5
        if not k:  # One direction of the noise stands in.
            components = ops.xp.eye(1, d, dtype=components.dtype, device=ops.device)
            deviations = noise * components[:, 0]
        known: dict[str, Any] = {}
        if (fitted := getattr(self, "_fitted", None)) is not None:
            known = {"n_samples": fitted.n_samples, "solver": fitted.solver}
            if self.mean_ is fitted.mean:
                known |= {
                    "mean_remainder": fitted.mean_remainder,
                    "column_sizes": fitted.column_sizes,
                }
        return assemble(self.mean_, components, deviations, noise_deviation=noise, **known)


def is_singular(model: Model) -> bool:
    """Whether the model has no density."""
    try:
        model.log_likelihood(model.mean)
    except ValueError:
        return True
    return False


def _directions(model: Model) -> int:
    return min(model.n_samples, model.n_features)


def _noise_variance(model: Model) -> Array:
    """scikit-learn averages over min(n, d) - k directions, where the core takes d - k."""
    k = model.n_components
    return model.noise_variance * ((model.n_features - k) / max(_directions(model) - k, 1))


def _covariance_power(model: Model, power: int) -> Array:
    ops, components = model.ops, model.components
    with ops.session():
        noise = model.noise_variance**power if model.n_components < model.n_features else 0.0
        within = ops.matmul(components.mT * (model.explained_variance**power - noise), components)
        return within + noise * ops.eye(model.n_features, components.dtype)
