"""The variances of a fit, and choosing how many components to keep."""

from typing import Any, Self

import numpy as np

from anypca._backend import Array, static
from anypca._contract import SHARE_ROUNDING
from anypca._input.axes import is_integer
from anypca._linalg.basics import nonzero
from anypca._linalg.spectrum import count_for_fraction, knee, minka_count
from anypca._model.apply import Side
from anypca._model.mapping import Mapping, per_problem
from anypca._model.summary import Summary

# Files and pytrees hold a solver's place in this list, so new names go at its end.
SOLVER_NAMES = ("covariance", "svd", "gram", "randomized", "nystrom")


def solver_code(name: str) -> float:
    return float(SOLVER_NAMES.index(name))


class Spectrum(Mapping):
    """The base of the linear and the kernel model: variances, and rules for how many to keep."""

    singular_values: Array
    total_norm: Array  # The root of the sum of all squared singular values, kept or not.
    ddof: float = static()
    # These depend on the data, so they are leaves of the tree. They are floats until JAX makes
    # them arrays, with one value for each problem.
    count: Array  # The number of rows, or the sum of their weights.
    solver_code: Array
    max_components: Array
    floor: Array  # No singular value above this share of the first is null.

    @property
    def solver(self) -> str:
        """The method that found the components, which is never "auto".

        It reads "traced" while JAX hides it, and a traced fit records the first method tried.
        """
        if self.ops.is_traced(self.solver_code):
            return "traced"
        codes = np.unique(self._on_host(self.solver_code))
        return ", ".join(SOLVER_NAMES[int(code)] for code in codes)

    @property
    def n_components(self) -> int:
        """k, the number of components kept."""
        return self.singular_values.shape[-1]

    @property
    def n_samples(self) -> Any:
        """The number of rows, or the sum of their weights."""
        is_whole = isinstance(self.count, float) and self.count.is_integer()
        return int(self.count) if is_whole else self.count

    @property
    def explained_variance(self) -> Array:
        """(k,): the variance along each component, descending."""
        with self.ops.session():
            deviations = self._deviations()
            return deviations * deviations  # JAX dispatches this sooner than a power.

    @property
    def explained_variance_ratio(self) -> Array:
        """(k,): each component's share of the whole variance, kept or not."""
        with self.ops.session():
            return (self.singular_values / nonzero(self.total_norm)[..., None]) ** 2

    @property
    def total_variance(self) -> Array:
        """The sum of the variances of all directions, kept or not, after scaling."""
        return self._variance_of(self.total_norm)

    def truncate(self, n_components: int) -> Self:
        """The model of the first `n_components` components, as a new fit would give it.

        After a fit with missing="em", holes are still filled from all the components.

        Args:
            n_components: A count from 1 to k.
        """
        if not is_integer(n_components) or not 1 <= n_components <= self.n_components:
            raise ValueError(
                f"n_components={n_components!r} must be between 1 and the {self.n_components} "
                "components kept; fit again for more"
            )
        with self.ops.session():
            return self._first(int(n_components))

    def components_for(self, fraction: float) -> int:
        """The fewest components that explain this share of the variance. None of them is null.

        Args:
            fraction: Above 0, and at most 1.

        Raises:
            ValueError: If the answer lies beyond the components that were kept.
        """
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, but is {fraction!r}")
        shares = self._shares()
        count = count_for_fraction(shares, fraction, self._share_rounding())
        with self.ops.session():
            (nulls,) = np.nonzero(self._on_host(self._is_null()))
        if nulls.size:
            before_nulls = max(int(nulls[0]), 1)
            return min(count or before_nulls, before_nulls)
        if count is None and self.n_components < self._on_host(self.max_components):
            raise ValueError(
                f"the {self.n_components} components kept explain {shares.sum():.2%} of the "
                f"variance, which is short of {fraction}; fit again with more"
            )
        return count or self.n_components

    def elbow(self) -> int:
        """The number of components before the scree plot levels off.

        That is at the singular value farthest below the line from the first one to zero.

        Raises:
            ValueError: If the answer may lie beyond the components that were kept.
        """
        shares = self._shares()
        most = int(self._on_host(self.max_components))
        unseen = most - self.n_components
        if unseen:
            # The next share is at least the average of those that were not kept.
            shares = np.append(shares, max(1 - shares.sum(), 0) / unseen)
        count = knee(np.sqrt(shares), most)
        if unseen and count == self.n_components and shares[-1] > self._share_rounding():
            raise ValueError(
                f"the elbow may lie beyond the {self.n_components} components kept; "
                "fit again with more"
            )
        return max(count, 1)

    def summary(self) -> Summary:
        """A table of each component's variance and share, for a terminal or a notebook.

        `dict(model.summary())` gives its columns.
        """
        shares = self._shares()
        variances = self._on_host(self.explained_variance)
        return Summary(self._components().names, variances, shares, self._main_features())

    def __repr__(self) -> str:
        facts = [f"{self.n_components} components of {self.n_features} features"]
        if self._stack:
            facts.append(f"stack of {self._stack}")
        elif not self.ops.is_traced(self.singular_values):
            facts.append(f"{float(self.count):,.12g} samples")
            facts.append(f"{self._shares().sum():.1%} of variance")
        facts += [f"solver={self.solver!r}", self.ops.describe(self.singular_values)]
        return f"{type(self).__name__}({', '.join(facts)})"

    def _likeliest_count(self) -> int:
        """Minka's count, for a model that has every component."""
        with self.ops.session():
            (live,) = np.nonzero(self._on_host(~self._is_null()))
        if live.size < self.n_components:
            # The data lies in a subspace, and all of that is kept.
            return int(live.max(initial=0)) + 1
        return minka_count(self._shares(), float(self.count))

    def _first(self, count: int) -> Self:
        return self._replace(singular_values=self.singular_values[..., :count])

    def _main_features(self) -> list[tuple[str, ...]] | None:
        return None

    def _components(self) -> Side:
        return Side("components", self.n_components)

    def _variance_of(self, norm: Array) -> Array:
        with self.ops.session():
            return self._deviation_of(norm) ** 2

    def _deviation_of(self, norm: Array) -> Array:
        # With no axis, torch's forward mode would give float32 over a number a float64 tangent.
        return (norm[..., None] / per_problem((self.count - self.ddof) ** 0.5))[..., 0]

    def _deviations(self) -> Array:
        """The standard deviation along each component, which is finite where its square is not."""
        return self.singular_values / per_problem((self.count - self.ddof) ** 0.5)

    def _is_null(self) -> Array:
        """Whether each component's singular value is within the rounding of the data."""
        return self.singular_values <= self._highest_floor()

    def _highest_floor(self) -> Array:
        return per_problem(self.floor) * self.singular_values[..., :1]

    def _share_rounding(self) -> float:
        return SHARE_ROUNDING * float(self._on_host(self.floor))

    def _shares(self) -> np.ndarray:
        if self.singular_values.ndim > 1:
            raise ValueError("this needs the model of a single problem, not of a stack")
        if self.ops.is_traced(self.singular_values):
            raise ValueError(
                "this is not possible under tracing: the answer would depend on the data"
            )
        return self._on_host(self.explained_variance_ratio)
