"""Running statistics that add, and their fit."""

import functools
import math
from typing import Any, Self

import numpy as np

from anypca._backend import Array, Backend, DType, Tree, static
from anypca._contract import default_tol
from anypca._fitting.batches import Batch, read_batch
from anypca._fitting.finish import finish
from anypca._fitting.pipeline import checked_survey, solve
from anypca._fitting.plan import Plan, make_plan, warn_unless
from anypca._input.data import check_row_count, read_like
from anypca._input.features import PLAIN, Axis, FeatureAxis, Features, Names, list_names
from anypca._input.request import Request
from anypca._input.weights import check_count, read_per_feature
from anypca._linalg.basics import diagonal
from anypca._model.model import Model
from anypca._solvers import covariance
from anypca._solvers.problem import check_matrix_size
from anypca._view.base import centring_for
from anypca._view.digest import Digest, digest_of

TOO_WIDE = "fit_stream(batches, k, reread=True) needs no such matrix, and reads the rows again"


class Moments(Tree):
    """All that a fit needs to know of any number of rows. Add them, in any order, and `fit`."""

    # Rounding builds up in a long chain of float32 sums, so there digests of very different
    # sizes are kept apart, largest first. Otherwise there is one, or none.
    digests: tuple[Digest, ...] = ()
    rows: float = 0.0  # Of nonzero weight.
    is_single: bool = static(default=True)  # Whether the data is fitted in float32.
    error: float = static(
        default=0.0
    )  # The relative error that rounding may have left in a variance.
    features: Features = static(default=PLAIN)

    @property
    def feature_axis(self) -> Axis:
        return self.features.axis

    @property
    def feature_names(self) -> Names | None:
        return self.features.names

    @property
    def n_samples(self) -> float:
        """The number of rows, or the sum of their weights."""
        count = sum((digest.columns.count for digest in self.digests), 0.0)
        return int(count) if count.is_integer() else count

    @property
    def n_features(self) -> int | None:
        return self.digests[0].matrix.shape[1] if self.digests else None

    @property
    def mean(self) -> Array:
        whole = self._whole()
        with whole.ops.session():
            return whole.ops.cast(whole.columns.mean[0, :], self._dtype(whole.ops))

    def variance(self, ddof: float = 1) -> Array:
        """The variance of each feature, of shape (d,), which divides by n - ddof."""
        whole = self._whole()
        check_count(self.n_samples, ddof, self.rows != self.n_samples)
        with whole.ops.session():
            gain = self.n_samples / (self.n_samples - float(ddof))
            variances = whole.statistics().spread[0, :] ** 2 * gain
            return whole.ops.cast(variances, self._dtype(whole.ops))

    def covariance(self, ddof: float = 1) -> Array:
        whole = self._whole()
        check_count(self.n_samples, ddof, self.rows != self.n_samples)
        with whole.ops.session():
            centring = centring_for(whole.statistics(), True, False, float(ddof))
            gain = centring.size**2 * (self.n_samples / (self.n_samples - ddof))
            return whole.ops.cast(whole.scatter(centring) * gain, self._dtype(whole.ops))

    def fit(
        self,
        n_components: int | float | str | None = None,
        *,
        solver: str = "auto",
        center: Any = True,
        standardize: Any = False,
        ddof: float = 1,
        tol: float | None = None,
        seed: int = 0,
    ) -> Model:
        """The model that `anypca.fit` would give for all the rows together."""
        request = Request(n_components, solver, ddof, tol, seed, self.features)
        ops, d = self._ops(), self.n_features or 0
        plan, center, standardize = plan_for(
            request, self.rows, self.n_samples, d, ops, self._dtype(ops), center, standardize
        )
        return self._fit(center, standardize, plan)

    def to(self, like: Any) -> Self:
        """The same moments in the library and on the device of `like`, and at most as precise."""
        data = read_like(like)
        is_single = self.is_single or data.precision == data.ops.xp.float32
        return data.ops.beside(self._converted(data.ops, is_single), data.array)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if not (self.digests and other.digests):
            return self if self.digests else other
        features = self.features.joined(other.features)
        ops, is_single = self._ops(), self.is_single and other.is_single
        with ops.session():
            other = self._aligned(other._converted(ops, is_single))
            other = ops.beside(other, self.digests[0].matrix)
            digests = self._converted(ops, is_single).digests + other.digests
            return self._replace(
                digests=_merged(digests),
                rows=self.rows + other.rows,
                is_single=other.is_single,
                error=max(self.error, other.error),
                features=features,
            )

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented  # So that `sum` works.

    def __repr__(self) -> str:
        if not self.digests:
            return "Moments(empty)"
        where = self._ops().describe(self.mean)
        return f"Moments({self.n_samples:,.12g} samples of {self.n_features} features, {where})"

    def _fit(self, center: Array, standardize: Array, plan: Plan) -> Model:
        whole = self._whole()
        ops, goal = whole.ops, plan.goal
        with ops.session():
            center, standardize = ops.beside((center, standardize), whole.matrix)
            if not isinstance(standardize, bool):
                standardize = ops.cast(standardize, ops.wide)
            centring = centring_for(whole.statistics(), center, standardize, plan.request.ddof)
            if whole.is_factor or plan.request.solver not in ("auto", "covariance"):
                solution, solver = solve(whole, centring, plan, goal)
            else:
                scatter = whole.scatter(centring)
                solution, solver = (
                    covariance.solve_scatter(scatter, diagonal(scatter), goal),
                    "covariance",
                )
            advice = "pass the same tol to moments, and do not mix float32 batches with float64"
            warn_unless(np.asarray(self.error <= goal.tolerance.relative), "these moments", advice)
            return finish(solution, centring, plan, solver)._converted(ops, self._dtype(ops))

    def _ops(self) -> Backend:
        if not self.digests:
            raise ValueError("there are no rows: every batch was empty, or there was none")
        return self.digests[0].ops

    def _dtype(self, ops: Backend) -> DType:
        return ops.xp.float32 if self.is_single else ops.wide

    def _whole(self) -> Digest:
        with self._ops().session():
            digests = self._converted(self._ops(), self.is_single).digests
            return functools.reduce(lambda total, digest: digest + total, reversed(digests))

    def _converted(self, ops: Backend, is_single: bool) -> Self:
        moments = self._replace(is_single=is_single or ops.wide == ops.xp.float32)
        return moments._replace(
            digests=tuple(d.converted(ops, moments._dtype(ops)) for d in self.digests)
        )

    def _aligned(self, other: "Moments") -> "Moments":
        """`other` with its features in this one's order."""
        names, others = self.feature_names, other.feature_names
        if names and others and set(names) != set(others):
            odd = [name for name in names + others if name not in names or name not in others]
            raise ValueError(f"cannot add moments, as only one has column {list_names(odd)}")
        if self.n_features != other.n_features:
            raise ValueError(
                f"cannot add moments of {other.n_features} features to moments of {self.n_features}"
            )
        if not (names and others) or names == others:
            return other
        ops, places = self._ops(), {name: i for i, name in enumerate(others)}
        order = ops.from_numpy(np.array([places[name] for name in names]), ops.arange(1).dtype)
        return other._replace(digests=tuple(digest.reordered(order) for digest in other.digests))


