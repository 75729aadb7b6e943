"""`IncrementalPCA`."""

from typing import Any, Self

from sklearn import decomposition

import anypca
from anypca._backend import Array
from anypca._fitting.batches import Batch, read_batch
from anypca._fitting.gatherer import Gatherer
from anypca._view.base import Columns
from anypca.sklearn._linear import LinearMethods
from anypca.sklearn._validation import check_parameters, validated

# Above this width, rows that are at hand are fitted as they are, with no d×d moments.
_MOST_MOMENTS = 4096
_SOLVED = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "mean_",
    "var_",
    "_mean_remainder",
    "_floor",
    "_spectrum",
)


class IncrementalPCA(LinearMethods, decomposition.IncrementalPCA):
    """`sklearn.decomposition.IncrementalPCA`, with the exact result of `PCA` on all rows seen.

    Batches may be of any size. The fit is solved when an attribute or method next needs it.
    """

    _seen: Any  # A Gatherer, or None after a fit that kept no statistics.

    def fit(self, X: Any, y: Any = None) -> Self:
        check_parameters(self)
        X = validated(self, X, reset=True)
        batch = read_batch(X, None, None).checked()
        self.batch_size_ = self.batch_size or 5 * batch.width
        self._start(batch, first_rows=min(batch.used, self.batch_size_))
        if batch.width > _MOST_MOMENTS:
            self.n_samples_seen_, self._seen = batch.used, None
            self._solve_rows(batch, X)
        else:
            self._add(batch)._solve()
        return self

    def partial_fit(self, X: Any, y: Any = None, check_input: bool = True) -> Self:
        is_first = not hasattr(self, "n_samples_seen_")
        if is_first:
            check_parameters(self)
        batch = read_batch(validated(self, X, reset=is_first), None, None).checked()
        if is_first:
            self._start(batch, first_rows=batch.used)
        if self.n_components not in (None, self.n_components_):
            raise ValueError(
                f"n_components has changed from {self.n_components_} to {self.n_components} "
                "between calls to partial_fit"
            )
        return self._add(batch)

    def __getattr__(self, name: str) -> Any:
        if name in _SOLVED and vars(self).get("_seen") and "components_" not in vars(self):
            self._solve()
            return vars(self)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        # A pickle should hold statistics, and not the user's rows.
        if vars(self).get("_seen") and self.n_features_in_ <= _MOST_MOMENTS:
            self._seen.moments()
        return super().__getstate__()

    def _start(self, batch: Batch, first_rows: int) -> None:
        k = self.n_components or min(first_rows, batch.width)
        if k > batch.width:
            raise ValueError(f"n_components={k} invalid for n_features={batch.width}")
        self.n_components_, self.n_samples_seen_ = k, 0
        self._seen = Gatherer()

    def _add(self, batch: Batch) -> Self:
        if self._seen is None:
            raise ValueError(
                f"fit keeps no running statistics for more than {_MOST_MOMENTS} features; "
                "use partial_fit from the first batch"
            )
        self._seen.add(batch)
        self.n_samples_seen_ += batch.used
        for name in _SOLVED:
            self.__dict__.pop(name, None)
        return self

    def _solve(self) -> None:
        if self.n_features_in_ > _MOST_MOMENTS and not self._seen.total.n_samples:
            rows = self._seen.waiting[0].ops.xp.concat([batch.x for batch in self._seen.waiting])
            return self._solve_rows(read_batch(rows, None, None), rows)
        moments = self._seen.moments()
        self._keep_with(moments.fit(self.n_components_), moments._whole().statistics())

    def _solve_rows(self, batch: Batch, X: Array) -> None:
        with batch.ops.session():
            self._keep_with(anypca.fit(X, self.n_components_), batch.samples().survey(exact=True))

    def _keep_with(self, model: anypca.Model, columns: Columns) -> None:
        with model.ops.session():
            self._keep(model)
            self.var_ = model.ops.cast(columns.spread[0, :] ** 2, model.mean.dtype)
