"""`IncrementalPCA`."""

from typing import Any, Self

from array_api_compat import is_dask_array
from sklearn import decomposition

import anypca
from anypca._backend import Array
from anypca._data.stored import Stored
from anypca._fitting.batches import read_batch
from anypca._fitting.running import RunningMoments
from anypca._fitting.sketch import Sketch, sketch_of
from anypca.sklearn._linear import KEPT, LinearMethods
from anypca.sklearn._validation import promoted, start_fit, validated

# The most features whose exact statistics are kept: a matrix of 128 MiB.
_MOST_EXACT_FEATURES = 4096
# A Dask array is read this many numbers at a time.
_LAZY_BATCH_ENTRIES = 2**23
_BATCH_ROWS_PER_FEATURE = 5  # scikit-learn's default.
_SOLVED = (*KEPT, "var_", "discarded_variance_ratio_")
_FITTED = (*_SOLVED, "_seen", "n_components_", "n_samples_seen_", "batch_size_")


class IncrementalPCA(LinearMethods, decomposition.IncrementalPCA):
    """`sklearn.decomposition.IncrementalPCA`, with the result of `PCA` on all the rows seen.

    Up to 4,096 features it keeps exact statistics. Past that it keeps a low-rank summary of
    bounded size: `fit` is still exact, and `partial_fit` is exact until the summary is full.
    Batches may be of any size. The fit is solved when an attribute or method next needs it.

    Args:
        n_components: A count, or None for the smaller of d and the rows of the first batch.
        whiten: Whether `transform` scales each component to unit variance.
        copy: Ignored: the input is never changed.
        batch_size: The size of the first batch of `fit`, by default 5·d. It only bounds the
            default `n_components`.

    Attributes:
        model_: The `anypca.Model` of the rows seen so far.
        discarded_variance_ratio_: The share of the whole variance that the low-rank summary has
            left out, and 0 where there is none. No explained ratio is too small by more.
        var_: (d,), the variance of each feature, which divides by n.
        n_samples_seen_: n.
        batch_size_: The batch size, after `fit`.

    The other attributes are those of `PCA`, but for `n_samples_`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> x = load_iris().data
        >>> pca = IncrementalPCA(2).partial_fit(x[:100]).partial_fit(x[100:])
        >>> pca.n_samples_seen_, pca.components_.shape
        (150, (2, 4))
    """

    _seen: RunningMoments | Sketch

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components, in place of any earlier fit. `partial_fit` can add to this one.

        Args:
            X: Samples by features, (n, d): a dense, sparse or Dask array, an array on disk, a
                frame, or lists.
            y: Ignored.
        """
        start_fit(self, _FITTED)
        X = validated(self, X, reset=True)
        self.batch_size_ = self.batch_size or _BATCH_ROWS_PER_FEATURE * X.shape[1]
        self._start(X, first_rows=min(X.shape[0], self.batch_size_))
        self._solve()
        return self

    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        """Add a batch to the rows seen. One that is refused leaves the estimator as it was.

        Args:
            X: (n, d), with any number of rows, and of any kind that `fit` takes.
            y: Ignored.
            check_input: Ignored: the check is cheap.
        """
        if "_seen" not in vars(self):
            start_fit(self, _FITTED)
            X = validated(self, X, reset=True)
            self._start(X, first_rows=X.shape[0])
            return self
        X = validated(self, X, reset=False)
        if self.n_components not in (None, self.n_components_):
            raise ValueError(
                f"n_components has changed from {self.n_components_} to {self.n_components} "
                "between calls to partial_fit"
            )
        if isinstance(self._seen, Sketch):
            self._seen = self._seen.plus(promoted(X))
        elif is_dask_array(X) or isinstance(X, Stored):
            self._seen = RunningMoments(total=self._seen.moments() + _moments_of(X))
        else:
            self._seen.add(read_batch(promoted(X), None, None).checked())
        self.n_samples_seen_ += X.shape[0]
        for name in _SOLVED:
            self.__dict__.pop(name, None)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _SOLVED and "_seen" in vars(self) and "_fitted" not in vars(self):
            self._solve()
            return vars(self)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_is_fitted__(self) -> bool:
        return "_seen" in vars(self) or super().__sklearn_is_fitted__()

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(seen := vars(self).get("_seen"), RunningMoments):
            seen.moments()  # A pickle should hold statistics, and not the user's rows.
        return super().__getstate__()

    def _start(self, X: Array, first_rows: int) -> None:
        n, d = X.shape
        if not (n and d):
            raise ValueError(f"X has shape {(n, d)}, but the first batch cannot be empty")
        k = int(self.n_components or min(first_rows, d))
        if k > d:
            raise ValueError(f"n_components={k} invalid for n_features={d}")
        if d > _MOST_EXACT_FEATURES:
            self._seen = sketch_of(promoted(X), k)
        else:
            self._seen = RunningMoments(total=_moments_of(X))
        self.n_components_, self.n_samples_seen_ = k, n

    def _solve(self) -> None:
        seen = self._seen
        if isinstance(seen, Sketch):
            model, variances, discarded = seen.fit(), seen.variance(ddof=0), seen.discarded_ratio()
        else:
            moments = seen.moments()
            model, variances, discarded = moments.fit(self.n_components_), moments.variance(0), 0.0
        self._keep(model, self.n_components_)
        self.__dict__.setdefault("var_", variances)
        self.discarded_variance_ratio_ = discarded


def _moments_of(X: Array) -> anypca.Moments:
    if isinstance(X, Stored):
        parts = X.map_parts(lambda part, _: _moments_of(part))
        return sum(parts, anypca.moments())
    if not is_dask_array(X):
        return anypca.moments(promoted(X))
    rows, total = _LAZY_BATCH_ENTRIES // X.shape[1], anypca.moments()
    for start in range(0, X.shape[0], rows):
        total += anypca.moments(promoted(X[start : start + rows].compute()))
    return total
