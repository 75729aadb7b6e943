"""Random problems for the search, and a check of all that a model says about one."""

import dataclasses

import numpy as np
from oracle import centred, column_norms, floors

# Each shape reaches another route: the SVD, a float64 product, the single pass, Chebyshev
# iteration, the Gram matrix, and Krylov iteration on the data and on its transpose.
SMALL = [(40, 6), (12, 30), (400, 25), (5000, 70), (90, 1500)]
LARGE = [(1500, 620), (30_000, 150), (560, 2500), (2300, 1900), (1400, 3300)]


def _steps(rng, rank):
    levels = np.sort(10 ** rng.uniform(-4, 0, rng.integers(1, 5)))[::-1]
    edges = np.sort(rng.integers(1, min(rank, 40) + 1, len(levels)))
    return np.append(levels, levels[-1] * rng.uniform(0.5, 0.99))[
        np.searchsorted(edges, np.arange(rank), "right")
    ]


def _near_ties(rng, rank):
    values = np.repeat(1 / np.sqrt(np.arange(1, rank + 1)), rng.integers(2, 12))[:rank]
    return values * (1 + 10 ** rng.uniform(-7, -2) * rng.random(rank))


def _spikes(rng, rank):
    spikes = 1 + 10 ** rng.uniform(-3, 4, rng.integers(1, 8))
    return np.append(spikes, np.ones(rank))[:rank]


def _faint_noise(rng, rank):
    signal = rng.uniform(0.3, 1, rng.integers(1, 15))
    return np.append(signal, 10 ** rng.uniform(-7, -2) * rng.uniform(0.5, 1, rank))[:rank]


def _low_rank(rng, rank):
    return rng.uniform(0.1, 1, min(rank, rng.integers(1, 15)))


def _power_law(rng, rank):
    return np.arange(1, rank + 1) ** -rng.uniform(0.2, 2)


def _geometric(rng, rank):
    return np.logspace(0, -rng.uniform(1, 9), min(rank, rng.integers(5, 200)))


SPECTRA = [_steps, _near_ties, _spikes, _faint_noise, _low_rank, _power_law, _power_law, _geometric]


def _alike(rng, x):
    return x


def _graded(rng, x):
    decades = rng.uniform(1, 6)
    return x * 10 ** rng.uniform(-decades, decades, x.shape[1])


def _massive(rng, x):
    x[:, rng.integers(0, x.shape[1], 3)] *= 10 ** rng.uniform(1, 6, 3)
    return x


def _dead(rng, x):
    dead = rng.integers(0, x.shape[1], 3)
    x[:, dead] = x[:, dead] * [0, 0, 1e-30] + [0, 7.7, 0]
    return x


def _copies(rng, x):
    return np.repeat(x, rng.integers(2, 30), axis=1)[:, : x.shape[1]]


def _few_values(rng, x):
    step = x.std() * 10 ** rng.uniform(-1.5, 0.5)
    return np.maximum(np.round(x / step), rng.choice([0, -np.inf])) * 0.37


COLUMNS = [_alike, _alike, _alike, _graded, _graded, _massive, _dead, _copies, _few_values]


@dataclasses.dataclass
class Problem:
    name: str
    x: np.ndarray
    k: int
    options: dict


