"""JAX's derivatives: a rule of our own, a limit on their order, and a user's own parameters."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from anypca._backend.portable import HIGHEST_ORDER, SECOND_ORDER_ONLY, Array

T = TypeVar("T")


def differentiable(
    plain: Callable[..., T],
    ruled: Callable[..., T],
    inputs: tuple[Any, ...],
    session: Callable[[], contextlib.AbstractContextManager[None]],
) -> T:
    # Traced code cannot know whether it will be differentiated later, so JAX gets both.
    arrays, with_inputs = _arrays_of(inputs)
    with_results: list[Callable[[list[Array]], T]] = []

    def run(route: Callable[..., T], *arrays: Array) -> list[Array]:
        with session():
            results, rebuild = _arrays_of(route(*with_inputs(arrays)))
        with_results.append(rebuild)
        return results

    function = jax.custom_jvp(lambda *arrays: run(plain, *arrays))
    function.defjvp(functools.partial(jax.jvp, functools.partial(run, ruled)))
    results = function(*arrays)
    return with_results[0](results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def vanishing(order: int, a: Array) -> Array:
    """Zeros, as the derivative of this order of a function whose third derivative raises."""
    return jnp.zeros_like(a)


@vanishing.defjvp
def _(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if order == HIGHEST_ORDER:
        raise NotImplementedError(SECOND_ORDER_ONLY)
    return vanishing(order, *primals), tangents[0] * vanishing(order + 1, *primals)


def _arrays_of(tree: T) -> tuple[list[Array], Callable[[Sequence[Array]], T]]:
    """The arrays in a tree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Array]) -> T:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(i, a) for i, a in enumerate(others)])

    return [leaves[i] for i in places], rebuild


def hoisted(
    function: Callable[..., Array], examples: Sequence[Array]
) -> tuple[Callable[..., Array], tuple[Array, ...]]:
    opened = _Opened(function, is_single=not jax.config.jax_enable_x64)
    return opened, tuple(_closure_of(function, examples)[1])


@dataclasses.dataclass(frozen=True)
class _Opened:
    """A function of two arrays that is given what it closes over, in `closure_convert`'s order."""

    function: Callable[..., Array]
    is_single: bool  # Whether float64 is off, but for `in_float64`.

    def __call__(self, a: Array, b: Array, *parameters: Array) -> Array:
        if not (self.is_single and a.dtype == jnp.float64 and isinstance(a, jax.core.Tracer)):
            return self._evaluate(a, b, *parameters)
        # It will be lowered, and perhaps batched, when float64 is off again. Not every operation
        # survives the first, so that is tried now. A loop keeps them all from the second.
        shapes = (jax.ShapeDtypeStruct(m.shape, m.dtype) for m in (a, b, *parameters))
        traced = jax.jit(self._evaluate).trace(*shapes)
        with jax.enable_x64(False):
            traced.lower()
        return jax.custom_batching.sequential_vmap(self._evaluate)(a, b, *parameters)

    def _evaluate(self, a: Array, b: Array, *parameters: Array) -> Array:
        with jax.enable_x64(jax.config.jax_enable_x64 or a.dtype == jnp.float64):
            pair = jnp.asarray(a), jnp.asarray(b)
            pure, closed = _closure_of(self.function, pair)
            result = pure(*pair, *map(jnp.asarray, parameters, (c.dtype for c in closed)))
        return result if isinstance(a, jax.Array) else np.asarray(result)


def _closure_of(function: Callable[..., Array], arguments: Sequence[Array]) -> Any:
    # A new callable each time, since JAX would cache the values that it closes over.
    return jax.closure_convert(functools.partial(function), *arguments)
