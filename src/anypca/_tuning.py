"""Every speed constant: one profile for each kind of device.

Costs are in operations of a large float32 product, so they rank methods on any machine of a kind.
"""

import dataclasses

MEGABYTE = 2**20


@dataclasses.dataclass(frozen=True)
class Profile:
    """The defaults suit an Array API library on a CPU."""

    # A block of rows stays in cache between the operations on it.
    block_bytes: int = 2 * MEGABYTE
    # A product may ask for more rows than that, up to this working memory.
    most_block_bytes: int = 48 * MEGABYTE
    # Enough rows for a quick thin product, yet still in cache for a second one.
    product_rows: int = 256
    # A QR takes pieces of this many rows. A CPU sums in order, so longer ones would round more.
    triangle_rows: int = 128
    # A kernel's diagonal comes from square blocks of this many rows.
    diagonal_rows: int = 128
    # The fewest rows in a block of a sparse matrix.
    sparse_rows: int = 0
    # From this many entries, it is worth a wait to learn that the mean need not be subtracted.
    unshifted_entries: float = float("inf")
    # A stack is fitted in parts of this many entries, which stay in cache through all the passes.
    stack_entries: float = 3 * 2**20
    # Without a symmetric product, XᵀX is made of panels at least this wide, and mirrored.
    panel_width: float = float("inf")
    # The same on tensor cores, where narrower ones would wait for memory.
    quick_panel_width: float = 512

    # Whether each new shape costs a compilation, so that arrays should not grow.
    fixed_shapes: bool = False
    # Whether a float64 product costs only about two float32 ones. Consumer GPUs take 32 to 64.
    quick_float64: bool = True
    # The largest float32 matrix that is decomposed in float64 at the first try.
    largest_float64_eigh: float = float("inf")
    # A larger one is tried in float32 if its first eigenvalue is at most this many usual ones.
    widest_float32_spectrum: float = 75
    # Chebyshev iteration may have to give up, so all the eigenpairs must cost this many steps.
    worthwhile_filter_steps: int = 24
    # Krylov passes between two eigendecompositions, each of which waits for the device.
    passes_per_check: int = 1
    # A Krylov pass of fewer rows than this spends its time on reading, not on arithmetic.
    narrowest_block: float = float("inf")

    # XᵀX costs this times n·d²: 1 with a symmetric product.
    scatter_cost: float = 1.0
    # The same with float16 operands, where the library has a quick such product.
    half_scatter_cost: float = float("inf")
    # A Krylov pass costs this times n·d·width: 4 operations, at a lower rate on a CPU.
    thin_cost: float = 6.0
    # Reading and centring one entry of the data.
    entry_cost: float = 80.0
    # The calls that make up one Krylov pass, and one step of Chebyshev iteration.
    step_cost: float = 1.5e8
    filter_step_cost: float = 3e7
    # A float64 `eigh` of size m costs 15·m³, and these times m and m².
    eigh_row_cost: float = 0.0
    eigh_square_cost: float = 2e4

    def eigh_cost(self, size: int) -> float:
        return 15 * size**3 + self.eigh_square_cost * size**2 + self.eigh_row_cost * size


PORTABLE = Profile()
NUMPY = Profile(block_bytes=MEGABYTE, narrowest_block=16)  # Each thread has a block of its own.
TORCH_CPU = Profile(
    block_bytes=4 * MEGABYTE,
    most_block_bytes=12 * MEGABYTE,  # With a few larger ones, glibc maps fresh pages for each.
    product_rows=2048,
    panel_width=128,
    largest_float64_eigh=256,
    narrowest_block=16,
    scatter_cost=1.5,
    entry_cost=140.0,
)
JAX_CPU = Profile(
    block_bytes=4 * MEGABYTE,
    most_block_bytes=10 * MEGABYTE,  # With larger ones, each call maps fresh pages.
    stack_entries=float("inf"),
    panel_width=96,
    fixed_shapes=True,
    scatter_cost=1.7,
    thin_cost=7.0,
    entry_cost=150.0,
    step_cost=1.5e9,  # Iterating takes a dozen more programs, which a small saving would not repay.
)

# The rates are published ones. The costs of steps count kernels at 25 µs each, with the Python
# around them, which is what whole fits on an H100 imply.
GPU = Profile(
    block_bytes=256 * MEGABYTE,
    most_block_bytes=256 * MEGABYTE,
    triangle_rows=4096,
    diagonal_rows=2048,
    sparse_rows=2**20,
    unshifted_entries=2**24,
    stack_entries=float("inf"),
    panel_width=192,
    quick_float64=False,
    largest_float64_eigh=1024,  # Up to here it mostly waits, so a second try would cost more.
    widest_float32_spectrum=500,
    worthwhile_filter_steps=16,  # After a half-precision product it stops sooner.
    passes_per_check=3,
    scatter_cost=1.3,
    thin_cost=4.0,
    entry_cost=300.0,
    step_cost=1.5e11,
    filter_step_cost=1.3e10,
    eigh_row_cost=6e8,  # cuSOLVER takes about 12 µs a row, whatever the card.
    eigh_square_cost=0.0,
)
TENSOR_CORES = dataclasses.replace(GPU, half_scatter_cost=0.25)
MPS = dataclasses.replace(GPU, triangle_rows=PORTABLE.triangle_rows)  # Its QR runs on the CPU.
JAX_GPU = dataclasses.replace(TENSOR_CORES, fixed_shapes=True)

# Up to this n·d·min(n, d), an SVD costs less than the calls that checking a product takes.
TINY_WORK = 2**19
# Up to this, a float64 product costs less than judging a float32 one, and perhaps refining it.
SMALL_WORK = 2**25
# Krylov iteration takes about this many passes on data whose variances fall as a power law.
USUAL_PASSES = 6
# For a fraction it first takes a rough look, which may be wasted.
USUAL_PASSES_FOR_FRACTION = 12
# Chebyshev iteration takes about this many products.
USUAL_FILTER_STEPS = 14
# The derivative of a direction takes about this many passes of conjugate gradients.
USUAL_GRADIENT_PASSES = 20
# With this share of the components kept, XᵀX is cheaper to differentiate than thin products.
FORMED_SCATTER_SHARE = 1 / 5
# A stored entry of a sparse matrix costs about as much as this many entries of a dense one.
SPARSE_ENTRY_COST = 25
# Fetching or computing again an entry that is not in memory.
READ_COST = 1000.0
# An array on disk is read in parts of this size, beside which pooling their results is cheap.
PART_BYTES = 48 * MEGABYTE
# A part's chunks are asked for in groups of this size, which bounds the buffers in flight.
READ_BYTES = 12 * MEGABYTE
# If a pass over its columns costs more than this many over its rows, iterating is the quicker.
MOST_REREADS = 12
# A sparse file is read whole for each part that lies across its grain, so those are this few.
MOST_SPARSE_REREADS = 16
# Blocks of columns take this much longer to read than blocks of rows.
COLUMN_BLOCK_COST = 1.25
