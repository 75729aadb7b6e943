"""Opening the files and pickles of release 0.1.0, which are in format 1.

They hold the attributes of that release's classes, by name. Here those become the fields of the
schema. The layers' buffers need torch, so their part is in `anypca.torch._migration`.
"""

import functools
import math
import operator
import sys
import types
from typing import Any

import numpy as np

from anypca._backend import backend_of, map_arrays
from anypca._backend.numpy import NUMPY
from anypca._contract import FLOAT64_EPSILON
from anypca._fitting.moments import Moments
from anypca._fitting.sketch import Sketch, sketch_of
from anypca._linalg.basics import diagonal, nonzero, root, squared_norms
from anypca._model.assemble import assemble
from anypca._model.model import Model
from anypca._model.spectrum import solver_code
from anypca._saving.schema import KINDS, Fields, build

_MAPS = ("Model", "Whitening", "KernelModel", "KernelRidge")
_OLD_KINDS = (*_MAPS, "Kernel", "Moments", "Batch", "Gatherer")
_RECORDS = ("Digest", "Columns")  # The parts of old moments, which have no class now.
_RENAMED_KINDS = {"Gatherer": "RunningMoments"}
_RENAMED_FIELDS = {
    "count": "n_samples",
    "similarity": "kernel",
    "names": "feature_names",
    "_rows": "waiting_rows",
}
# Above this width an `IncrementalPCA` solved from its waiting rows, with no d×d moments.
_MOST_EXACT_FEATURES = 4096


def upgraded(kind: str, old: Fields) -> Any:
    """The object that stands for one of format 1."""
    if kind in _RECORDS:
        return types.SimpleNamespace(**old)
    fields = {_RENAMED_FIELDS.get(name, name): value for name, value in old.items()}
    if "feature_axis" in fields:
        features = {
            "axis": fields.pop("feature_axis"),
            "labels": (fields.pop("feature_names"),),
            "library": fields.pop("frame_library", None),
        }
        fields["features"] = build("Features", features)
    if "solver" in fields:
        fields["solver_code"] = solver_code(fields.pop("solver"))
        fields["max_components"] = float(fields["max_components"])
    if kind == "Model":
        # With these, every direction has the highest floor, which was the only one.
        fields["column_sizes"] = backend_of(fields["mean"]).xp.ones_like(fields["mean"])
        fields["epsilon"] = FLOAT64_EPSILON
    elif kind == "Batch":
        rows = {name: fields.pop(name) for name in ("x", "weights", "dtype", "n_samples")}
        fields["rows"] = build("Rows", rows)
    elif kind == "Gatherer":
        del fields["n_samples"]
    elif kind == "Moments":
        return _moments(fields)
    return build(_RENAMED_KINDS.get(kind, kind), fields)


# Moments


def _moments(old: Fields) -> Any:
    """They were a pile of digests, each of some of the rows. Those are added in float64."""
    digests = old.pop("digests")
    is_single = old.pop("is_single")
    moments = build("Moments", old)
    if not digests:
        return moments
    like = digests[0].matrix
    ops = backend_of(like)
    is_single = is_single or ops.wide == ops.xp.float32
    with NUMPY.session():
        parts = [_of_digest(digest)._summary().converted(NUMPY, is_single) for digest in digests]
        summary = functools.reduce(operator.add, parts).converted(ops, is_single)
    return ops.beside(moments._replace(summary=summary), like)


def _of_digest(digest: Any) -> Moments:
    """A digest held the correlation matrix of its rows, or a factor of it."""
    columns, source = digest.columns, backend_of(digest.matrix)
    matrix, mean, remainder, spread = map_arrays(
        lambda a: NUMPY.adopt(a, source, NUMPY.wide),
        (digest.matrix, columns.mean, columns.remainder, columns.spread),
    )
    if digest.is_factor:
        form, squares = "factor", squared_norms(matrix.mT)
    else:
        form, squares = "scatter", diagonal(matrix)
    fields = {
        "n_samples": np.full((1, 1), float(columns.count)),
        "mean": mean,
        "mean_remainder": remainder,
        "spread": spread * root(squares),  # The matrix is more accurate than the spread was.
        "unit": nonzero(spread),
        form: matrix,
    }
    return build("Moments", fields)


