"""The options and the backend fixture, shared by the tests and the benchmarks."""

import os

import backends
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("MPLBACKEND", "agg")

CHOSEN = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=backends.CPU + backends.GPU,
        help="run the backend tests on this backend alone (may be repeated)",
    )
    parser.addoption(
        "--gpu",
        action="store_true",
        help="run the backend tests on every library that finds a GPU, and fail if none does",
    )
    parser.addoption("--long", action="store_true", help="search a hundred times as many problems")
    parser.addoption("--small", action="store_true", help="shrink the benchmarks to a smoke test")


def pytest_configure(config):
    chosen = config.getoption("backend") or []
    for name in chosen:
        if reason := backends.why_missing(name):
            raise pytest.UsageError(reason)
    if config.getoption("gpu"):
        reasons = {name: backends.why_missing(name) for name in backends.GPU}
        if all(reasons.values()):
            raise pytest.UsageError("--gpu found no GPU.\n" + "\n".join(reasons.values()))
        chosen = [*chosen, *(name for name, reason in reasons.items() if not reason)]
    config.stash[CHOSEN] = chosen


def pytest_report_header(config):
    lines = [f"backends: {', '.join(config.stash[CHOSEN] or backends.CPU)}"]
    if config.getoption("gpu"):
        lines += filter(None, map(backends.why_missing, backends.GPU))
    return lines


def pytest_generate_tests(metafunc):
    if "lib" not in metafunc.fixturenames:
        return
    names = metafunc.config.stash[CHOSEN] or backends.CPU
    if not metafunc.config.stash[CHOSEN] and not metafunc.definition.get_closest_marker("x64"):
        names = [name for name in names if name != "jax-x64"]  # It compiles everything again.
    if only := metafunc.definition.get_closest_marker("only"):
        names = [name for name in names if name.split("-")[0] in only.args]
    cases = [(name, dtype) for name in names for dtype in backends.precisions(name)]
    if metafunc.definition.get_closest_marker("single"):
        cases = [(name, dtype) for name, dtype in cases if dtype.__name__ == "float32"]
    ids = [f"{name}-{dtype.__name__}" for name, dtype in cases]
    metafunc.parametrize("lib", cases, ids=ids, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.stash[CHOSEN]:
        items[:] = [item for item in items if "lib" in item.fixturenames]


@pytest.fixture
def pipeline(monkeypatch):
    """Small data goes the way of large data, which it would otherwise leave untested."""
    monkeypatch.setattr("anypca._fitting.in_memory.fit_small", lambda *_: None)


@pytest.fixture(params=["short", "pipeline"])
def both_routes(request):
    if request.param == "pipeline":
        request.getfixturevalue("pipeline")


@pytest.fixture
def lib(request):
    library = backends.load(*request.param)
    with library.context():
        yield library
