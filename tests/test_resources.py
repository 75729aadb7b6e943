"""Memory, threads and imports."""

import ast
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import anypca
from anypca._fitting.batches import read_batch

SOURCE = Path(anypca.__file__).parent
# A module may import from its own layer and those after it.
LAYERS = [
    {"__init__", "bench", "plot", "sklearn", "torch"},
    {"_saving"},
    {"_kernel"},
    {"_fitting"},
    {"_model"},
    {"_solvers"},
    {"_data", "_input"},
    {"_linalg"},
    {"_contract"},
    {"_backend", "_extras"},
    {"_tuning"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_tuning = [alias.name for alias in node.names] == ["_tuning"]
            yield "anypca._tuning" if is_tuning else node.module


def test_imports_point_down_and_only_the_backend_names_a_library():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for top, *rest in (name.split(".") for name in imports(path)):
            if top == "anypca":
                assert depth[rest[0] if rest else "__init__"] >= depth[part], path
            elif top in ("torch", "jax", "cupy", "cupyx", "scipy"):
                assert part in ("_backend", "torch"), path


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=SOURCE.parent
    )


def test_fitting_numpy_imports_no_framework():
    code = "import sys, anypca; anypca.fit([[1, 2], [3, 5]]); print(*sys.modules)"
    loaded = set(run_python(code).stdout.split())
    assert "numpy" in loaded
    assert not loaded & {"torch", "jax", "scipy", "sklearn", "pandas", "dask", "matplotlib", "tqdm"}


def test_a_missing_extra_gets_its_install_command():
    code = "import sys; sys.modules['matplotlib'] = None; import anypca; anypca.plot"
    assert 'pip install ".[plot]"' in run_python(code).stderr


@pytest.mark.parametrize("shape", [(250_000, 600), (600, 250_000)])
def test_a_memory_map_is_never_held_whole(shape, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, shape)
    x[::3, ::2], x[::5, 1::3] = 200, 90
    tracemalloc.start()
    _, scores = anypca.fit_transform(x, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.shape == (shape[0], 2)
    assert peak < 140e6  # Less than the file, and a quarter of it as floats.


def test_a_batch_is_searched_for_nan_in_blocks():
    x = np.broadcast_to(np.float32(1), (400_000, 100))
    with threadpool_limits(1):  # Each thread has blocks of its own.
        tracemalloc.start()
        assert read_batch(x, None, None).checked().used == len(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.size / 10


@pytest.mark.single
def test_nan_is_found_in_the_last_block_of_a_batch(lib):
    x = np.ones((30_001, 100))
    x[-1, 7] = np.nan
    with pytest.raises(ValueError, match=r"batch 0: .* row 30000, column 7"):
        anypca.fit_stream([lib(x)], 1)


def test_threads_give_the_same_fit_and_restore_the_limit():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(60_000, 100)) / np.arange(1, 101)).astype(np.float32)
    exact = np.linalg.eigvalsh(np.cov(x.T))[:-6:-1]

    def fit(solver):
        return anypca.fit_transform(x, 5, solver=solver)[1].var(0, ddof=1, dtype=float)

    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        before = threadpool_info()
        results = [fit("auto"), *pool.map(fit, ["auto", "randomized", "svd"] * 3)]
        assert threadpool_info() == before
    np.testing.assert_allclose(results, np.tile(exact, (10, 1)), rtol=1e-4)


def test_a_limit_of_one_thread_starts_none(monkeypatch):
    monkeypatch.setattr("threading.Thread.start", lambda _: pytest.fail("a thread was started"))
    x = np.random.default_rng(0).random((60_000, 100), np.float32)
    with threadpool_limits(1):
        assert anypca.fit(x, 5).n_components == 5


@pytest.mark.only("jax")
@pytest.mark.parametrize("shape", [(100_000, 200), (200, 100_000)])
def test_jax_makes_no_copy_of_the_data(lib, shape):
    import jax

    x = np.random.default_rng(0).integers(0, 100, shape, dtype=np.uint8)
    x[::3, ::2] += 100
    x[:, 7] = 9
    fit = (
        jax.jit(lambda x: anypca.fit(x, 1, solver="svd" if shape[0] > 200 else "auto"))
        .lower(lib(x, np.uint8))
        .compile()
    )
    lib.assert_close(fit(lib(x, np.uint8)).components, anypca.fit(x, 1).components)
    assert lib.name == "jax-gpu" or fit.memory_analysis().temp_size_in_bytes < 4 * x.size