# Estimators


def upgraded_estimator(state: Fields) -> Fields:
    """The attributes of a pickled `PCA` or `IncrementalPCA`, from any release."""
    state = dict(state)
    if "_spectrum" in state:
        with backend_of(state["mean_"]).session():
            _upgrade_solved(state)
    if _has_only_wide_rows(state):
        rows = [batch.rows.x for batch in state["_seen"]._waiting]
        state["_seen"] = sketch_of(backend_of(rows[0]).xp.concat(rows), state["n_components_"])
    return state


def _has_only_wide_rows(state: Fields) -> bool:
    waiting = getattr(state.get("_seen"), "_waiting", None)
    if not waiting or state["n_features_in_"] <= _MOST_EXACT_FEATURES:
        return False
    return not state["_seen"]._total.n_samples


def _upgrade_solved(state: Fields) -> None:
    ops, (k, d) = backend_of(state["mean_"]), state["components_"].shape
    n = state.get("n_samples_") or state["n_samples_seen_"]
    variances, noise = state["explained_variance_"], state["noise_variance_"]
    remainder = state.pop("_mean_remainder")
    floor = state.pop("_floor")
    fitted_variances, deviations = state.pop("_spectrum")
    if variances is not fitted_variances:  # A program has set them.
        deviations = variances**0.5
    # scikit-learn averages the noise over min(n, d) - k directions.
    leftover_deviation = noise**0.5 * math.sqrt(max(min(n, d) - k, 0))

    if k and deviations.shape == (k,):
        model: Model = assemble(
            state["mean_"],
            state["components_"],
            deviations,
            noise_deviation=leftover_deviation / math.sqrt(max(d - k, 1)),
            n_samples=n,
            mean_remainder=remainder,
        )
        state["_fitted"] = model._replace(
            mean=state["mean_"], components=state["components_"], floor=floor
        )
        state["_reported"] = map_arrays(ops.copy, (variances, noise))
    if "_seen" not in state:
        return
    state["discarded_variance_ratio_"] = 0.0
    if state["_seen"] is None:  # A wide fit kept no statistics, so its result stands for them.
        state["_seen"] = _sketch_of_fit(state, remainder, float(leftover_deviation))


def _sketch_of_fit(state: Fields, remainder: Any, leftover_deviation: float) -> Sketch:
    ops, n, components = backend_of(state["mean_"]), state["n_samples_seen_"], state["components_"]
    fields = {
        "mean": ops.cast(state["mean_"], ops.wide)[None, :],
        "mean_remainder": ops.cast(remainder, ops.wide)[None, :],
        "spread": root(ops.cast(state["var_"], ops.wide))[None, :],
        "factors": (state["singular_values_"][: components.shape[0], None] * components,),
        "n_samples": float(n),
        "discarded_norm": leftover_deviation * math.sqrt(n - 1),
        "n_components": state["n_components_"],
    }
    return build("Sketch", fields)


# Pickles
#
# An old pickle imports a class, makes a blank instance, and hands it the old attributes. New ones
# never do, so on these classes `__setstate__` always means format 1.

# The names that it may import from modules that are gone.
_RETIRED_MODULES: dict[str, dict[str, type]] = {
    "anypca._view": {},
    "anypca._view.base": {"Columns": types.SimpleNamespace},
    "anypca._view.digest": {"Digest": types.SimpleNamespace},
    "anypca._model.kernel": {"KernelModel": KINDS["KernelModel"].cls},
    "anypca._model.ridge": {"KernelRidge": KINDS["KernelRidge"].cls},
    "anypca._fitting.gatherer": {"Gatherer": KINDS["RunningMoments"].cls},
}


def _set_old_state(blank: Any, old: Fields, kind: str) -> None:
    vars(blank).update(vars(upgraded(kind, old)))


def _serve_old_pickles() -> None:
    for name, classes in _RETIRED_MODULES.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(classes)
    for kind in _OLD_KINDS:
        cls: Any = KINDS[_RENAMED_KINDS.get(kind, kind)].cls
        cls.__setstate__ = functools.partialmethod(_set_old_state, kind=kind)


_serve_old_pickles()
