"""What a factor model infers from the entries that a row has.

A centred and scaled row is z·loadings plus noise, where the factors z are standard normal. With one
noise for all features it is probabilistic PCA. See Tipping and Bishop, "Probabilistic principal
component analysis" (1999).
"""

import math
from typing import NamedTuple

from anypca._backend import Array, Tree, backend_of
from anypca._linalg.basics import diagonal, nonzero, root

# With no noise, a row with few entries would not determine its factors. So the noise's deviation
# is at least epsilon to this power, as a share of the smallest deviation that matters.
LEAST_NOISE_POWER = 1 / 3
_RIDGE_ROUNDINGS = 8  # Keeps a matrix invertible that rounding could make singular.


class Factors(NamedTuple):
    """The normal distribution of each row's factors, given its entries."""

    means: Array  # (..., n, k)
    covariances: Array  # (..., n, k, k)


class Imputer(Tree):
    """A factor model of centred and scaled rows.

    Its methods take `rows` with zeros in their holes, and `is_seen`, which is 0 there and else 1.
    """

    loadings: Array  # (..., k, d)
    noise: Array  # (..., 1, d), each feature's standard deviation, or (..., 1, 1) if they share it.

    @property
    def width(self) -> int:
        """The entries of working memory for each row."""
        k, d = self.loadings.shape[-2:]
        return d + k * k

    def factors(self, rows: Array, is_seen: Array) -> Factors:
        ops, k = self.ops, self.loadings.shape[-2]
        noise = nonzero(self.noise)  # A feature with no noise is constant, and has no loadings.
        columns = (self.loadings / noise).mT
        systems = as_matrices(ops.matmul(is_seen, flattened(outer_products(columns))), k)
        covariances = positive_inverse(systems + ops.eye(k, rows.dtype))
        return Factors(each_times(covariances, ops.matmul(rows / noise, columns)), covariances)

    def doubts(self, factors: Factors) -> Array:
        """(..., n, d): the variance that the doubt about its row's factors gives each entry."""
        pairs = flattened(outer_products(self.loadings.mT))
        return self.ops.matmul(flattened(factors.covariances), pairs.mT)

    def expected(self, factors: Factors) -> Array:
        """The rows that these factors give."""
        return self.ops.matmul(factors.means, self.loadings)

    def completed(self, rows: Array, is_seen: Array) -> Array:
        """The rows with the conditional mean in each hole."""
        return rows + (1 - is_seen) * self.expected(self.factors(rows, is_seen))

    def log_density(self, rows: Array, is_seen: Array) -> Array:
        """(..., n, 1): that of each row's entries, with its holes integrated out."""
        return self.log_density_given(self.factors(rows, is_seen), rows, is_seen)

    def log_density_given(self, factors: Factors, rows: Array, is_seen: Array) -> Array:
        """The same, for rows whose factors have been inferred."""
        xp = self.ops.xp
        residuals = is_seen * (rows - self.expected(factors)) / self.noise
        each_entry = residuals**2 + is_seen * (math.log(2 * math.pi) + 2 * xp.log(self.noise))
        total = xp.sum(each_entry, axis=-1) + xp.sum(factors.means**2, axis=-1)
        log_volume = self.ops.factorise("slogdet", factors.covariances)[1]
        return (log_volume - total)[..., None] / 2


def positive_inverse(matrices: Array) -> Array:
    """The inverses of positive definite matrices, whose diagonals may span any range."""
    ops = backend_of(matrices)
    gains = outer_products(1 / nonzero(root(diagonal(matrices))))
    ridge = _RIDGE_ROUNDINGS * ops.epsilon(matrices.dtype)
    ridge *= ops.eye(matrices.shape[-1], matrices.dtype)
    return gains * ops.factorise("inv", gains * matrices + ridge)


def outer_products(rows: Array) -> Array:
    return rows[..., :, None] * rows[..., None, :]


def each_times(matrices: Array, rows: Array) -> Array:
    """Each symmetric matrix times its own row."""
    return backend_of(rows).matmul(matrices, rows[..., None])[..., 0]


def flattened(matrices: Array) -> Array:
    *leading, size, _ = matrices.shape
    return backend_of(matrices).xp.reshape(matrices, (*leading, size * size))


def as_matrices(rows: Array, size: int) -> Array:
    return backend_of(rows).xp.reshape(rows, (*rows.shape[:-1], size, size))
