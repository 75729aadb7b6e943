"""What the Array API standard lacks, in versions that any library can run."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from anypca import _tuning

Array: TypeAlias = Any
DType: TypeAlias = Any
T = TypeVar("T")

# Rounding in a sum grows with its length, so longer sums are cut into pieces.
PRODUCT_TERMS = 4096
SUM_TERMS = 32
LONGEST_DIRECT_SUM = 8 * SUM_TERMS  # By a product with ones.
FOLD_TERMS = 16
ROUNDED_TERMS = 512  # Tensor cores truncate, so their sums fall short in proportion to the length.
MOST_PANELS = 4  # More would save few operations, and read the data more often.
_THIN = 8  # Columns of one operand for each of the other.
_COMMON_PERIODS, _SHORTEST_PERIOD = 2 * 3 * 5 * 7, 7
PROBE = 1 + 2.0**-16  # float32 holds this, and TF32 does not.
PROBE_SIZE = 512  # cuBLAS may keep a smaller product off the tensor cores.
ELEVEN_BITS = -(2**13)  # A mask for the bits of a float32.
HIGHEST_ORDER = 2
SECOND_ORDER_ONLY = "a fit has first and second derivatives only; stop its gradient to go further"


def add(first: Any, second: Any) -> Any:
    """The sum of two arrays or tuples of arrays. It may overwrite `first`."""
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(add, first, second))
    if first is not None:
        first += second
    return first


def fold(items: Sequence[Any], evaluate: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
    """Combine the values of all items as a shallow tree, holding few of them at a time."""
    if len(items) <= FOLD_TERMS:
        return functools.reduce(combine, map(evaluate, items))
    size = math.ceil(len(items) / FOLD_TERMS)
    groups = (items[start : start + size] for start in range(0, len(items), size))
    return functools.reduce(combine, (fold(group, evaluate, combine) for group in groups))


def has_rows(operand: Array) -> bool:
    """Whether an operand is cut into row blocks, rather than broadcast against each."""
    return operand is not None and operand.shape[-2] > 1


class Backend:
    """An array library on one device. Subclasses replace what they can do better."""

    profile = _tuning.PORTABLE
    loops_when_traced = False

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    # Types and conversion

    @functools.cached_property
    def wide(self) -> DType:
        """The widest floating dtype on the device."""
        info = self.xp.__array_namespace_info__()
        floats = info.dtypes(device=self.device, kind="real floating")
        return floats.get("float64", self.xp.float32)

    @property
    def has_float64(self) -> bool:
        """Whether `in_float64` can stay on the device."""
        return self.wide != self.xp.float32

    def is_float(self, dtype: DType) -> bool:
        return self.xp.isdtype(dtype, "real floating")

    def is_integer(self, dtype: DType) -> bool:
        return self.xp.isdtype(dtype, "integral")

    def bits(self, dtype: DType) -> int:
        if self.is_float(dtype):
            return self.xp.finfo(dtype).bits
        return self.xp.iinfo(dtype).bits if self.is_integer(dtype) else 1

    def precision(self, dtype: DType) -> DType:
        """The dtype of a model fitted to data of this dtype."""
        fits_float32 = self.bits(dtype) <= (32 if self.is_float(dtype) else 16)
        return self.xp.float32 if fits_float32 else self.wide

    def itemsize(self, dtype: DType) -> int:
        return 4 if dtype == self.xp.float32 else 8

    def epsilon(self, dtype: DType) -> float:
        return 2.0**-23 if dtype == self.xp.float32 else 2.0**-52

    def cast(self, a: Array, dtype: DType) -> Array:
        return a if a.dtype == dtype else self.xp.astype(a, dtype)

    def to_numpy(self, a: Array) -> np.ndarray:
        return np.from_dlpack(a, device="cpu")

    def from_numpy(self, a: np.ndarray, dtype: DType) -> Array:
        return self.xp.asarray(a, dtype=dtype, device=self.device, copy=True)

    def adopt(self, a: Array, source: "Backend", dtype: DType) -> Array:
        """An array of the backend `source`, in this library and on this device."""
        if source is self:
            return self.cast(a, dtype)
        return self.from_numpy(source.to_numpy(a), dtype)

    def beside(self, tree: T, like: Array) -> T:
        """Place arrays on the device of `like`, for a library whose backend spans devices."""
        return tree

    def describe(self, a: Array) -> str:
        library = self.xp.__name__.removeprefix("array_api_compat.").split(".")[0]
        return f"{library} float{8 * self.itemsize(a.dtype)}"

    def rounded_to_float32(self, a: Array) -> Array:
        """The part of `a` that float32 can hold, in the dtype of `a`."""
        return self.cast(self.cast(a, self.xp.float32), a.dtype)

    def copy(self, a: Array) -> Array:
        return self.xp.asarray(a, copy=True)

    def flipped(self, a: Array) -> Array:
        """aᵀ, to be read in row blocks."""
        return a.mT

    def sample(self, a: Array, count: int) -> Array:
        """About `count` evenly spaced rows."""
        n = a.shape[-2]
        stride = max(n // count, 1)
        # A stride in step with the data's own period would take only the first token of each text.
        while stride > _SHORTEST_PERIOD and math.gcd(stride, _COMMON_PERIODS) > 1:
            stride -= 1
        return a[..., min(stride // 2, n - 1) : n : stride, :]

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def arange(self, size: int, dtype: DType = None) -> Array:
        return self.xp.arange(size, dtype=dtype, device=self.device)

    def random(self, shape: tuple[int, ...], seed: Sequence[int], dtype: DType) -> Array:
        """Uniform numbers in [-1/2, 1/2), the same on every backend."""
        uniform = np.random.default_rng(seed).random(shape, dtype=np.float32)
        return self.from_numpy(uniform - 0.5, dtype)

    # Running, tracing and gradients

    def session(self) -> contextlib.AbstractContextManager[Any]:
        """The context for all work: the right device, full precision, no overflow warnings."""
        return np.errstate(all="ignore")

    def run(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        """Call a function that is marked as a `step`."""
        return function(*args, **kwargs)

    def in_float64(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function of small arrays where float64 exists: here, or else on the host.

        The arguments keep their dtypes. Floats in the result come back in `self.wide`.
        """
        if self.has_float64:
            return function(*args)
        return self._on_host(function, args)

    @property
    def host(self) -> "Backend":
        from anypca._backend.numpy import NUMPY

        return NUMPY

    def _on_host(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        from anypca._backend.trees import map_arrays

        host = self.host

        def move(a: Array, source: Backend, target: Backend, dtype: DType) -> Array:
            if not source.is_float(a.dtype):
                dtype = target.xp.int64 if source.is_integer(a.dtype) else target.xp.bool
            return target.adopt(a, source, dtype)

        def to_host(a: Array) -> Array:
            is_single = a.dtype == self.xp.float32
            return move(a, self, host, host.xp.float32 if is_single else host.wide)

        # Left spinning, the host's threads would slow the next step on this library's own.
        with host.session(), host.working_on(sys.maxsize):
            result = function(*map_arrays(to_host, args))
        return map_arrays(lambda a: move(a, host, self, self.wide), result)

    def is_traced(self, a: Array) -> bool:
        """Whether the values of `a` cannot be read."""
        return False

    def is_capturing(self) -> bool:
        """Whether a compiler is reading this Python code, so that reading a value would stop it."""
        return False

    def read(self, a: Array) -> Array:
        """`a` in NumPy, or as it is under tracing: one wait for several decisions."""
        return a if self.is_traced(a) else self.to_numpy(a)

    def holds(self, flags: Array) -> bool | None:
        """Whether all flags are set, or None under tracing. This waits for the device."""
        return None if self.is_traced(flags) else bool(self.xp.all(flags))

    def all(self, flags: Array) -> Array:
        """Whether all flags are set, in all the problems of a `vmap` too if it can branch."""
        return flags.all()

    def if_all(self, flags: Array, quick: Callable[[], T], safe: Callable[[], T]) -> T:
        """`quick()` if all flags are known to be set, and otherwise `safe()`."""
        return quick() if self.holds(flags) else safe()

    def loop(self, advance: Callable[[T], T], state: T, is_done: Callable[[T], Array]) -> T:
        """Advance a state until it is done. Under tracing, only if it `loops_when_traced`."""
        while not is_done(state):
            state = advance(state)
        return state

    def repeat(self, advance: Callable[[T], T], state: T, times: Array) -> T:
        """Advance a state a number of times. A compiler sees the step only once."""
        for _ in range(int(times)):
            state = advance(state)
        return state

    def may_differentiate(self, a: Array) -> bool:
        return False

    def stop_gradient(self, a: Array) -> Array:
        return a

    def differentiable(self, plain: Callable[..., T], ruled: Callable[..., T], *inputs: Any) -> T:
        """For trees that may be differentiated: `ruled(*inputs)`, or the equal but cheaper
        `plain(*inputs)` if it turns out that they are not."""
        return ruled(*inputs)

    def hoisted(
        self, function: Callable[..., Array], *examples: Array
    ) -> tuple[Callable[..., Array], tuple[Array, ...]]:
        """A user's function that takes as further arguments the traced arrays that it closes over,
        and those arrays. They can then be differentiated, or kept out of `in_float64`."""
        return function, ()

    def self_adjoint(
        self, function: Callable[[T, Array], Array], constants: T, rows: Array
    ) -> Array:
        """`function(constants, rows)`, which is linear in the rows and is its own transpose.

        Its derivatives are further calls, so it may iterate. The constants get none.
        """
        return function(constants, rows)

    def up_to_second_order(self, a: Array) -> Array:
        """`a`, through which a third derivative raises."""
        return a

    # Loops over row blocks

    def block_rows(self, row_bytes: int, least: int = 1) -> int:
        """Rows in a block: what fits the cache, or `least` as far as working memory allows."""
        most = self.profile.most_block_bytes // row_bytes
        rows = max(self.profile.block_bytes // row_bytes, min(least, most))
        return rows - rows % SUM_TERMS if rows > SUM_TERMS else max(rows, 1)

    def even_rows(self, n: int, most: int) -> int:
        """Rows in a block, so that every thread gets the same share of n."""
        return most

    def blocks(self, operands: Sequence[Array], rows: int) -> list[Callable[[], list[Array]]]:
        """For each row block, a function that cuts it out of every operand."""
        n = operands[0].shape[-2]

        def cut(start: int) -> list[Array]:
            stop = min(start + rows, n)
            return [a[..., start:stop, :] if has_rows(a) else a for a in operands]

        return [functools.partial(cut, start) for start in range(0, n, rows)]

    def working_on(self, size: int) -> contextlib.AbstractContextManager[Any]:
        """The context for a whole job on data of `size` bytes."""
        return contextlib.nullcontext()

    def reduce_items(
        self,
        function: Callable[[Any], T],
        items: Sequence[Any],
        item_bytes: int,
        combine: Callable[[T, T], T] = add,
    ) -> T:
        """Combine `function` over items that each need about `item_bytes` of working memory."""
        return fold(items, function, combine)

    def reduce_blocks(
        self,
        function: Callable[..., T],
        operands: Sequence[Array],
        rows: int,
        combine: Callable[[T, T], T] = add,
    ) -> T:
        """Combine `function(*operands)` over blocks of `rows` rows."""
        rows = self.even_rows(operands[0].shape[-2], rows)
        if operands[0].shape[-2] <= rows:
            return function(*operands)
        blocks, block_bytes = self.blocks(operands, rows), _block_bytes(operands[0], rows)
        return self.reduce_items(lambda cut: function(*cut()), blocks, block_bytes, combine)

    def map_blocks(
        self, function: Callable[..., Array], operands: Sequence[Array], rows: int
    ) -> Array:
        """`function(*operands)` for a function that treats each row alone, a block at a time."""
        n = operands[0].shape[-2]
        if n <= rows:
            return function(*operands)
        blocks = self.blocks(operands, rows)
        first = function(*blocks[0]())
        if not self.can_assemble(first):
            return self.xp.concat([first, *(function(*cut()) for cut in blocks[1:])], axis=-2)
        shape = (*first.shape[:-2], n, first.shape[-1])
        result = self.xp.empty(shape, dtype=first.dtype, device=self.device)
        result[..., :rows, :] = first

        def fill(i: int) -> None:
            result[..., i * rows : min((i + 1) * rows, n), :] = function(*blocks[i]())

        block_bytes = max(_block_bytes(operands[0], rows), _block_bytes(first, rows))
        self.reduce_items(fill, range(1, len(blocks)), block_bytes, combine=lambda *_: None)
        return result

    def can_assemble(self, block: Array) -> bool:
        """Whether blocks like this may be written into one array, which halves the memory."""
        return False

    # Sums and products

    def subtract(self, x: Array, origin: Array) -> Array:
        """x - origin, as a new array of the origin's dtype."""
        return self.cast(x, origin.dtype) - origin

    def product(self, a: Array, b: Array) -> Array:
        """The library's own a·b, which may round its operands."""
        return a @ b

    def rounds_products(self) -> bool:
        """Whether `product` keeps only eleven bits of float32 operands, as TF32 does."""
        return False

    def leading_bits(self, a: Array) -> Array:
        """The first eleven bits of each float32, with no gradient."""
        raise NotImplementedError

    def matmul(self, a: Array, b: Array) -> Array:
        """a·b at the full precision of the dtype, whatever the library's settings."""
        return self.multiplier(b)(a)

    def multiplier(self, b: Array) -> Callable[[Array], Array]:
        """`matmul` by a matrix that is used many times."""
        if not self.would_round(b):
            return lambda a: self.product(a, b)
        parts = self._parts(b)
        return lambda a: self._inner_of_parts(self._parts(a.mT), parts)

    def inner(self, a: Array, b: Array) -> Array:
        """aᵀ·b, accurate however many rows there are."""
        if self.would_round(a):
            return self._inner_of_parts(self._parts(a), self._parts(b))
        return self._inner_in_pieces(a, b, PRODUCT_TERMS)

    def combinations(self, rows: Array, coefficients: Array) -> Array:
        """coefficientsᵀ·rows, for few columns of coefficients."""
        return self.inner(rows, coefficients).mT

    def gram(self, a: Array) -> Array:
        """aᵀ·a. Half-precision operands give a float32 result."""
        if not self.would_round(a):
            return self._gram_in_tiles(a, PRODUCT_TERMS)
        high = self.leading_bits(a)
        return self._gram_of_parts(high, high - a)

    def _gram_of_parts(self, high: Array, excess: Array) -> Array:
        """`gram(high - excess)`, where the excess is too small for its square to matter."""
        across = self._inner_in_pieces(high, excess, PRODUCT_TERMS)
        return self._gram_in_tiles(high, _rounded_terms(high, high)) - (across + across.mT)

    def _gram_in_tiles(self, a: Array, terms: int) -> Array:
        """With no symmetric product, the tiles of one triangle are mirrored."""
        *stack, rows, width = a.shape
        narrowest = self.profile.panel_width
        if self.bits(a.dtype) < 32 or self.would_round(a):
            narrowest = self.profile.quick_panel_width
        count = min(int(width // narrowest), MOST_PANELS)
        if count < 2 or rows < width or stack:
            return self._inner_in_pieces(a, a, terms)
        size = math.ceil(width / count)
        panels = [a[:, start : min(start + size, width)] for start in range(0, width, size)]
        tiles: list[list[Array]] = []
        for i, left in enumerate(panels):
            mirrored = [earlier[i].mT for earlier in tiles]
            tiles.append(mirrored + [self._inner_in_pieces(left, b, terms) for b in panels[i:]])
        return self.xp.concat([self.xp.concat(row, axis=1) for row in tiles])

    def _inner_in_pieces(self, a: Array, b: Array, terms: int) -> Array:
        if a.shape[-2] <= 2 * terms:
            return self.product(a.mT, b)
        (a_pieces, a_rest), (b_pieces, b_rest) = (self._pieces(m, terms) for m in (a, b))
        total = self.xp.sum(self.product(a_pieces.mT, b_pieces), axis=-3)
        return total if a_rest is None else total + self.product(a_rest.mT, b_rest)

    def would_round(self, a: Array) -> bool:
        return a.dtype == self.xp.float32 and self.rounds_products()

    def _parts(self, a: Array) -> tuple[Array, Array]:
        """High and low parts, which multiply exactly even when products are rounded.

        See Fasi and others, "Matrix multiplication in multiword arithmetic" (2023).
        """
        high = self.leading_bits(a)
        return high, a - high

    def _inner_of_parts(self, a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
        (a_high, a_low), (b_high, b_low) = a, b
        terms, width = _rounded_terms(a_high, b_high), b_high.shape[-1]
        if _THIN * width <= a_high.shape[-1]:  # The time goes on reading, so `a_high` is read once.
            both = self._inner_in_pieces(a_high, self.xp.concat(b, axis=-1), terms)
            leading, correction = both[..., :width], both[..., width:]
        else:
            leading = self._inner_in_pieces(a_high, b_high, terms)
            correction = self._inner_in_pieces(a_high, b_low, PRODUCT_TERMS)
        return leading + (correction + self._inner_in_pieces(a_low, b_high, PRODUCT_TERMS))

    def probe(self, product: Callable[[Array, Array], Array], size: int = PROBE_SIZE) -> bool:
        """Whether a product rounds its float32 operands, whatever has caused that."""
        operand = self.xp.full((size, size), PROBE, dtype=self.xp.float32, device=self.device)
        return bool(product(operand, self.eye(size, operand.dtype))[0, 0] != PROBE)

    def column_sums(self, a: Array) -> Array:
        """The sums down the columns as a row, accurate however many rows there are."""
        if a.shape[-2] <= 2 * SUM_TERMS:
            return self.xp.sum(a, axis=-2, keepdims=True)
        pieces, rest = self._pieces(a, a.shape[-2] // SUM_TERMS)
        total = self.column_sums(self.xp.sum(pieces, axis=-3))
        return total if rest is None else total + self.xp.sum(rest, axis=-2, keepdims=True)

    def column_dots(self, a: Array, b: Array) -> Array:
        return self.column_sums(a * b)

    def _pieces(self, a: Array, rows: int) -> tuple[Array, Array | None]:
        """A stack of pieces of `rows` rows each, and the rows left over."""
        *stack, n, width = a.shape
        whole = n - n % rows
        pieces = self.xp.reshape(a[..., :whole, :], (*stack, n // rows, rows, width))
        return pieces, a[..., whole:, :] if whole < n else None

    def column_moments(self, a: Array) -> tuple[Array, Array]:
        """The sums and the sums of squares down the columns."""
        return self.column_sums(a), self.column_dots(a, a)

    def moments_in(self, x: Array, dtype: DType) -> tuple[Array, Array]:
        """`column_moments` of data that may be narrower than `dtype`."""
        return self.column_moments(self.cast(x, dtype))

    def affine(self, x: Array, gains: Array, offsets: Array | None, dtype: DType) -> Array:
        """x·gains + offsets, worked out in the dtype of the gains and then rounded to `dtype`."""
        result = self.cast(x, gains.dtype) * gains
        if offsets is not None:
            result += offsets
        return self.cast(result, dtype)

    def first_where(self, flags: Array, values: Array) -> Array:
        """Each row's value at its first flag that is set, as a column."""
        places = self.xp.argmax(self.cast(flags, self.xp.int8), axis=-1, keepdims=True)
        return self.xp.take_along_axis(values, places, axis=-1)

    def finite(self, a: Array) -> Array:
        """`a` with 0 for NaN and infinity, for which LAPACK would raise."""
        return self.xp.where(self.xp.isfinite(a), a, 0.0)

    def nonzero(self, a: Array) -> Array:
        return self.xp.where(a == 0, 1.0, a)

    def root(self, a: Array) -> Array:
        vanishes = a <= 0  # The inner `where` keeps the gradient finite.
        return self.xp.where(vanishes, 0.0, self.xp.sqrt(self.xp.where(vanishes, 1.0, a)))

    def exp(self, scratch: Array) -> Array:
        """The exponential of an array that may be overwritten."""
        return self.xp.exp(scratch)

    def pairwise(self, a: Array, b: Array, term: Callable[[Array], Array]) -> Array:
        """For each row of `a` and each row of `b`, the sum of `term` over their differences."""
        rows = self.block_rows(4 * math.prod(b.shape))
        return self.map_blocks(
            lambda part: self.xp.sum(term(part[:, None, :] - b), axis=-1), [a], rows
        )

    def manhattan(self, a: Array, b: Array) -> Array:
        return self.pairwise(a, b, abs)

    # Factorisations

    def factorise(self, name: str, a: Array, **options: Any) -> Any:
        """Call the function `name` of the standard's linear algebra extension."""
        return getattr(self.xp.linalg, name)(a, **options)

    def cholesky(self, a: Array) -> Array:
        """The lower factor L of a = L·Lᵀ, or NaN if `a` is not positive definite."""
        try:
            return self.factorise("cholesky", a)
        except np.linalg.LinAlgError:
            return a * math.nan

    def inverse_cholesky(self, a: Array) -> Array:
        """L⁻¹ for a positive definite a = L·Lᵀ."""
        return self.factorise("inv", self.cholesky(a))

    def triangle(self, a: Array, has_spare_digits: bool = False) -> Array:
        """The R of a QR factorisation, accurate however many rows there are."""
        *stack, n, width = a.shape
        rows = max(PRODUCT_TERMS if has_spare_digits else self.profile.triangle_rows, 4 * width)
        if n <= 2 * rows:
            return self._triangle(a)
        pieces, rest = self._pieces(a, rows)
        stacked = self.xp.reshape(self._triangle(pieces), (*stack, -1, width))
        return self.triangle(stacked if rest is None else self.xp.concat([stacked, rest], axis=-2))

    def _triangle(self, a: Array) -> Array:
        return self.factorise("qr", a)[1]


def _rounded_terms(a: Array, b: Array) -> int:
    """The rows in a piece of aᵀ·b. The pieces' results take little more room than the operands."""
    return min(max(ROUNDED_TERMS, min(a.shape[-1], b.shape[-1]) // 2), PRODUCT_TERMS)


def _block_bytes(a: Array, rows: int) -> int:
    itemsize = max(4, getattr(a.dtype, "itemsize", 8))
    entries = getattr(a, "stored_entries", math.prod(a.shape))
    return itemsize * rows * entries // a.shape[-2]
