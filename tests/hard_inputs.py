"""Inputs that a careless PCA gets wrong. Each gives (x, k) for a dtype."""

import numpy as np
from oracle import planted

HARD = {}


def hard(make):
    def build(dtype):
        x, k = make(np.random.default_rng(7), dtype == np.float32)
        return x.astype(dtype), k

    HARD[make.__name__] = build
    return make


# Most share a shape, so that JAX compiles once for all of them.
N, D, K = 3000, 60, 10


def _falling(rng):
    return rng.normal(size=(N, D)) / np.sqrt(np.arange(1, D + 1))


@hard
def large_mean(rng, single):
    return _falling(rng) + (1e5 if single else 1e13), K


@hard
def million_rows(rng, single):
    return rng.normal(size=(1_000_000, 3)) * [1, 0.5, 0.1] + 1e4, 3


@hard
def sorted_rows(rng, single):
    x = _falling(rng)
    x[: N * 3 // 100] += 1e3
    return x, K


@hard
def one_wild_row(rng, single):
    x = _falling(rng)
    x[0] *= 1e5
    return x, K


@hard
def ill_conditioned_tall(rng, single):
    return planted(N, D, np.geomspace(1, 1e-4 if single else 1e-10, K)), K


@hard
def ill_conditioned_wide(rng, single):
    return planted(D, N, np.geomspace(1, 1e-4 if single else 1e-10, K)), K


@hard
def ill_conditioned_throughout(rng, single):
    return planted(N, D, np.geomspace(1, 1e-8 if single else 1e-17, D)), D


@hard
def ill_conditioned_and_large(rng, single):
    return planted(
        900, 700, np.geomspace(1, 1e-4 if single else 1e-10, K).tolist() + [1e-11] * 50
    ), K


@hard
def outlier_columns(rng, single):
    x = planted(N, D, 1 / np.sqrt(np.arange(1, D + 1)))
    x[:, [3, 30, 50]] *= 300
    return x, K


@hard
def two_valued_columns(rng, single):
    agree = (rng.random((50_000, 1)) < 0.5) ^ (rng.random((50_000, 6)) < 0.002)
    return np.where(agree, 0.7, 0.1), 6


@hard
def huge_near_duplicates(rng, single):
    x = _falling(rng)
    big = rng.normal(size=N) * (3e3 if single else 1e8)
    x[:, 0], x[:, 1] = big, big + 0.7 * rng.normal(size=N)
    return x, K


@hard
def pure_noise(rng, single):
    return rng.normal(size=(900, 700)), K


@hard
def many_ties(rng, single):
    return planted(900, 700, np.r_[np.ones(40), 0.8 / np.sqrt(np.arange(1, 300))]), 50


@hard
def rank_below_k(rng, single):
    return planted(N, D, [3, 2, 1]), K


@hard
def rank_below_k_wide(rng, single):
    return planted(D, N, [3, 2, 1]), K


@hard
def layer_norm(rng, single):
    x = _falling(rng)
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), D


@hard
def fewer_rows_than_features(rng, single):
    return rng.normal(size=(D, N)) + 3, D


@hard
def constant_columns(rng, single):
    x = _falling(rng)
    x[:, 5:] = 77.7
    return x, K


@hard
def identical_rows(rng, single):
    return np.full((N, D), 77.7), K


@hard
def huge_values(rng, single):
    return (_falling(rng) + 1) * (1e24 if single else 1e200), K


@hard
def tiny_values(rng, single):
    return (_falling(rng) + 1) * (1e-24 if single else 1e-200), K


@hard
def two_rows(rng, single):
    return rng.normal(size=(2, 5)), 2


@hard
def one_column(rng, single):
    return rng.normal(size=(9, 1)), 1
