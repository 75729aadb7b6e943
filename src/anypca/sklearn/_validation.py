"""scikit-learn's checks of input, without their passes over the data."""

import collections
import numbers
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, validate_data

from anypca._backend import Array, is_array

# The core finds NaN and infinity at no cost.
_OPTIONS = {
    "dtype": [np.float64, np.float32, np.int64],
    "accept_sparse": True,
    "ensure_all_finite": False,
}
_valid_settings: collections.deque[tuple[type, str]] = collections.deque(maxlen=64)


def check_parameters(estimator: Any) -> None:
    """scikit-learn's check, which costs as much as a small fit, made once for each setting."""
    values = [getattr(estimator, name) for name in estimator._parameter_constraints]
    if not all(isinstance(value, int | float | str | None) for value in values):
        return estimator._validate_params()
    setting = (type(estimator), repr(values))
    if setting not in _valid_settings:
        estimator._validate_params()
        _valid_settings.append(setting)


def validated(estimator: Any, X: Any, reset: bool) -> Array:
    """X as an array of floats, with the estimator's features recorded or checked."""
    if _is_clean(X) and not hasattr(estimator, "feature_names_in_"):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == estimator.n_features_in_:
            return X
    return validate_data(estimator, X, reset=reset, skip_check_array=_is_tensor(X), **_OPTIONS)


def validated_scores(Z: Any) -> Array:
    return (
        Z
        if _is_clean(Z) or _is_tensor(Z)
        else check_array(Z, input_name="X", ensure_min_features=0, **_OPTIONS)
    )


def seed_of(random_state: Any) -> int:
    if random_state is None or isinstance(random_state, numbers.Integral):
        return int(random_state or 0)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _is_clean(X: Any) -> bool:
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.char in "fd"


def _is_tensor(X: Any) -> bool:
    return is_array(X) and not isinstance(X, np.ndarray | np.generic) and X.ndim == 2
