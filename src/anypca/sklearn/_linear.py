"""The methods of the linear estimators. They read the fitted attributes, which programs may set."""

from typing import Any

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError

from anypca._backend import Array, backend_of
from anypca._model.model import Model
from anypca.sklearn._validation import validated, validated_scores


class LinearMethods(TransformerMixin):
    whiten: bool

    def transform(self, X: Any) -> Array:
        model = self._model()
        mapping = model.whitening("pca") if self.whiten else model
        scores = mapping.transform(validated(self, X, reset=False))
        return scores if self.components_.shape[0] else scores[:, :0]

    def inverse_transform(self, X: Any) -> Array:
        model, scores = self._model(), validated_scores(X)
        if not self.components_.shape[0]:
            return model.ops.xp.sum(scores, axis=1, keepdims=True) + model.mean
        return (model.whitening("pca") if self.whiten else model).inverse_transform(scores)

    def get_covariance(self) -> Array:
        return self._matrix_power(1)

    def get_precision(self) -> Array:
        return self._matrix_power(-1)

    def _keep(self, model: Model, count: int | None = None) -> None:
        """Set the fitted attributes from the first `count` components of a model."""
        k = model.n_components if count is None else count
        self.n_components_, self.components_ = k, model.components[:k, :]
        self.singular_values_ = model.singular_values[:k]
        self.explained_variance_ = model.explained_variance[:k]
        self.explained_variance_ratio_ = model.explained_variance_ratio[:k]
        self.mean_, self._mean_remainder = model.mean, model.mean_remainder
        # scikit-learn averages over min(n, d) - k directions, where the core takes d - k.
        rest = model.leftover_norm if k else model.total_norm
        with model.ops.session():
            self.noise_variance_ = model._variance_of(rest) / max(model.max_components - k, 1)
            self._spectrum = self.explained_variance_, model._deviations()[:k]
        self._floor = model.floor

    def _model(self, variances: Array | None = None) -> Model:
        if not hasattr(self, "components_"):
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first."
            )
        with backend_of(self.mean_).session():
            return self._model_with(variances)

    def _model_with(self, variances: Array | None) -> Model:
        mean, components = self.mean_, self.components_
        ops, d = backend_of(mean), mean.shape[0]
        noise = getattr(self, "noise_variance_", 0.0) + 0 * mean[:1]
        if not components.shape[0]:  # A model has a component, so one of the noise stands in.
            components, variances = ops.xp.eye(1, d, dtype=mean.dtype, device=ops.device), noise
        deviations = self._deviations() if variances is None else variances**0.5
        zeros = mean * 0
        return Model(
            mean=mean,
            mean_remainder=getattr(self, "_mean_remainder", zeros),
            scale=zeros + 1,
            components=components,
            singular_values=deviations,
            leftover_norm=(noise[0] * (d - components.shape[0])) ** 0.5,
            total_norm=None,
            count=1.0,
            ddof=0.0,
            solver_code=0.0,
            max_components=float(d),
            column_sizes=zeros + 1,
            epsilon=ops.epsilon(mean.dtype),
            floor=getattr(self, "_floor", 0.0),
        )

    def _deviations(self) -> Array:
        if not self.whiten:
            return self.components_[:, 0]  # Only their number matters.
        # Those of the fit are finite where the variances are not, but a program may have set these.
        variances, deviations = getattr(self, "_spectrum", (None, None))
        return (
            deviations if variances is self.explained_variance_ else self.explained_variance_**0.5
        )

    def _gaussian(self) -> Model:
        """The model whose variances are those of scikit-learn's `get_covariance`."""
        ops, noise = self._model().ops, self.noise_variance_
        variances = self.explained_variance_
        with ops.session():
            excess = ops.xp.where(variances > noise, variances - noise, 0.0)
            return self._model(noise + (excess * variances if self.whiten else excess))

    def _matrix_power(self, power: int) -> Array:
        model = self._gaussian()
        ops, components = model.ops, model.components
        with ops.session():
            if power < 0 and ops.holds(model._is_singular()):
                raise np.linalg.LinAlgError("the covariance is singular: keep fewer components")
            noise = model.noise_variance**power if model.n_components < model.n_features else 0.0
            within = ops.matmul(
                components.mT * (model.explained_variance**power - noise), components
            )
            return within + noise * ops.eye(model.n_features, components.dtype)