def problem(seed, dtype, shapes):
    rng = np.random.default_rng(seed)
    n, d = shapes[seed % len(shapes)]
    spectrum, columns = rng.choice(SPECTRA), rng.choice(COLUMNS)
    values = spectrum(rng, min(n - 1, d))
    x = columns(rng, (_rotated(rng, _rotated(rng, np.diag(values), d).T, n).T))
    x = x + rng.choice([0, 0, 1, 1e3]) * x.std(0) * rng.normal(size=d)
    most = min(n, d)
    counts = [1, 3, 8, 20] if most > 1000 else [1, 3, 8, 20, 40, most // 4, most]
    k, options = int(min(rng.choice(counts), most)), {}
    if rng.random() < 0.2:
        options["weights"] = rng.choice([0, 1, 1, 2, 5], n).astype(dtype)
        options["weights"][:3] = 1
        k = min(k, int(np.count_nonzero(options["weights"])))
    if rng.random() < 0.15:
        options["standardize"] = True
    if rng.random() < 0.1:
        options["center"] = False
    name = f"seed {seed}: {n}×{d}, k={k}, {spectrum.__name__}, {columns.__name__}, {list(options)}"
    return Problem(name, x.astype(dtype), max(k, 1), options)


def _rotated(rng, rows, size):
    """Rows padded to `size`, and turned by a random rotation that needs no matrix."""
    rows = np.pad(rows, [(0, 0), (0, size - rows.shape[1])])
    for _ in range(2):
        waves = np.fft.fft(rows[:, rng.permutation(size)] * rng.choice([-1, 1], size), norm="ortho")
        rows = waves.real - waves.imag
    return rows


def misses(lib, model, problem):
    """For each attribute, its error as a share of what is promised."""
    x, options, dtype = problem.x, problem.options, lib.dtype
    matrix, norms = centred(x, **options), column_norms(x, **options)
    (n, d), k, u = matrix.shape, model.n_components, float(np.finfo(dtype).eps)
    weights = options.get("weights", np.ones(len(x))).astype(float)
    tol, divisor = 1e-4 if dtype == np.float32 else 1e-8, weights.sum() - 1
    exact = np.append(np.linalg.svd(matrix, compute_uv=False), np.zeros(d))[:d]
    values, components = lib.read(model.singular_values), lib.read(model.components)
    floor = floors(components, norms, exact[0], min(n, d), dtype) + 1e-300
    allowed, total = tol / 2 * exact[:k] + floor, (exact**2).sum()
    scores = matrix @ components.T
    mean = weights @ x.astype(np.longdouble) / weights.sum() * options.get("center", True)
    spread = np.linalg.norm(centred(x, weights), axis=0) / np.sqrt(weights.sum())
    found = {
        "singular_values": abs(values - exact[:k]) / allowed,
        "components": abs(np.linalg.norm(scores, axis=0) - exact[:k]) / allowed,
        "orthonormal": abs(components @ components.T - np.eye(k)) / tol,
        "order": 2.0 * (np.diff(values, prepend=np.inf) > 0),
        "signs": 2.0 * (components.max(1) < (1 - 2 * tol) * abs(components).max(1)),
        "total_variance": abs(lib.read(model.total_variance) * divisor - total)
        / (tol * total + 1e-300),
        "ratio": abs(np.sqrt(lib.read(model.explained_variance_ratio) * total) - exact[:k])
        / (2 * allowed + 1e-19 * exact[0]),
        "mean": abs(lib.read(model.mean) - mean) / (32 * u * (abs(mean) + spread) + 1e-30),
        "n_samples": 2.0 * (model.n_samples != weights.sum()),
    }
    if k < d:
        # The floor of a direction that is spread over all that the components leave.
        outside = (
            np.linalg.norm(np.eye(d) - components.T @ components, axis=0)
            if d < 1000
            else np.ones(d)
        )
        noise_floor = floors(outside, norms, exact[0], min(n, d), dtype)
        noise = np.sqrt((exact[k:] ** 2).sum() / (d - k))
        actual = np.sqrt(lib.read(model.noise_variance) * divisor)
        found["noise_variance"] = abs(actual - noise) / (0.005 * noise + noise_floor + 1e-18)
    if x.size <= 4_000_000:
        found["scores"] = _score_errors(matrix, exact, components, scores, u)
    # No direction that stands clear of its floor is dropped as null, and none below it is kept.
    white = lib.read(model.whitening("pca").transform(lib(x)))[weights > 0]
    is_kept = abs(white).max(0) > 0
    found["nulls"] = 2.0 * np.where(
        is_kept, exact[:k] < floor / 4, exact[:k] > 4 * floor + 1e-18 * (dtype == np.float32)
    )
    return {name: float(np.max(shares)) for name, shares in found.items()}


def _score_errors(matrix, exact, components, scores, u):
    """Against the exact scores, as far as the gaps between the variances allow."""
    k = len(components)
    directions = np.linalg.svd(matrix, full_matrices=False)[2][:k]
    k = len(directions)
    wanted = matrix @ directions.T
    wanted *= np.where((directions * components[:k]).sum(1) < 0, -1, 1)
    variances = np.append(exact, 0) ** 2
    gaps = np.minimum(-np.diff(variances, prepend=np.inf)[:k], -np.diff(variances)[:k])
    turn = 32 * u * exact[0] ** 2 / np.maximum(gaps, 1e-30 * exact[0] ** 2 + 1e-300)
    # The floor of a variance is 64 roundings. Those that tie within it have no directions apart.
    turn[gaps <= 64 * u * exact[0] ** 2] = np.inf
    return abs(scores[:, :k] - wanted).max(0) / ((1e-4 + turn) * abs(wanted).max() + 1e-300)
