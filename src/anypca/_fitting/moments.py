"""Running statistics that add, and their fit."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from anypca._backend import Array, Backend, Tree, is_array, static
from anypca._contract import check_matrix_size, default_tol, warn_unless
from anypca._data.centring import centring_for
from anypca._data.statistics import Statistics
from anypca._data.summary import Factor, Summary, operator_of, summary_of
from anypca._fitting.batches import Batch, check_missing_in_batches, read_batch
from anypca._fitting.pipeline import checked_statistics, fit_centred
from anypca._fitting.plan import Plan, make_plan
from anypca._input.data import check_row_count, read_like
from anypca._input.features import PLAIN, FeatureAxis, Features, HasFeatures, list_names
from anypca._input.request import Request
from anypca._input.weights import Weights, check_count
from anypca._model.model import Model
from anypca._solvers.choice import first_method

TOO_WIDE = "fit_stream(batches, k, reread=True) needs no such matrix, and reads the rows again"
_NO_ROWS = "there are no rows: every batch was empty or left out, or there was none"
_ROUNDED = 1 + 2.0**-20  # JAX may have rounded a tolerance to float32.


class Moments(Tree, HasFeatures):
    """All that a fit needs to know of any number of rows, as `anypca.moments` returns it.

    Moments are immutable. Add them in any order, with `+` or `sum`, and then `fit`. In JAX they
    are a pytree of one structure, so they can be added under `jit` and carried through `scan`.
    """

    summary: Summary | None = None
    rows: Array = 0.0  # Of nonzero weight.
    error: Array = 0.0  # The relative error that rounding may have left in a variance.
    features: Features = static(default=PLAIN)

    @property
    def n_samples(self) -> Any:
        """The number of rows, or the sum of their weights. For a stack it is an array."""
        if self.summary is None:
            return 0
        count = self._count()
        if is_array(count):
            return count[..., 0, 0]
        return int(count) if count.is_integer() else count

    @property
    def n_features(self) -> int | None:
        """d, or None if there has been no batch."""
        return None if self.summary is None else self.summary.high.mean.shape[-1]

    @property
    def mean(self) -> Array:
        """The mean of each feature, of shape (..., d)."""
        summary = self._summary()
        with summary.ops.session():
            return summary.ops.cast(summary.high.mean[..., 0, :], summary.dtype)

    def variance(self, ddof: float = 1) -> Array:
        """The variance of each feature, of shape (..., d), which divides by n - ddof."""
        return self._moment(_variance, ddof)

    def covariance(self, ddof: float = 1) -> Array:
        """The covariance, of shape (..., d, d), which divides by n - ddof."""
        return self._moment(_covariance, ddof)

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
        """The model that `anypca.fit` would give for all the rows together, with its arguments."""
        request = Request(n_components, solver, ddof, tol, seed, self.features, center, standardize)
        summary, weights = self._summary(), self._weights()
        ops, (*stack, _, d) = summary.ops, summary.high.mean.shape
        check_row_count(weights.samples, (weights.used, d))
        if stack or ops.is_traced(summary.high.mean):
            request.check_fixed_count("for a stack" if stack else "under tracing")
        like, dtype = summary.high.mean, summary.dtype
        with ops.session():
            plan = make_plan(request, weights, (weights.used, d), ops, dtype)
            self._warn_if_coarser(plan.goal.tolerance.relative)
            options = ops.beside((plan.center, plan.standardize), like)
            model = summary.apply(functools.partial(_fitted, plan=plan), *options)
            model = model._converted(ops, dtype)._with_fixed_structure()
            count = weights.count
            if is_array(count):
                count = ops.cast(count[..., 0, 0], dtype)
            return ops.beside(model._replace(count=count), like)

    def to(self, like: Any) -> Self:
        """The same moments in the library and on the device of an array, and at most as precise."""
        data = read_like(like)
        if self.summary is None:
            return self
        is_single = self.summary.is_single or data.precision == data.ops.xp.float32
        return data.ops.beside(self._converted(data.ops, is_single), data.array)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if self.summary is None or other.summary is None:
            return other if self.summary is None else self
        ops = self.summary.ops
        features = self.features.joined(other.features)
        are_single = self.summary.is_single and other.summary.is_single
        is_single = are_single or ops.wide == ops.xp.float32
        with ops.session():
            mine = self.summary.converted(ops, is_single)
            other = self._aligned(other._converted(ops, is_single))
            other = ops.beside(other, mine.high.mean)
            return Moments(
                summary=mine + other._summary(),
                rows=self.rows + other.rows,
                error=_larger(self.error, other.error),
                features=features,
            )

    def __radd__(self, other: int) -> Self:
        return self if other == 0 else NotImplemented  # So that `sum` works.

    def __repr__(self) -> str:
        if self.summary is None:
            return "Moments(empty)"
        where, count = self.summary.ops.describe(self.mean), self.n_samples
        if is_array(count):
            return f"Moments(stack of {tuple(count.shape)}, {self.n_features} features, {where})"
        return f"Moments({count:,.12g} samples of {self.n_features} features, {where})"

    def _summary(self) -> Summary:
        if self.summary is None:
            raise ValueError(_NO_ROWS)
        return self.summary

    def _warn_if_coarser(self, tol: float) -> None:
        if not self._summary().ops.is_traced(self.error):
            advice = "pass the same tol to moments, and do not mix float32 batches with float64"
            warn_unless(np.asarray(float(self.error)) <= _ROUNDED * tol, "these moments", advice)

    def _count(self) -> Array:
        """A float where it can be."""
        summary = self._summary()
        parts = [part.count for part in (summary.high, summary.low) if part is not None]
        if parts[0].ndim > 2 or summary.ops.is_traced(parts[0]):
            return parts[0]
        return sum(summary.ops.to_numpy(part).item() for part in parts)

    def _weights(self) -> Weights:
        count, ops = self._count(), self._summary().ops
        if ops.is_traced(count) or ops.is_traced(self.rows):
            enough = self._summary().high.mean.shape[-1] + 1
            return Weights(None, count, math.nan, enough, enough)
        if not float(self.rows):
            raise ValueError(_NO_ROWS)
        least = float(ops.to_numpy(count).min()) if is_array(count) else count
        return Weights.of_counts(count, least, int(self.rows))

    def _moment(self, function: Callable[[Statistics, float], Array], ddof: float) -> Array:
        summary, weights = self._summary(), self._weights()
        check_count(weights.least, ddof, weights.least != weights.used)
        with summary.ops.session():
            return summary.ops.cast(summary.apply(function, float(ddof)), summary.dtype)

    def _converted(self, ops: Backend, is_single: bool) -> Self:
        summary = self._summary()
        if summary.ops is not ops:  # JAX may have made arrays of these.
            self = self._replace(rows=float(self.rows), error=float(self.error))
        return self._replace(summary=summary.converted(ops, is_single))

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
        stacks = [tuple(m._summary().high.mean.shape[:-2]) for m in (other, self)]
        if stacks[0] != stacks[1]:
            raise ValueError("cannot add a stack of shape {} to one of shape {}".format(*stacks))
        if not (names and others) or names == others:
            return other
        ops, places = self._summary().ops, {name: i for i, name in enumerate(others)}
        order = ops.from_numpy(np.array([places[name] for name in names]), ops.arange(1).dtype)
        return other._replace(summary=other._summary().reordered(order))


def _larger(a: Array, b: Array) -> Array:
    """For floats and for traced values alike."""
    return a * (a >= b) + b * (b > a)


def _variance(statistics: Statistics, ddof: float) -> Array:
    return (statistics.spread**2 * (statistics.count / (statistics.count - ddof)))[..., 0, :]


def _covariance(statistics: Statistics, ddof: float) -> Array:
    scatter = statistics.scatter.scaled(statistics.unit)
    matrix = statistics.ops.gram(scatter.matrix) if isinstance(scatter, Factor) else scatter.matrix
    return matrix * (statistics.count / (statistics.count - ddof))


def _fitted(statistics: Statistics, center: Array, standardize: Array, plan: Plan) -> Model:
    """The model in float64, but with a mean that splits exactly into the rows' own precision."""
    ops, method = statistics.ops, plan.request.solver
    center = ops.cast(center, ops.wide) if is_array(center) else center
    centring, scatter = centring_for(statistics, center, standardize, plan.request.ddof, False)
    operator = operator_of(scatter, needs_rows=method not in ("auto", "covariance"))
    if method == "auto" and operator.known_scatter is None:
        method = first_method(operator.source, plan.goal, can_loop=False)
    elif method == "auto":
        method = "covariance"
    goal = plan.goal._replace(is_exact=True)  # Beside adding up the rows, that costs nothing.
    plan = dataclasses.replace(plan, goal=goal, n_samples=statistics.count)
    model = fit_centred(operator, centring, method, plan)
    return model._with_split_mean() if plan.is_single else model


