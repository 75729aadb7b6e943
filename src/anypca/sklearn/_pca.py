"""`PCA`."""

import math
import numbers
from typing import Any, Self

from array_api_compat import is_dask_array
from sklearn import decomposition
from sklearn.utils import Tags

import anypca
from anypca._backend import Array, backend_of
from anypca._backend.sparse import is_sparse
from anypca.sklearn._linear import KEPT, LinearMethods, is_singular
from anypca.sklearn._validation import promoted, seed_of, start_fit, validated

_SOLVERS = {
    "auto": "auto",
    "full": "svd",
    "covariance_eigh": "covariance",
    "arpack": "randomized",
    "randomized": "randomized",
}


class PCA(LinearMethods, decomposition.PCA):
    """`sklearn.decomposition.PCA`, accurate by default, for arrays of any library and device.

    Args:
        n_components: A count; a fraction in (0, 1) for the fewest components that explain it;
            "mle" for Minka's rule; or None for min(n, d).
        copy: Ignored: the input is never changed.
        whiten: Whether `transform` scales each component to unit variance.
        svd_solver: "auto" takes the quickest accurate route. "full", "covariance_eigh", "arpack"
            and "randomized" force a method.
        tol: Ignored: every solver works until it is accurate.
        iterated_power: Ignored.
        n_oversamples: Ignored.
        power_iteration_normalizer: Ignored.
        random_state: The seed of an iterative solver. With None the result is repeatable too.

    Attributes:
        model_: The `anypca.Model` of the fit.
        components_: (k, d), orthonormal rows.
        explained_variance_: (k,), descending.
        explained_variance_ratio_: (k,), shares of the whole variance.
        singular_values_: (k,), of the centred data.
        mean_: (d,).
        noise_variance_: The mean variance of the min(n, d) - k components that were not kept.
        n_components_: k.
        n_samples_: n.
        n_features_in_: d.
        feature_names_in_: (d,), if a frame with named columns was fitted.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> x = load_iris().data
        >>> pca = PCA(2).fit(x)
        >>> pca.transform(x).shape, pca.model_.hotelling_t2(x).shape
        ((150, 2), (150,))
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components, in place of any earlier fit.

        Args:
            X: Samples by features, (n, d): a dense, sparse or Dask array, an array on disk, a
                frame, or lists.
            y: Ignored.
        """
        start_fit(self, (*KEPT, "n_components_", "n_samples_"))
        X = validated(self, X, reset=True)
        wanted = self._wanted(X)
        model = anypca.fit(
            promoted(X),
            1 if wanted == 0 else wanted,
            solver=_SOLVERS[self.svd_solver],
            seed=seed_of(self.random_state),
        )
        self.n_components_ = 0 if wanted == 0 else model.n_components
        self.n_samples_ = X.shape[0]
        self._keep(model, self.n_components_)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """Fit to X, of shape (n, d), and return its scores, (n, k). `y` is ignored."""
        return self.fit(X).transform(X)

    def score_samples(self, X: Any) -> Array:
        """Each row's log likelihood under probabilistic PCA, whatever `whiten` is.

        Args:
            X: (n, d).

        Returns:
            The log densities, (n,), which are minus infinity if the covariance is singular.
        """
        model = self._gaussian()
        X = promoted(validated(self, X, reset=False), self.components_)
        if is_singular(model):
            return -math.inf - model.hotelling_t2(X)  # Any figure of each row gives the shape.
        return model.log_likelihood(X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples(X)`. `y` is ignored."""
        densities = self.score_samples(X)
        if is_dask_array(densities):
            densities = densities.compute()
        return float(backend_of(densities).to_numpy(densities).mean())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.array_api_support = False  # Tensors pass through without scikit-learn's dispatch.
        return tags

    def _wanted(self, X: Array) -> int | float | str | None:
        """`n_components`, under scikit-learn's defaults and limits."""
        k, most = self.n_components, min(X.shape)
        if k is None:
            uses_arpack = self.svd_solver == "arpack" or (
                self.svd_solver == "auto" and is_sparse(X)
            )
            return most - 1 if uses_arpack else None
        if isinstance(k, numbers.Integral) and k > most:
            raise ValueError(
                f"n_components={k} must be between 0 and min(n_samples, n_features)={most}"
            )
        if k == "mle" and X.shape[0] < X.shape[1]:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        return k
