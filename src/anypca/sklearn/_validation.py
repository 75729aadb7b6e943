"""scikit-learn's checks of input and its rules for dtypes, without its passes and copies."""

import collections
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from array_api_compat import is_dask_array
from sklearn import get_config
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, validate_data

from anypca._backend import Array, is_array
from anypca._backend.sparse import is_sparse
from anypca._data.stored import Stored, is_stored
from anypca._input.data import Widened
from anypca._input.frames import is_frame, with_digits_of
from anypca._input.plain import check_kind, with_digits_of_list
from anypca._input.xarrays import is_xarray, values_of

# The core finds NaN and infinity at no cost.
_OPTIONS = {"accept_sparse": True, "ensure_all_finite": False}
# scikit-learn keeps these dtypes, and converts any other to the first.
_KEPT_DTYPES = tuple(map(np.dtype, "dfe?" + np.typecodes["AllInteger"]))
_REMEMBERED_SETTINGS = 64
_valid_settings: collections.deque[tuple[type, str]] = collections.deque(
    maxlen=_REMEMBERED_SETTINGS
)


def start_fit(estimator: Any, fitted: Iterable[str]) -> None:
    """Check the parameters, and delete the attributes of any earlier fit."""
    _check_parameters(estimator)
    state = vars(estimator)
    for name in (*fitted, "n_features_in_", "feature_names_in_"):
        if name in state:
            del state[name]


def validated(estimator: Any, X: Any, reset: bool, dtype: Any = _KEPT_DTYPES) -> Array:
    """X as a matrix of real numbers, with the estimator's features recorded or checked.

    `dtype` is scikit-learn's option, for frames and lists. An array of numbers is not converted.
    """
    state = vars(estimator)
    if _is_clean(X) and "feature_names_in_" not in state:
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == state.get("n_features_in_"):
            return X
    X = _unwrapped(X)
    if _is_tensor(X):
        return validate_data(estimator, _with_known_shape(X), reset=reset, skip_check_array=True)
    values = validate_data(estimator, X, reset=reset, dtype=_dtype_for(X, dtype), **_OPTIONS)
    return with_digits_of(X, values) if is_frame(X) else with_digits_of_list(X, values)


def validated_scores(Z: Any) -> Array:
    Z = _unwrapped(Z)
    if _is_clean(Z) or _is_tensor(Z):
        return Z
    dtype = _dtype_for(Z, _KEPT_DTYPES)
    return check_array(Z, input_name="X", ensure_min_features=0, dtype=dtype, **_OPTIONS)


def promoted(X: Array, fitted: Array | None = None) -> Any:
    """X for the core, marked for float64 results wherever scikit-learn would give those.

    Its results are float32 only if X is, and so is the `fitted` array of the estimator.
    """
    if not _holds_numbers(X) or X.dtype == np.float64:
        return X
    fitted_double = isinstance(fitted, np.ndarray) and fitted.dtype == np.float64
    if X.dtype == np.float32 and not fitted_double:
        return X
    if isinstance(X, np.ndarray | Stored) or is_sparse(X):
        return Widened(X)
    # The core takes 64-bit integers to float64 itself, and keeps all their digits.
    if is_dask_array(X) and X.dtype not in (np.int64, np.uint64):
        return X.astype(np.float64)
    return X


def for_output(estimator: Any, scores: Array) -> Array:
    """The scores, which are computed if they are lazy and `set_output` will put them in a frame."""
    if type(scores) is np.ndarray or not is_dask_array(scores):
        return scores
    chosen = getattr(estimator, "_sklearn_output_config", {})
    if chosen.get("transform", get_config()["transform_output"]) == "default":
        return scores
    return scores.compute()


def seed_of(random_state: Any) -> int:
    if random_state is None or isinstance(random_state, numbers.Integral):
        return int(random_state or 0)
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))


def _check_parameters(estimator: Any) -> None:
    """scikit-learn's check, which costs as much as a small fit, made once for each setting."""
    values = [getattr(estimator, name) for name in estimator._parameter_constraints]
    if not all(isinstance(value, int | float | str | None) for value in values):
        return estimator._validate_params()
    setting = (type(estimator), repr(values))
    if setting not in _valid_settings:
        estimator._validate_params()
        _valid_settings.append(setting)


def _unwrapped(X: Any) -> Any:
    """An array that scikit-learn would load, in a form that can be passed on unread.

    What is no array at all is refused, since scikit-learn would walk through it.
    """
    if is_frame(X) or is_sparse(X):
        return X
    check_kind(X, "X")
    if is_xarray(X):
        X = values_of(X)
    elif is_stored(X):
        X = Stored.of(X)
    if isinstance(X, Stored) and X.is_small:
        return X.load()
    return X


def _dtype_for(X: Any, otherwise: Any) -> Any:
    return None if _holds_numbers(X) else otherwise


def _holds_numbers(X: Any) -> bool:
    dtype = getattr(X, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _with_known_shape(X: Array) -> Array:
    return X.compute_chunk_sizes() if is_dask_array(X) and math.isnan(X.size) else X


def _is_clean(X: Any) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in "biuf"


def _is_tensor(X: Any) -> bool:
    """Whether X is a matrix of another library, which the core reads where it lies."""
    if isinstance(X, Stored):
        if X.ndim != 2:
            raise ValueError(f"Found array with dim {X.ndim}, while dim <= 2 is required")
        return True
    if not is_array(X) or isinstance(X, np.ndarray | np.generic) or X.ndim != 2:
        return False
    return _holds_numbers(X) or not is_dask_array(X)