def moments(
    x: Any = None,
    *,
    weights: Any = None,
    feature_axis: FeatureAxis = None,
    stacked: bool = False,
    missing: str = "raise",
    tol: float | None = None,
) -> Moments:
    """The statistics of a batch, on its device and with no autograd graph.

    Args:
        x: Samples by features, (n, d), dense or sparse, with any number of rows. With no batch the
            moments are empty, and add to any others.
        weights: As in `fit`. They broadcast over a stack.
        feature_axis: As in `fit`.
        stacked: Whether `x` is (..., n, d), a stack of independent problems.
        missing: "raise", or "drop" to leave out the rows that hold NaN, as in `fit`.
        tol: Pass it if the fit will ask for a smaller one than the default.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 5))
        >>> total = anypca.moments(x[:100]) + anypca.moments(x[100:])
        >>> model = total.fit(2)
    """
    Request(None, tol=tol)  # This checks it.
    check_missing_in_batches(missing)
    if x is None:
        return Moments()
    return moments_of(read_batch(x, weights, feature_axis, stacked=stacked, missing=missing), tol)


def moments_of(batch: Batch, tol: float | None) -> Moments:
    """A `tol` of 0 goes straight to the exact product."""
    ops, rows = batch.ops, batch.rows
    check_matrix_size(batch.width, TOO_WIDE)
    if not batch.used:
        if not ops.profile.fixed_shapes:
            return Moments()
        # One row that does not count gives the structure that later moments will have.
        *stack, _, d = rows.shape
        x = ops.xp.zeros((*stack, 1, d), dtype=rows.dtype)
        rows = rows._replace(x=ops.beside(x, rows.x), weights=0 * x[..., :1], count=0.0)
    tol = default_tol(ops.epsilon(rows.dtype)) if tol is None else float(tol)
    with ops.session(), ops.working_on(4 * math.prod(rows.shape)):
        # Whether the fit will standardise is not known, so even the smallest spread must be kept.
        statistics_in = functools.partial(
            checked_statistics, rows, is_exact=True, refuse=batch.refuse_non_finite
        )
        summary, error = summary_of(rows, statistics_in, tol)
    return Moments(summary=summary, rows=float(batch.used), error=error, features=batch.features)
