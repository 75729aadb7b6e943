"""`KernelPCA`."""

import functools
from typing import Any, Self

from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_kernels
from sklearn.utils.validation import check_is_fitted

import anypca
from anypca._backend import Array
from anypca._linalg.basics import nonzero
from anypca._model.ridge import kernel_ridge
from anypca.sklearn._validation import check_parameters, seed_of, validated, validated_scores


class KernelPCA(decomposition.KernelPCA):
    """`sklearn.decomposition.KernelPCA`, for arrays of any library and device.

    `eigen_solver`, `tol`, `max_iter`, `iterated_power`, `copy_X` and `n_jobs` are accepted and
    ignored. `model_` is the `anypca.KernelModel`, whose own pre-images are often better.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        check_parameters(self)
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise ValueError("Cannot fit_inverse_transform with a precomputed kernel.")
        X, kernel = validated(self, X, reset=True), self.kernel
        if callable(kernel):  # It takes two rows, where the core's takes two blocks.
            kernel = functools.partial(
                pairwise_kernels, metric=kernel, **(self.kernel_params or {})
            )
        self.gamma_ = 1 / X.shape[1] if self.gamma is None else self.gamma
        model = anypca.fit_kernel(
            X,
            self.n_components and min(self.n_components, X.shape[0]),
            kernel=kernel,
            gamma=self.gamma_,
            degree=self.degree,
            coef0=self.coef0,
            seed=seed_of(self.random_state),
        )
        with model.ops.session():
            self._keep(model, X)
        return self

    def _keep(self, model: anypca.KernelModel, X: Any) -> None:
        ops, count = model.ops, model.n_components
        if self.remove_zero_eig or self.n_components is None:
            count = int(ops.xp.count_nonzero(model.singular_values))
        self.model_ = model = model.truncate(max(count, 1))
        self.eigenvalues_ = model.singular_values[:count] ** 2
        self.eigenvectors_ = (model.scores / nonzero(model.singular_values))[:, :count]
        self.X_fit_ = X if model.rows is None else model.rows
        if self.fit_inverse_transform:
            self._ridge = kernel_ridge(model.similarity, model.scores, model.rows, self.alpha)
            self.X_transformed_fit_, self.dual_coef_ = model.scores, self._ridge.coefficients

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Array:
        model = self.fit(X, **params).model_
        return model.ops.copy(model.scores[:, : self.eigenvalues_.shape[0]])

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.model_.transform(validated(self, X, reset=False))[
            :, : self.eigenvalues_.shape[0]
        ]

    def inverse_transform(self, X: Any) -> Array:
        """Pre-images by kernel ridge regression from the scores, as in scikit-learn."""
        if not hasattr(self, "_ridge"):
            raise NotFittedError(
                "inverse_transform needs a fit with fit_inverse_transform=True; "
                "model_.inverse_transform works without"
            )
        return self._ridge.predict(validated_scores(X))
