"""A seeded search for wrong results. `--long` makes it a hundred times as long."""

import collections
import dataclasses

import numpy as np
import problems
import pytest

import anypca
from anypca._backend import backend_of
from anypca._data import operator
from anypca._linalg import chebyshev, krylov
from anypca._solvers import covariance

LONGER = 100
ONCE_MISSED = [1180314, 1184593, 1184814, 1184852, 1204198, 1205160, 1205200, 1205538]
ONCE_MISSED_IN_STREAMS = [1179428, 1204726]
SEEDS_OF_EACH_ROUTE = [2, 3, 6, 11, 15]


@pytest.fixture
def seeds(request, lib):
    """Seeds that differ between the backends. JAX compiles for each problem, so it gets few."""

    def take(count):
        count *= LONGER if request.config.getoption("long") else 1
        first = 1000 * sum(f"{lib.name}{lib.dtype.__name__}".encode())
        return range(first, first + max(count // (10 if "jax" in lib.name else 1), 2))

    return take


def check(lib, problem, fit):
    options = dict(problem.options)
    if "weights" in options:
        options["weights"] = lib(options["weights"])
    model = fit(lib(problem.x), problem.k, **options)
    misses = problems.misses(lib, model, problem)
    assert {name: share for name, share in misses.items() if not share <= 1} == {}, problem.name
    return model


@pytest.mark.usefixtures("both_routes")
def test_small_problems(lib, seeds):
    for seed in seeds(20):
        check(lib, problems.problem(seed, lib.dtype, problems.SMALL), anypca.fit)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("seed", ONCE_MISSED)
def test_problems_that_the_long_search_found(lib, seed):
    check(lib, problems.problem(seed, lib.dtype, problems.SMALL), anypca.fit)


def test_small_problems_in_streams(lib, seeds):
    def fit(x, k, weights=None, **options):
        cuts = [slice(0, 5), slice(5, 7), slice(7, x.shape[0])]
        batches = [(x[cut, :], None if weights is None else weights[cut]) for cut in cuts]
        return sum(anypca.moments(rows, weights=w) for rows, w in batches).fit(k, **options)

    for seed in [*seeds(8), *ONCE_MISSED_IN_STREAMS]:
        check(lib, problems.problem(seed, lib.dtype, problems.SMALL[:4]), fit)


@pytest.mark.single
def test_large_problems(lib, seeds, request):
    if not request.config.getoption("long") and lib.name != "torch":
        pytest.skip("NumPy's are below, and the others run with --long")
    for seed in seeds(1)[:50]:
        check(lib, problems.problem(seed, lib.dtype, problems.LARGE), anypca.fit)


@pytest.mark.single
@pytest.mark.only("numpy", "strict")
def test_copies_of_columns_share_their_biased_rounding(lib):
    check(lib, problems.problem(2251000, lib.dtype, problems.LARGE), anypca.fit)


@pytest.fixture
def calls(monkeypatch):
    """How often each route has been taken."""
    counts = collections.Counter()

    def count(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: counts.update([label]) or function(*a, **k)
        )

    count(operator.Centred, "_reduce", "later passes")
    count(chebyshev, "leading_eigenpairs", "chebyshev")
    count(covariance, "all_eigenpairs", "eigh")
    count(covariance, "polished", "polished")
    count(krylov, "leading_eigenpairs", "krylov")
    count(covariance, "_measured", "measured")
    return counts


@pytest.mark.only("torch")
@pytest.mark.single
def test_a_float32_eigh_that_falls_short_costs_no_pass_over_the_data(lib, calls, monkeypatch):
    ops = backend_of(lib(np.zeros(1)))
    monkeypatch.setattr(ops, "profile", dataclasses.replace(ops.profile, largest_float64_eigh=256))
    # Small columns hide from the guess at the spectrum's range, and their products are accurate.
    sizes = np.append(np.ones(280), np.full(20, 1e-3))
    x = (np.random.default_rng(0).normal(size=(3000, 300)) * sizes).astype(np.float32)
    check(lib, problems.Problem("small columns", x, 300, {}), anypca.fit)
    assert (calls["polished"], calls["later passes"]) == (1, 0)


@pytest.mark.only("numpy")
@pytest.mark.single
def test_filtering_ends_where_only_rounding_is_left(lib, calls):
    # Beside massive columns, the residuals of small variances stop falling before they are tiny.
    check(lib, problems.problem(16, lib.dtype, [(1500, 620)]), anypca.fit)
    assert (calls["chebyshev"], calls["eigh"]) == (1, 0)


@pytest.mark.only("numpy")
@pytest.mark.single
def test_the_search_reaches_every_route(lib, calls):
    reached = set()
    for seed in SEEDS_OF_EACH_ROUTE:
        calls.clear()
        model = check(lib, problems.problem(seed, lib.dtype, problems.LARGE), anypca.fit)
        if model.solver == "covariance" and not calls["later passes"]:
            reached.add("one pass")
        if calls["chebyshev"] and not calls["eigh"]:
            reached.add("chebyshev")
        if calls["krylov"] and model.solver == "randomized":
            reached.add("krylov")
        if calls["measured"]:
            reached.add("measured")
        reached.add(model.solver)
    assert reached >= {"one pass", "chebyshev", "krylov", "measured", "gram"}
