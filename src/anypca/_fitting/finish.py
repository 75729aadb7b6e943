"""From any solver's eigenpairs to a model: the count, null directions, signs and units."""

import numpy as np

from anypca._backend import Array, backend_of, is_array, step
from anypca._data.centring import Centring
from anypca._fitting.plan import Plan
from anypca._linalg.basics import nonzero, padded, root
from anypca._linalg.orthogonal import extend_basis
from anypca._model.model import Model, gradient_placeholders
from anypca._model.signs import leading_signs
from anypca._model.spectrum import solver_code
from anypca._solvers.problem import Solution


def finish(solution: Solution, centring: Centring, method: str, plan: Plan) -> Model:
    if plan.request.fraction is None and solution.vectors.shape[-2] < plan.n_components:
        vectors = solution.ops.cast(solution.vectors, centring.mean.dtype)
        solution = solution._replace(
            vectors=extend_basis(vectors, plan.n_components, plan.goal.seed)
        )
    return model_of(_arrays(solution, centring), method, plan)


def model_of(arrays: dict[str, Array], method: str, plan: Plan) -> Model:
    ops, request, n_samples = backend_of(arrays["mean"]), plan.request, plan.n_samples
    model = Model(
        **arrays,
        count=n_samples[..., 0, 0] if is_array(n_samples) else n_samples,
        ddof=request.ddof,
        solver_code=solver_code(method),
        max_components=float(plan.max_components),
        epsilon=ops.epsilon(ops.xp.float32 if plan.is_single else ops.wide),
        floor=plan.goal.tolerance.floor,
        features=request.features,
    )
    if request.is_mle:
        return model.truncate(model._likeliest_count())
    if request.fraction is not None:  # Rounding may have left it short, with only nulls to add.
        (live,) = np.nonzero(~ops.to_numpy(model._is_null()))
        return model.truncate(int(live.max(initial=0)) + 1)
    return model


@step
def _arrays(solution: Solution, centring: Centring) -> dict[str, Array]:
    ops, dtype, count = solution.ops, centring.mean.dtype, solution.vectors.shape[-2]
    vectors = ops.cast(solution.vectors, dtype)
    roots = padded(ops.cast(root(solution.values), dtype), count)
    norm = (centring.size * centring.count**0.5)[..., 0]
    # Under tracing a NaN in the data cannot raise, so it is spread to the whole result.
    signs = leading_signs(vectors) + 0 * ops.stop_gradient(centring.size)
    # A constant column counts as large, so that a direction in such columns is null.
    sizes = nonzero(centring.column_sizes[..., 0, :])
    return {
        "components": signs * vectors,
        "singular_values": norm * roots,
        "total_norm": norm[..., 0],
        "leftover_norm": (norm * ops.cast(root(solution.leftover), dtype))[..., 0],
        "column_sizes": sizes / nonzero(ops.stop_gradient(roots[..., :1])),
        "mean": centring.mean[..., 0, :],
        "mean_remainder": centring.remainder[..., 0, :],
        "scale": centring.scale[..., 0, :],
        **gradient_placeholders(vectors),
    }
