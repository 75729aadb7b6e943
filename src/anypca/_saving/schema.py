"""What files and pickles hold, in format 2.

An object is stored as the name of its kind and a dict of fields. A field is an array, a number,
text, None, another such object, or a tuple of those.

The stored names, on the left of each table, never change. To rename an attribute, change the
right. To add one, add a line, and give it a default or a value in `migrations`.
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

_FEATURES = {
    "axis": "axis",
    "shape": "shape",
    "labels": "labels",
    "levels": "levels",
    "dimensions": "dimensions",
    "library": "library",
    "missing": "missing",
}
_MAPPING = {
    "mean": "mean",
    "mean_remainder": "mean_remainder",
    "scale": "scale",
    "features": "features",
    "imputer": "imputer",
}
_IMPUTER = {"loadings": "loadings", "noise": "noise"}
_SPECTRUM = _MAPPING | {
    "singular_values": "singular_values",
    "total_norm": "total_norm",
    "n_samples": "count",
    "ddof": "ddof",
    "solver_code": "solver_code",
    "max_components": "max_components",
    "floor": "floor",
}
_MODEL = _SPECTRUM | {
    "components": "components",
    "leftover_norm": "leftover_norm",
    "column_sizes": "column_sizes",
    "epsilon": "epsilon",
    "ties": "ties",
    "span": "span",
}
_SPAN = {"turn": "turn", "coupling": "coupling", "is_given": "is_given"}
_WHITENING = _MAPPING | {
    "forward": "forward",
    "backward": "backward",
    "rotation": "rotation",
    "method": "method",
    "eps": "eps",
    "outside_gain": "outside_gain",
}
_ROTATION = _MAPPING | {
    "forward": "forward",
    "backward": "backward",
    "correlations": "correlations",
    "method": "method",
}
_KERNEL = {
    "function": "function",
    "origin": "origin",
    "unit": "unit",
    "degree": "degree",
    "coef0": "coef0",
    "digits_lost": "digits_lost",
}
_KERNEL_MODEL = _SPECTRUM | {
    "scores": "scores",
    "trace_left_out": "trace_left_out",
    "kernel": "similarity",
    "rows": "rows",
    "coefficients": "coefficients",
    "shift": "shift",
    "centre": "centre",
    "slopes": "slopes",
    "given_gamma": "given_gamma",
    "remainders": "remainders",
}
_KERNEL_REMAINDERS = {
    "coefficients": "coefficients",
    "shift": "shift",
    "centre": "centre",
    "rows": "rows",
    "origin": "origin",
    "unit": "unit",
}
# Unless they are empty, moments also have the fields of `_STATISTICS`, and a "scatter" S or a
# "factor" F with S = FᵀF. The covariance over n is S with its rows and columns times "unit".
_MOMENTS = {"rows": "rows", "error": "error", "features": "features"}
_STATISTICS = {
    "n_samples": "count",
    "mean": "mean",
    "mean_remainder": "remainder",
    "spread": "spread",
    "unit": "unit",
}

# The rest lie only in pickles of estimators and layers.
_KERNEL_RIDGE = _MAPPING | {"kernel": "kernel", "scores": "scores", "coefficients": "coefficients"}
# A sketch also has the fields of `_COLUMNS`.
_COLUMNS = {"mean": "mean", "mean_remainder": "remainder", "spread": "spread"}
_SKETCH = {
    "factors": "factors",
    "n_samples": "count",
    "discarded_norm": "discarded_norm",
    "n_components": "n_components",
}
_RUNNING_MOMENTS = {
    "total": "_total",
    "waiting": "_waiting",
    "waiting_rows": "_waiting_rows",
    "group_bytes": "group_bytes",
    "tol": "tol",
}
_BATCH = {"rows": "rows", "used": "used", "features": "features"}
_ROWS = {"x": "x", "weights": "weights", "n_samples": "count", "dtype": "dtype"}

# These only carry gradients, which `copy` must keep, or hold places in a pytree.
ONLY_IN_PICKLES = ("ties", "span")


def _stored(value: Any, table: Table) -> Fields:
    return {name: getattr(value, attribute) for name, attribute in table.items()}


def _attributes(fields: Fields, table: Table) -> dict[str, Any]:
    if unknown := sorted(fields.keys() - table.keys()):
        raise ValueError(f"it holds {unknown}, which this release does not know; upgrade anypca")
    return {table[name]: value for name, value in fields.items()}


def _summary_fields(summary: Summary) -> Fields:
    """On a device with no float64, "low" holds what float32 rounds off each of the other fields."""
    fields = _statistics_fields(summary.high)
    if summary.low is not None:
        fields["low"] = _statistics_fields(summary.low)
    return fields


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
        fields |= _summary_fields(value.summary)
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
