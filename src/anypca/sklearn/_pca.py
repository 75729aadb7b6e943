"""`PCA`."""

import math
from typing import Any, Self

from sklearn import decomposition

import anypca
from anypca._backend import Array, backend_of
from anypca._backend.sparse import is_sparse
from anypca._input.data import is_integer
from anypca.sklearn._linear import LinearMethods
from anypca.sklearn._validation import check_parameters, seed_of, validated

_SOLVERS = {
    "auto": "auto",
    "full": "svd",
    "covariance_eigh": "covariance",
    "arpack": "randomized",
    "randomized": "randomized",
}


class PCA(LinearMethods, decomposition.PCA):
    """`sklearn.decomposition.PCA`, accurate by default, for arrays of any library and device.

    `tol`, `iterated_power`, `n_oversamples`, `power_iteration_normalizer` and `copy` are accepted
    and ignored: every solver works until it is accurate, and none changes its input.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        check_parameters(self)
        X, k = validated(self, X, reset=True), self.n_components
        most = min(X.shape)
        if k is None and (
            self.svd_solver == "arpack" or (is_sparse(X) and self.svd_solver == "auto")
        ):
            k = most - 1
        if is_integer(k) and k > most:
            raise ValueError(
                f"n_components={k} must be between 0 and min(n_samples, n_features)={most}"
            )
        if k == "mle" and X.shape[0] < X.shape[1]:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        options = {"solver": _SOLVERS[self.svd_solver], "seed": seed_of(self.random_state)}
        self._keep(anypca.fit(X, 1 if k == 0 else k, **options), 0 if k == 0 else None)  # type: ignore[arg-type]
        self.n_samples_ = X.shape[0]
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        return self.fit(X).transform(X)

    def score_samples(self, X: Any) -> Array:
        """Each row's log likelihood: minus infinity if the covariance is singular."""
        model = self._gaussian()
        densities = model._per_row(
            anypca.Model._log_likelihood, validated(self, X, reset=False), None
        )
        with (ops := backend_of(densities)).session():
            return ops.xp.where(ops.xp.isnan(densities), -math.inf, densities)

    def score(self, X: Any, y: Any = None) -> float:
        densities = self.score_samples(X)
        return float(backend_of(densities).to_numpy(densities).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.array_api_support = False  # Tensors pass through without scikit-learn's dispatch.
        return tags
