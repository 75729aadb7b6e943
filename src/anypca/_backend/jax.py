"""JAX: compiled steps, and loops and branches under tracing."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from anypca import _tuning
from anypca._backend import jax_blocks, jax_derivatives
from anypca._backend.portable import LONGEST_DIRECT_SUM, Array, Backend, DType, add
from anypca._backend.trees import Tree

T = TypeVar("T")

_MOST_PROGRAMS = 160  # Each takes about a megabyte. Those least recently used are dropped.
_NARROWEST_FLIPPED = 256
# A traced array has no device, so it gets the backend of the work that it is part of.
_current: contextvars.ContextVar["JaxBackend | None"] = contextvars.ContextVar("jax", default=None)


def jax_backend(a: Array) -> "JaxBackend":
    if isinstance(a, jax.core.Tracer):
        return _current.get() or _backend_for(jax.default_backend())
    return _backend_for(next(iter(a.sharding.device_set)).platform)


@functools.cache
def _backend_for(platform: str) -> "JaxBackend":
    return JaxBackend(platform)


for kind in Tree.kinds:
    jax.tree_util.register_dataclass(kind)


class JaxBackend(Backend):
    """One serves all devices of a platform: JAX moves new arrays to where the data is."""

    loops_when_traced = True
    has_float64 = True

    def __init__(self, platform: str) -> None:
        super().__init__(jnp, None)
        self.platform, self.profile = platform, _tuning.JAX_CPU
        if platform != "cpu":
            # A loop takes a block from each device's share at once, even if one device holds all.
            share = _tuning.JAX_GPU.block_bytes // jax.device_count()
            self.profile = dataclasses.replace(
                _tuning.JAX_GPU, block_bytes=share, most_block_bytes=share
            )

    @property
    def wide(self) -> DType:
        return jnp.float64 if jax.config.jax_enable_x64 else jnp.float32

    def is_float(self, dtype: DType) -> bool:
        return jnp.issubdtype(dtype, jnp.floating)

    def to_numpy(self, a: Array) -> np.ndarray:
        return np.asarray(a.astype(jnp.float32) if a.dtype == jnp.bfloat16 else a)

    def from_numpy(self, a: np.ndarray, dtype: DType) -> Array:
        return jax.device_put(np.array(a, dtype=dtype))

    def beside(self, tree: T, like: Array) -> T:
        if self.is_traced(like) or not like.committed:
            return tree
        place = like.sharding
        if isinstance(place, NamedSharding):
            place = NamedSharding(place.mesh, PartitionSpec())

        def move(a: Any) -> Any:
            is_elsewhere = _is_array(a) and not self.is_traced(a) and a.devices() != like.devices()
            return jax.device_put(a, place) if is_elsewhere else a

        return jax.tree.map(move, tree)

    def copy(self, a: Array) -> Array:
        return jnp.array(a)  # On the CPU an array may share a NumPy array's memory.

    def rounded_to_float32(self, a: Array) -> Array:
        # On a GPU, XLA would remove a round trip through float32.
        return lax.reduce_precision(a, exponent_bits=8, mantissa_bits=23)

    def flipped(self, a: Array) -> Array:
        is_large = a.ndim == 2 and 4 * a.size > self.profile.most_block_bytes
        is_wide = a.shape[-1] > max(2 * a.shape[-2], _NARROWEST_FLIPPED)
        return jax_blocks.Flipped(source=a) if is_large and is_wide else a.mT

    def sample(self, a: Array, count: int) -> Array:
        # Rows taken across the devices' shares would gather them.
        shards = jax_blocks.split_in_shards(a)
        some = super().sample(shards, math.ceil(count / shards.shape[-3]))
        return some.reshape(*a.shape[:-2], -1, a.shape[-1])

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with jax.default_matmul_precision("highest"):
                yield
        finally:
            _current.reset(token)

    def run(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs))
        variables = [leaf if _varies(leaf) else None for leaf in leaves]
        constants = tuple(None if _varies(leaf) else leaf for leaf in leaves)
        shapes = tuple(getattr(leaf, "shape", None) for leaf in variables)
        with self.session():
            return _program(function, structure, constants, shapes, self, self.profile)(variables)

    def in_float64(self, function: Callable[..., T], *args: Any) -> T:
        if self.platform == "cpu" and not self._has_tracers(args):
            # The same memory and the same LAPACK, with nothing to compile.
            like = next(filter(_is_array, jax.tree.leaves(args)))
            return self.beside(self._on_host(function, args), like)
        wide = self.wide

        with jax.enable_x64(True):  # For this thread and this call alone.
            leaves, structure = jax.tree.flatten(function(*args))
            floats = [a if _is_array(a) and self.is_float(a.dtype) else None for a in leaves]
            narrow = self.run(_narrowed, (floats, wide), {})
        kept = (a if b is None else b for a, b in zip(leaves, narrow, strict=True))
        return jax.tree.unflatten(structure, kept)

    def is_traced(self, a: Array) -> bool:
        return isinstance(a, jax.core.Tracer)

    def holds(self, flags: Array) -> bool | None:
        return None if self.is_traced(flags) else bool(np.all(np.asarray(flags)))

    def _has_tracers(self, tree: Any) -> bool:
        return any(map(self.is_traced, jax.tree.leaves(tree)))

    def all(self, flags: Array) -> Array:
        return _all(flags) if self.is_traced(flags) else np.all(flags)

    def if_all(self, flags: Array, quick: Callable[[], T], safe: Callable[[], T]) -> T:
        if self.is_traced(flags):
            return lax.cond(_all(flags), quick, safe)
        return super().if_all(flags, quick, safe)

    def loop(self, advance: Callable[[T], T], state: T, is_done: Callable[[T], Array]) -> T:
        if self._has_tracers(state):
            return lax.while_loop(lambda now: ~_all(is_done(now)), advance, state)
        return super().loop(advance, state, is_done)

    def repeat(self, advance: Callable[[T], T], state: T, times: Array) -> T:
        if self._has_tracers((state, times)):
            return lax.fori_loop(0, jnp.int32(times), lambda _, now: advance(now), state)
        return super().repeat(advance, state, times)

    def may_differentiate(self, a: Array) -> bool:
        return self.is_traced(a)

    def stop_gradient(self, a: Array) -> Array:
        return lax.stop_gradient(a)

    def differentiable(self, plain: Callable[..., T], ruled: Callable[..., T], *inputs: Any) -> T:
        return jax_derivatives.differentiable(plain, ruled, inputs, self.session)

    def hoisted(
        self, function: Callable[..., Array], *examples: Array
    ) -> tuple[Callable[..., Array], tuple[Array, ...]]:
        return jax_derivatives.hoisted(function, examples)

    def self_adjoint(
        self, function: Callable[[T, Array], Array], constants: T, rows: Array
    ) -> Array:
        # JAX uses the matrix only for its derivative, so any constant one can stand for it.
        return lax.custom_linear_solve(
            lambda b: b, rows, lambda _, b: function(constants, b), symmetric=True
        )

    def up_to_second_order(self, a: Array) -> Array:
        return a + jax_derivatives.vanishing(0, a)

    def reduce_blocks(
        self,
        function: Callable[..., T],
        operands: Sequence[Array],
        rows: int,
        combine: Callable[[T, T], T] = add,
    ) -> T:
        return jax_blocks.reduce_blocks(function, operands, rows, combine)

    def map_blocks(
        self, function: Callable[..., Array], operands: Sequence[Array], rows: int
    ) -> Array:
        return jax_blocks.map_blocks(function, operands, rows)

    def product(self, a: Array, b: Array) -> Array:
        if a.dtype == jnp.float16:
            return jnp.matmul(a, b, preferred_element_type=jnp.float32)
        if a.dtype == b.dtype == jnp.float64 and min(a.ndim, b.ndim) > 1:
            # `@` would record its dtype, which a later `vmap` narrows if float64 is off by then.
            stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            return lax.batch_matmul(*(jnp.broadcast_to(m, stack + m.shape[-2:]) for m in (a, b)))
        return a @ b

    def combinations(self, rows: Array, coefficients: Array) -> Array:
        # Left to itself, XLA turns this round, and then spends its time transposing the rows.
        thin = lax.optimization_barrier(coefficients.mT)
        return lax.optimization_barrier(self.inner(thin.mT, rows))

    def rounds_products(self) -> bool:
        return self._is_overridden

    @functools.cached_property
    def _is_overridden(self) -> bool:
        """Only the environment can overrule the highest precision, so one probe will do."""
        if self.platform == "cpu":
            return False
        with jax.ensure_compile_time_eval():
            return self.probe(functools.partial(jnp.matmul, precision="highest"))

    def leading_bits(self, a: Array) -> Array:
        return lax.reduce_precision(lax.stop_gradient(a), exponent_bits=8, mantissa_bits=10)

    def first_where(self, flags: Array, values: Array) -> Array:
        size = flags.shape[-1]  # `argmax` cannot be lowered from within `in_float64`.
        places = jnp.arange(size, dtype=jnp.int32)
        first = jnp.where(flags, places, size).min(axis=-1, keepdims=True)
        return jnp.where(places == first, values, 0).sum(axis=-1, keepdims=True)

    def column_sums(self, a: Array) -> Array:
        if self.platform == "cpu" and a.shape[-2] <= LONGEST_DIRECT_SUM:
            # On wide rows, a product is several times as quick as `sum`.
            return self.product(jnp.ones_like(a[..., :1]).mT, a)
        return a.sum(axis=-2, keepdims=True)  # Already summed as a tree.

    def pairwise(self, a: Array, b: Array, term: Callable[[Array], Array]) -> Array:
        return term(a[:, None, :] - b).sum(axis=-1)  # XLA fuses the large array away.

    def inverse_cholesky(self, a: Array) -> Array:
        identity = jnp.broadcast_to(self.eye(a.shape[-1], a.dtype), a.shape)
        return lax.linalg.triangular_solve(self.cholesky(a), identity, left_side=True, lower=True)

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        if name == "svd" and self.platform == "gpu":
            # The default, Jacobi's method, is less accurate.
            return lax.linalg.svd(a, algorithm=lax.linalg.SvdAlgorithm.QR, **options)
        return super().factorise(name, a, **options)

    def _triangle(self, a: Array) -> Array:
        return jnp.linalg.qr(a, mode="r")


@jax.custom_batching.custom_vmap
def _all(flags: Array) -> Array:
    """One answer for all the problems of a `vmap`, which would otherwise run both branches."""
    return jnp.all(flags)


@_all.def_vmap
def _(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return _all(flags), False


def _narrowed(arrays: T, dtype: DType) -> T:
    return jax.tree.map(lambda a: a.astype(dtype), arrays)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _varies(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | float)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    function: Callable[..., T], structure: Any, constants: tuple[Any, ...], *_: Any
) -> Callable[[list[Any]], T]:
    """A compiled function for each shape, since JAX frees programs only with their function."""

    def call(variables: list[Any]) -> T:
        def evaluate(variables: list[Any]) -> T:
            leaves = [c if v is None else v for v, c in zip(variables, constants, strict=True)]
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return function(*args, **kwargs)

        placed = [a for a in variables if a is not None and _has_explicit_axes(a)]
        return _with_auto_axes(evaluate, variables, placed) if placed else evaluate(variables)

    call.__name__ = function.__name__
    return jax.jit(call)


def _has_explicit_axes(a: Array) -> bool:
    return AxisType.Explicit in jax.typeof(a).sharding.mesh.axis_types


def _with_auto_axes(evaluate: Callable[[Any], T], variables: Any, placed: list[Array]) -> T:
    """Explicit axes want every product annotated, so let the compiler place them instead."""
    largest = jax.typeof(max(placed, key=lambda a: a.size))

    def place(result: Any) -> PartitionSpec:
        """A result with a row for each row of the data is split as the data is."""
        is_per_row = result.ndim and result.shape[:1] == largest.shape[:1]
        return PartitionSpec(*largest.sharding.spec[:1]) if is_per_row else PartitionSpec()

    with jax.sharding.use_abstract_mesh(largest.sharding.mesh):
        automatic = functools.partial(jax.sharding.auto_axes, evaluate)
        shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), variables)
        return automatic(out_sharding=jax.tree.map(place, shapes))(variables)
