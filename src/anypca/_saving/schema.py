"""What files and pickles hold, in format 2.

An object is stored as the name of its kind and a dict of fields. A field is an array, a number,
text, None, another such object, or a tuple of those.

The stored names never change, so a renamed attribute is listed as `stored_name="attribute"`.
To add an attribute, list it, and give it a default or a value in `migrations`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from anypca._backend import backend_of, map_arrays
from anypca._data.accumulator import Scatter
from anypca._data.rows import Rows
from anypca._data.statistics import Statistics
from anypca._data.summary import Factor, Summary
from anypca._fitting.batches import Batch
from anypca._fitting.moments import Moments
from anypca._fitting.running import RunningMoments
from anypca._fitting.sketch import Sketch
from anypca._input.features import Features
from anypca._kernel.functions import Kernel
from anypca._kernel.model import KernelModel, Remainders
from anypca._kernel.ridge import KernelRidge
from anypca._model.imputer import Imputer
from anypca._model.model import Model
from anypca._model.rotation import Rotation
from anypca._model.whitening import Span, Whitening

FORMAT = 2

Fields = dict[str, Any]
Table = dict[str, str]  # From stored names to attributes.


def _table(*same: str, **renamed: str) -> Table:
    return {name: name for name in same} | renamed


_FEATURES = _table("axis", "shape", "labels", "levels", "dimensions", "library", "missing")
_MAPPING = _table("mean", "mean_remainder", "scale", "features", "imputer")
_IMPUTER = _table("loadings", "noise")
_SPECTRUM = _MAPPING | _table(
    "singular_values",
    "total_norm",
    "ddof",
    "solver_code",
    "max_components",
    "floor",
    n_samples="count",
)
_MODEL = _SPECTRUM | _table(
    "components", "leftover_norm", "column_sizes", "epsilon", "ties", "span"
)
_SPAN = _table("turn", "coupling", "is_given")
_WHITENING = _MAPPING | _table("forward", "backward", "rotation", "method", "eps", "outside_gain")
_ROTATION = _MAPPING | _table("forward", "backward", "correlations", "method")
_KERNEL = _table("function", "origin", "unit", "degree", "coef0", "digits_lost")
_KERNEL_MODEL = _SPECTRUM | _table(
    "scores",
    "trace_left_out",
    "rows",
    "coefficients",
    "shift",
    "centre",
    "slopes",
    "given_gamma",
    "remainders",
    kernel="similarity",
)
_KERNEL_REMAINDERS = _table("coefficients", "shift", "centre", "rows", "origin", "unit")
# Unless they are empty, moments also have the fields of `_STATISTICS`, and a "scatter" S or a
# "factor" F with S = FᵀF. The covariance over n is S with its rows and columns times "unit".
# On a device with no float64, "low" holds what float32 rounds off each of those.
_MOMENTS = _table("rows", "error", "features")
_COLUMNS = _table("mean", "spread", mean_remainder="remainder")
_STATISTICS = _COLUMNS | _table("unit", n_samples="count")

# The rest lie only in pickles of estimators and layers.
_KERNEL_RIDGE = _MAPPING | _table("kernel", "scores", "coefficients")
# A sketch also has the fields of `_COLUMNS`.
_SKETCH = _table("factors", "discarded_norm", "n_components", n_samples="count")
_RUNNING_MOMENTS = _table(
    "group_bytes", "tol", total="_total", waiting="_waiting", waiting_rows="_waiting_rows"
)
_BATCH = _table("rows", "used", "features")
_ROWS = _table("x", "weights", "dtype", n_samples="count")

# These only carry gradients, which `copy` must keep, or hold places in a pytree.
ONLY_IN_PICKLES = ("ties", "span")


def _stored(value: Any, table: Table) -> Fields:
    return {name: getattr(value, attribute) for name, attribute in table.items()}


def _attributes(fields: Fields, table: Table) -> dict[str, Any]:
    if unknown := sorted(fields.keys() - table.keys()):
        raise ValueError(f"it holds {unknown}, which this release does not know; upgrade anypca")
    return {table[name]: value for name, value in fields.items()}


def _statistics_fields(statistics: Statistics) -> Fields:
    form = "factor" if isinstance(statistics.scatter, Factor) else "scatter"
    return _stored(statistics, _STATISTICS) | {form: statistics.scatter.matrix}


def _statistics(fields: Fields) -> Statistics:
    fields = dict(fields)
    scatter: Factor | Scatter
    if "factor" in fields:
        scatter = Factor(matrix=fields.pop("factor"))
    else:
        zeros = backend_of(fields["spread"]).xp.zeros_like(fields["spread"])
        scatter = Scatter(matrix=fields.pop("scatter"), rounding=zeros)
    return Statistics(**_attributes(fields, _STATISTICS), scatter=scatter)


def _model(fields: Fields) -> Model:
    return Model(**_attributes(fields, _MODEL))._with_fixed_structure()


def _moments(fields: Fields) -> Moments:
    rest = dict(fields)
    own = {name: rest.pop(name) for name in _MOMENTS if name in rest}
    summary = None
    if rest:
        low = rest.pop("low", None)
        summary = Summary(high=_statistics(rest), low=low and _statistics(low))
    return Moments(**_attributes(own, _MOMENTS), summary=summary)


def _sketch(fields: Fields) -> Sketch:
    own = dict(fields)
    columns = {attribute: own.pop(name) for name, attribute in _COLUMNS.items()}
    count = 0 * columns["spread"][:, :1] + own["n_samples"]
    return Sketch(**_attributes(own, _SKETCH), statistics=Statistics(**columns, count=count))


def _running_moments(fields: Fields) -> RunningMoments:
    running = RunningMoments()
    vars(running).update(_attributes(fields, _RUNNING_MOMENTS))
    return running


class Kind(NamedTuple):
    cls: type
    table: Table
    build: Callable[[Fields], Any] | None = None  # By default, the class is called.


KINDS = {
    "Model": Kind(Model, _MODEL, _model),
    "Whitening": Kind(Whitening, _WHITENING),
    "Rotation": Kind(Rotation, _ROTATION),
    "KernelModel": Kind(KernelModel, _KERNEL_MODEL),
    "Moments": Kind(Moments, _MOMENTS, _moments),
    "Features": Kind(Features, _FEATURES),
    "Imputer": Kind(Imputer, _IMPUTER),
    "Span": Kind(Span, _SPAN),
    "Kernel": Kind(Kernel, _KERNEL),
    "KernelRemainders": Kind(Remainders, _KERNEL_REMAINDERS),
    "KernelRidge": Kind(KernelRidge, _KERNEL_RIDGE),
    "Sketch": Kind(Sketch, _SKETCH, _sketch),
    "RunningMoments": Kind(RunningMoments, _RUNNING_MOMENTS, _running_moments),
    "Batch": Kind(Batch, _BATCH),
    "Rows": Kind(Rows, _ROWS),
}
NAMES = {kind.cls: name for name, kind in KINDS.items()}


def fields_of(value: Any) -> Fields:
    """What is stored of an object of one of the kinds."""
    fields = _stored(value, KINDS[NAMES[type(value)]].table)
    if isinstance(value, Moments) and value.summary is not None:
        fields |= _statistics_fields(value.summary.high)
        if value.summary.low is not None:
            fields["low"] = _statistics_fields(value.summary.low)
    if isinstance(value, Sketch):
        fields |= _stored(value.statistics, _COLUMNS)
    return fields


def build(name: str, fields: Fields) -> Any:
    """The object of this kind that has these stored fields."""
    kind = KINDS[name]
    value = kind.build(fields) if kind.build else kind.cls(**_attributes(fields, kind.table))
    # Loading the JAX backend is what makes these classes pytrees in a new process.
    map_arrays(backend_of, value)
    return value


def check_format(number: int) -> None:
    if number > FORMAT:
        raise ValueError(
            f"its format, {number}, is newer than this release's {FORMAT}; upgrade anypca"
        )
