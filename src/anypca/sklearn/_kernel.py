"""`KernelPCA`."""

import functools
from typing import Any, Self

from array_api_compat import is_dask_array
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_kernels
from sklearn.utils.validation import check_is_fitted

import anypca
from anypca._backend import Array
from anypca._data.stored import Stored
from anypca._kernel.ridge import kernel_ridge
from anypca._linalg.basics import nonzero
from anypca.sklearn._validation import (
    for_output,
    promoted,
    seed_of,
    start_fit,
    validated,
    validated_scores,
)

_FITTED = (
    "model_",
    "eigenvalues_",
    "eigenvectors_",
    "gamma_",
    "X_fit_",
    "X_transformed_fit_",
    "dual_coef_",
    "_ridge",
)


class KernelPCA(decomposition.KernelPCA):
    """`sklearn.decomposition.KernelPCA`, for arrays of any library and device.

    Args:
        n_components: A count, or None for all that have any variance.
        kernel: "linear", "poly", "rbf", "sigmoid", "cosine", "precomputed", or a function of two
            rows.
        gamma: The coefficient of the rbf, poly and sigmoid kernels, by default 1/d.
        degree: That of the poly kernel.
        coef0: The constant term of the poly and sigmoid kernels.
        kernel_params: Keyword arguments for a kernel that is a function.
        alpha: The ridge of the regression that `inverse_transform` uses.
        fit_inverse_transform: Whether to fit that regression.
        eigen_solver: Ignored: the quickest accurate solver is taken.
        tol: Ignored.
        max_iter: Ignored.
        iterated_power: Ignored.
        remove_zero_eig: Whether to drop components of no variance.
        random_state: The seed of an iterative solver. With None the result is repeatable too.
        copy_X: Ignored: the model keeps its own copy of the rows.
        n_jobs: Ignored.

    Attributes:
        model_: The `anypca.KernelModel`, whose own pre-images are often better.
        eigenvalues_: (k,), of the centred kernel matrix, descending.
        eigenvectors_: (n, k).
        gamma_: The gamma that was used.
        X_fit_: (n, d), the fitted rows.
        X_transformed_fit_: (n, k), their scores, with `fit_inverse_transform`.
        dual_coef_: (n, d), the regression's coefficients, with `fit_inverse_transform`.
        n_features_in_: d.
        feature_names_in_: (d,), if a frame with named columns was fitted.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> KernelPCA(2, kernel="rbf").fit_transform(load_iris().data).shape
        (150, 2)
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components, in place of any earlier fit.

        Args:
            X: Samples by features, (n, d), or the (n, n) kernel matrix if that is "precomputed".
            y: Ignored.
        """
        start_fit(self, _FITTED)
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise ValueError("Cannot fit_inverse_transform with a precomputed kernel.")
        X, kernel = validated(self, X, reset=True, dtype="numeric"), self.kernel
        if is_dask_array(X):  # Every row meets every other.
            X = X.compute()
        elif isinstance(X, Stored):
            X = X.load()
        if callable(kernel):  # It takes two rows, where the core's takes two blocks.
            kernel = functools.partial(
                pairwise_kernels, metric=kernel, **(self.kernel_params or {})
            )
        self.gamma_ = 1 / X.shape[1] if self.gamma is None else self.gamma
        model = anypca.fit_kernel(
            promoted(X),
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

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Array:
        """Fit to X, of shape (n, d), and return its scores, (n, k). `y` is ignored."""
        model = self.fit(X, **params).model_
        return model.ops.copy(model.scores[:, : self.eigenvalues_.shape[0]])

    def transform(self, X: Any) -> Array:
        """Project rows onto the components.

        Args:
            X: (m, d), or the (m, n) kernel against the fitted rows if that is "precomputed".

        Returns:
            The scores, (m, k), in the library and on the device of X.
        """
        check_is_fitted(self)
        X = validated(self, X, reset=False, dtype="numeric")
        scores = self.model_.transform(promoted(X, self.eigenvalues_))
        return for_output(self, scores[:, : self.eigenvalues_.shape[0]])

    def inverse_transform(self, X: Any) -> Array:
        """Pre-images by kernel ridge regression from the scores, as in scikit-learn.

        Args:
            X: The scores, (m, k).

        Returns:
            Points with about these scores, (m, d).

        Raises:
            NotFittedError: Unless the fit was made with `fit_inverse_transform`.
        """
        if not (self.fit_inverse_transform and hasattr(self, "_ridge")):
            raise NotFittedError(
                "inverse_transform needs a fit with fit_inverse_transform=True; "
                "model_.inverse_transform works without"
            )
        return self._ridge.predict(promoted(validated_scores(X), self.eigenvalues_))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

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
