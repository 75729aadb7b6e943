"""Rules for how many eigenvalues to keep. They read values, so they work on the host."""

import math

import numpy as np


def count_for_fraction(shares: np.ndarray, fraction: float, rounding: float) -> int | None:
    """The fewest leading shares that add up to `fraction`, or None if all fall short."""
    if shares[0] == 0:
        return 1  # There is no variance to explain.
    (enough,) = np.nonzero(np.cumsum(shares) >= fraction - rounding)
    return int(enough[0]) + 1 if enough.size else None


def predict_count(shares: np.ndarray, fraction: float, size: int) -> int:
    """How many shares will reach `fraction`, if the later ones go on falling as a power law."""
    known = len(shares)
    half = (known + 1) // 2
    last, earlier = max(float(shares[-1]), 1e-300), max(float(shares[half - 1]), 1e-300)
    slope = math.log(earlier / last) / math.log(known / half) if known > half else 0.0
    later = last * (np.arange(known + 1, size + 1) / known) ** -slope
    # The whole is known to be 1, so the later shares are scaled to what is left.
    left = 1 - float(shares.sum())
    reached = 1 - left + np.cumsum(later) * (left / max(later.sum(), 1e-300))
    return min(size, known + 1 + int(np.searchsorted(reached, fraction)))


def knee(roots: np.ndarray, rank: int) -> int:
    """The index of the singular value farthest below the line from the first to zero at `rank`."""
    return int(np.argmin(roots + roots[0] * np.arange(len(roots)) / rank))


def minka_count(variances: np.ndarray, n: float) -> int:
    """The count with the greatest evidence, by Laplace's approximation for probabilistic PCA.

    From Minka, "Automatic choice of dimensionality for PCA" (2000), with all d variances given.
    The count stops before any that are zero.
    """
    d, rank = len(variances), int(np.sum(variances > 0))
    if rank < d or d == 1:
        return max(rank, 1)
    spectrum = variances / variances[0]
    logs, tiny = np.log(spectrum), np.finfo(float).tiny
    evidence, prior, gaps, inverse_gaps = [], 0.0, 0.0, 0.0
    for k in range(1, d):
        newest, kept, dropped = spectrum[k - 1], spectrum[:k], spectrum[k:]
        noise = dropped.mean()
        prior += math.lgamma((d - k + 1) / 2) - (d - k + 1) / 2 * math.log(math.pi) - math.log(2)
        gaps += np.log(np.maximum(newest - dropped, tiny)).sum()
        inverse_gaps += np.log(np.maximum(1 / newest - 1 / kept[:-1], tiny)).sum()
        across = (d - k) * np.log(np.maximum(1 / noise - 1 / kept, tiny)).sum()
        freedom = d * k - k * (k + 1) / 2
        evidence.append(
            prior
            - n / 2 * (logs[:k].sum() + (d - k) * math.log(noise))
            + (freedom + k) / 2 * math.log(2 * math.pi / n)
            - (gaps + inverse_gaps + across) / 2
        )
    return int(np.argmax(evidence)) + 1
