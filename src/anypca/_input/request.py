"""The arguments that say what kind of fit is wanted."""

import dataclasses
import math
import numbers
from typing import Any, TypeAlias

from anypca._input.axes import is_integer
from anypca._input.features import PLAIN, Features

SOLVERS = ("auto", "covariance", "svd", "gram", "randomized")
MISSING = ("raise", "drop", "em")
RULES = ("mle", "parallel")

# A dense or sparse array of any library, a frame, an xarray, or nested lists.
ArrayLike: TypeAlias = Any
# A count, a fraction of the variance, one of the rules, or None for all.
ComponentCount: TypeAlias = int | float | str | None


@dataclasses.dataclass(frozen=True)
class Request:
    n_components: ComponentCount
    solver: str = "auto"
    ddof: float = 1
    tol: float | None = None
    seed: int = 0
    features: Features = PLAIN
    center: Any = True
    standardize: Any = False

    def __post_init__(self) -> None:
        check_choice("solver", self.solver, SOLVERS)
        check_number("ddof", self.ddof, least=0)
        if self.tol is not None and not (_is_real(self.tol) and 0 < self.tol < 1):
            raise ValueError(f"tol must be between 0 and 1, or None, but is {self.tol!r}")
        if not is_integer(self.seed) or self.seed < 0:
            raise ValueError(f"seed must be an integer of at least 0, but is {self.seed!r}")
        # NumPy's scalars would pass for arrays, and promote float32.
        object.__setattr__(self, "ddof", float(self.ddof))
        k = self.n_components
        if not (k is None or self.rule or self.fraction or is_integer(k)):
            raise ValueError(
                "n_components must be a count of at least 1, a fraction between 0 and 1 "
                f"(exclusive), 'mle', 'parallel' or None, but is {k!r}"
            )
        if self.features.missing == "em" and not is_integer(k):
            raise ValueError(
                f"missing='em' needs a count for n_components, but got {k!r}: "
                "what it makes of the holes depends on that count"
            )

    @property
    def rule(self) -> str | None:
        k = self.n_components
        return k if isinstance(k, str) and k in RULES else None

    @property
    def is_mle(self) -> bool:
        return self.rule == "mle"

    @property
    def fraction(self) -> float | None:
        k: Any = self.n_components
        return float(k) if type(k) is not int and _is_real(k) and 0 < k < 1 else None

    def count(self, limit: int, meaning: str = "min(n, d)") -> int:
        """The count asked for, or the most that a rule may choose."""
        k: Any = self.n_components
        if not is_integer(k):
            return limit
        if not 1 <= k <= limit:
            raise ValueError(f"n_components={k} must be between 1 and {meaning} = {limit}")
        return int(k)

    def check_fixed_count(self, situation: str) -> None:
        if self.rule or self.fraction:
            raise ValueError(
                f"n_components={self.n_components!r} is not possible {situation}: the shape of the "
                "result would depend on the data. Pass a count or None"
            )

    def refuse_parallel(self, situation: str) -> None:
        if self.rule == "parallel":
            raise ValueError(
                f"n_components='parallel' is not possible {situation}: it shuffles the columns of "
                "a dense array in memory. Find the count on a dense sample of the rows"
            )


def check_choice(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"unknown {name} {value!r}; use one of {', '.join(map(repr, allowed))}")


def check_number(name: str, value: Any, least: float = -math.inf) -> None:
    if not (_is_real(value) and math.isfinite(value) and value >= least):
        bound = f" of at least {least}" if least > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{bound}, but is {value!r}")


def _is_real(value: object) -> bool:
    return isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)