def moments(
    x: Any = None,
    *,
    weights: Any = None,
    feature_axis: FeatureAxis = None,
    tol: float | None = None,
) -> Moments:
    """The statistics of a batch, on its device and with no autograd graph. With no batch, empty.

    `weights` and `feature_axis` are as in `fit`. Pass `tol` if the fit will ask for a smaller one.
    """
    Request(None, tol=tol)  # This checks it.
    if x is None:
        return Moments()
    return moments_of(read_batch(x, weights, feature_axis), tol)


def moments_of(batch: Batch, tol: float | None) -> Moments:
    """A `tol` of 0 goes straight to the exact product."""
    ops = batch.ops
    check_matrix_size(batch.width, TOO_WIDE)
    if not batch.count:
        return Moments()
    tol = default_tol(ops.epsilon(batch.dtype)) if tol is None else float(tol)
    with ops.session(), ops.working_on(4 * math.prod(batch.x.shape)):
        samples = batch.samples()
        # Whether the fit will standardise is not known, so even the smallest spread must be kept.
        columns = checked_survey(samples, batch.dtype == ops.wide, batch.refuse_non_finite)
        digest, error = digest_of(samples, columns, tol)
    return Moments(
        digests=(digest,),
        rows=float(batch.used),
        is_single=batch.dtype == ops.xp.float32,
        error=error,
        features=batch.features,
    )


def plan_for(
    request: Request,
    rows: float,
    count: float,
    d: int,
    ops: Backend,
    dtype: DType,
    center: Any,
    standardize: Any,
) -> tuple[Plan, Array, Array]:
    """The plan, `center` and `standardize` for rows that have been counted."""
    samples = max(int(rows), int(count))
    check_row_count(samples, (int(rows), d))
    check_count(count, request.ddof, rows != count)
    with ops.session():
        center = read_per_feature(center, "center", d, request.features, ops, dtype)
        standardize = read_per_feature(standardize, "standardize", d, request.features, ops, dtype)
    return (
        make_plan(request, int(rows), samples, d, ops.epsilon(dtype), center is True),
        center,
        standardize,
    )


def _merged(digests: tuple[Digest, ...]) -> tuple[Digest, ...]:
    ops = digests[0].ops
    ratio = 8 if ops.wide == ops.xp.float32 else math.inf
    pile = sorted(digests, key=lambda digest: -digest.columns.count)
    for i in reversed(range(len(pile) - 1)):
        if pile[i].columns.count < ratio * pile[i + 1].columns.count:
            pile[i : i + 2] = [pile[i] + pile[i + 1]]
    return tuple(pile)
