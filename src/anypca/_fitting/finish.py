"""From any solver's eigenpairs to a model: the count, null directions, signs and units."""

from anypca._backend import Array, backend_of, is_array, step
from anypca._contract import default_tol
from anypca._fitting.plan import Plan
from anypca._linalg.basics import root
from anypca._linalg.dense import extend_basis
from anypca._model.model import Model
from anypca._model.spectrum import solver_code
from anypca._solvers.problem import Solution
from anypca._view.base import Centring
from anypca._view.survey import row_bytes


def finish(solution: Solution, centring: Centring, plan: Plan, solver: str) -> Model:
    request = plan.request
    vectors = solution.vectors
    if request.fraction is None and vectors.shape[-2] < plan.count:
        vectors = extend_basis(vectors, plan.count, plan.goal.seed)
    model = Model(
        **_arrays(solution._replace(vectors=vectors), centring),
        count=centring.count[..., 0, 0] if is_array(centring.count) else centring.count,
        ddof=request.ddof,
        solver_code=solver_code(solver),
        max_components=float(plan.limit),
        epsilon=solution.ops.epsilon(vectors.dtype),
        floor=plan.goal.tolerance.floor,
        features=request.features,
    )._with_fixed_structure()
    if request.is_mle:
        return model.truncate(model._likeliest_count())
    return model


@step
def _arrays(solution: Solution, centring: Centring) -> dict[str, Array]:
    ops = solution.ops
    xp = ops.xp
    values, ties, count = solution.values, solution.ties, solution.vectors.shape[-2]
    if values.shape[-1] < count:
        values = _pad(values, count)
        ties = None if ties is None else _pad(_pad(ties, count).mT, count).mT
    norm = (centring.size * centring.count**0.5)[..., 0]
    # Under tracing a NaN in the data cannot raise, so it is spread to the whole result.
    signs = leading_signs(solution.vectors) + 0 * ops.stop_gradient(centring.size)
    mean = centring.mean[..., 0, :]
    return {
        "components": signs * solution.vectors,
        "singular_values": norm * root(values),
        "total_norm": norm[..., 0],
        "leftover_norm": (norm * root(solution.leftover))[..., 0],
        "ties": None if ties is None else signs * ties * signs.mT,
        "column_sizes": xp.ones_like(mean),
        "mean": mean,
        "mean_remainder": xp.zeros_like(mean)
        if centring.remainder is None
        else centring.remainder[..., 0, :],
        "scale": xp.ones_like(mean) if centring.scale is None else centring.scale[..., 0, :],
    }


def leading_signs(vectors: Array) -> Array:
    """The sign of each row's largest entry. Among entries that tie within rounding, the first."""
    ops = backend_of(vectors)
    rows = ops.block_rows(row_bytes(vectors, vectors.dtype))
    return ops.map_blocks(_leading_signs, [ops.stop_gradient(vectors)], rows)


def _leading_signs(vectors: Array) -> Array:
    ops = backend_of(vectors)
    xp = ops.xp
    sizes = abs(vectors)
    level = xp.max(sizes, axis=-1, keepdims=True) * (1 - default_tol(ops.epsilon(vectors.dtype)))
    first = xp.argmax(ops.cast(sizes >= level, xp.int8), axis=-1, keepdims=True)
    return 1 - 2 * ops.cast(xp.take_along_axis(vectors, first, axis=-1) < 0, vectors.dtype)


def _pad(a: Array, width: int) -> Array:
    ops = backend_of(a)
    zeros = ops.xp.zeros((*a.shape[:-1], width - a.shape[-1]), dtype=a.dtype, device=ops.device)
    return ops.xp.concat([a, zeros], axis=-1)
