"""A model from plain arrays, for the adapters that store a fit in their ecosystem's own way."""

import math

from anypca._backend import Array, backend_of
from anypca._contract import Tolerance
from anypca._input.features import Features
from anypca._linalg.basics import length
from anypca._model.model import Model
from anypca._model.spectrum import solver_code


def assemble(
    mean: Array,
    components: Array,
    deviations: Array,
    *,
    noise_deviation: Array | float = 0.0,
    n_samples: float = 2,
    ddof: float = 1,
    scale: Array | None = None,
    mean_remainder: Array | None = None,
    column_sizes: Array | None = None,
    epsilon: float = 0.0,
    feature_axis: int | None = None,
    solver: str = "svd",
) -> Model:
    """The model that has these attributes, in the library and precision of `mean`.

    It takes standard deviations, which are finite in float32 where variances are not.

    Args:
        mean: (d,).
        components: (k, d), orthonormal rows.
        deviations: (k,), the descending roots of `explained_variance`.
        noise_deviation: The root of `noise_variance`, the mean over the other d - k directions.
        n_samples: The number of rows. It bears on `singular_values`, and on no row's result.
        ddof: Variances divide by n_samples - ddof.
        scale: (d,), the divisor of each feature.
        mean_remainder: (d,), what rounding took from `mean`.
        column_sizes: (d,), as in `Model`. By default all columns count as large, which gives
            every direction the highest floor.
        epsilon: That of the dtype that was fitted, if it was coarser than that of `mean`.
        feature_axis: The axis that the model's methods take for the features.
        solver: The name that the model reports.
    """
    ops, (k, d) = backend_of(mean), components.shape
    xp, dtype = ops.xp, ops.precision(mean.dtype)
    epsilon = max(epsilon, ops.epsilon(dtype))
    most = max(k, min(math.ceil(n_samples), d))
    with ops.session():
        mean = ops.cast(mean, dtype)
        if scale is None:
            scale = xp.ones_like(mean)
        if mean_remainder is None:
            mean_remainder = xp.zeros_like(mean)
        if column_sizes is None:
            column_sizes = xp.ones_like(mean)
        to_norm = math.sqrt(n_samples - ddof)
        singular_values = to_norm * ops.cast(deviations, dtype)
        leftover = xp.zeros_like(mean[:1]) + noise_deviation
        leftover = to_norm * math.sqrt(d - k) * ops.cast(leftover, dtype)
        return Model(
            mean=mean,
            mean_remainder=ops.cast(mean_remainder, dtype),
            scale=ops.cast(scale, dtype),
            components=ops.cast(components, dtype),
            singular_values=singular_values,
            leftover_norm=leftover[0],
            total_norm=length(xp.concat([singular_values, leftover]))[0],
            count=float(n_samples),
            ddof=float(ddof),
            solver_code=solver_code(solver),
            max_components=float(most),
            column_sizes=ops.cast(column_sizes, dtype),
            epsilon=epsilon,
            floor=Tolerance.of_fit(None, epsilon, most).floor,
            features=Features(axis=feature_axis),
        )._with_fixed_structure()
