"""JAX's loops over row blocks, within each device's share of the rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from anypca._backend.portable import Array, add, has_rows
from anypca._backend.trees import Tree

T = TypeVar("T")


class Flipped(Tree):
    """Stands in for a transpose that is only ever cut into row blocks. XLA would copy it whole."""

    source: Array
    shape = property(lambda self: self.source.shape[::-1])


def reduce_blocks(
    function: Callable[..., T], operands: Sequence[Array], rows: int, combine: Callable[[T, T], T]
) -> T:
    if operands[0].shape[-2] <= rows:
        return function(*operands)
    if combine is not add:
        loop = functools.partial(_scan_combine, function, combine, rows)
        shares: Array = _for_each_shard(loop, operands, 0)
        return functools.reduce(combine, shares)
    sums = _for_each_shard(functools.partial(_scan_sum, function, rows), operands, 0)
    return jax.tree.map(lambda a: a.sum(axis=0), sums)


def map_blocks(function: Callable[..., Array], operands: Sequence[Array], rows: int) -> Array:
    if operands[0].shape[-2] <= rows:
        return function(*operands)
    shards = _for_each_shard(functools.partial(_scan_map, function, rows), operands, -3)
    return shards.reshape(*shards.shape[:-3], -1, shards.shape[-1])


def _for_each_shard(loop: Callable[..., T], operands: Sequence[Array], axis: int) -> T:
    """Run a loop on each device's share of the rows: a slice across shares would gather them."""
    # With one share, `vmap` would only make the products batched ones, which are slower.
    if isinstance(operands[0], Flipped) or _count_shards(operands[0]) == 1:
        return jax.tree.map(lambda a: jnp.expand_dims(a, axis), loop(*operands))
    split = [split_in_shards(a) if has_rows(a) else a for a in operands]
    return jax.vmap(loop, [-3 if has_rows(a) else None for a in operands], axis)(*split)


def split_in_shards(a: Array) -> Array:
    return a.reshape(*a.shape[:-2], _count_shards(a), -1, a.shape[-1])


def _count_shards(a: Array) -> int:
    return math.gcd(a.shape[-2], jax.device_count())


def _cut(operands: Sequence[Array], start: Array, rows: int) -> list[Array]:
    def cut(a: Array) -> Array:
        if isinstance(a, Flipped):
            return lax.dynamic_slice_in_dim(a.source, start, rows, -1).mT
        return lax.dynamic_slice_in_dim(a, start, rows, -2)

    return [cut(a) if has_rows(a) else a for a in operands]


def _scan_combine(
    function: Callable[..., T], combine: Callable[[T, T], T], rows: int, *operands: Array
) -> T:
    n = operands[0].shape[-2]
    head = n if n < 2 * rows else rows + n % rows

    def advance(total: T, start: Array) -> tuple[T, None]:
        return combine(total, function(*_cut(operands, start, rows))), None

    first = function(*_cut(operands, 0, head))
    return first if head == n else lax.scan(advance, first, jnp.arange(head, n, rows))[0]


def _scan_sum(function: Callable[..., T], rows: int, *operands: Array) -> T:
    n = operands[0].shape[-2]
    if n <= rows:
        return function(*operands)
    # Blocks of one size leave few odd rows, which start the sum.
    rows = n // math.ceil(n / rows)
    odd = n % rows

    def of_first(count: int) -> T:
        return function(*_cut(operands, 0, count))

    if odd:
        first = of_first(odd)
    else:
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(functools.partial(of_first, rows)))

    def add_block(carry: tuple[T, T], start: Array) -> tuple[tuple[T, T], None]:
        # Kahan's sum: what each addition loses is carried to the next.
        total, lost = carry
        term = jax.tree.map(jnp.add, function(*_cut(operands, start, rows)), lost)
        new = jax.tree.map(jnp.add, total, term)
        return (new, jax.tree.map(lambda t, a, b: t - (a - b), term, new, total)), None

    carry = (first, jax.tree.map(jnp.zeros_like, first))
    return lax.scan(add_block, carry, jnp.arange(odd, n, rows))[0][0]


def _scan_map(function: Callable[..., Array], rows: int, *operands: Array) -> Array:
    n = operands[0].shape[-2]
    if n <= rows:
        return function(*operands)
    like = jax.eval_shape(lambda: function(*_cut(operands, 0, rows)))

    def fill(result: Array, start: Array) -> tuple[Array, None]:
        block = function(*_cut(operands, start, rows))
        return lax.dynamic_update_slice_in_dim(result, block, start, -2), None

    # The last block overlaps the one before it, so that all have one shape.
    starts = jnp.minimum(jnp.arange(0, n, rows), n - rows)
    return lax.scan(fill, jnp.zeros((*like.shape[:-2], n, like.shape[-1]), like.dtype), starts)[0]
