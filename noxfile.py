"""`nox` runs what CI runs. `nox --list` shows the rest."""

import os
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

TORCH = "torch==2.13.0"
JAX = "jax==0.10.2"  # XLA stops at a flag that it does not know, and releases drop them.
# Most of what is installed is never imported. The rest is compiled at its first import, and kept.
LAZILY = "--no-compile"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
REAL_DATA = ["platformdirs", "transformers"]
# Each test process takes a core, so their libraries get one thread each.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Most of JAX's tests is compiling. This spares the machine code, and not XLA's own rewriting.
QUICK_COMPILE = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1"
}
# With only two threads, XLA's pool can hang on several batched factorisations at once.
SPARE_JAX_THREADS = {"PJRT_NPROC": "8"}
# Neighbouring tests share compiled programs, so each process takes a long run of them.
ALL_CORES = ["-n", "auto", "--dist", "worksteal"]
FIT = "import anypca; print(anypca.fit([[1, 2], [3, 5], [4, 4]]))"

# The extras whose oldest versions are tested. torch's is a download of gigabytes.
OLDEST_EXTRAS = ["dask", "frames", "jax", "plot", "save", "sklearn"]
# Between them these use each extra, and each part of the core.
OLDEST_TESTS = [
    "tests/test_axes.py",
    "tests/test_cupy.py::test_what_a_model_does",
    "tests/test_estimators.py",
    "tests/test_frames.py",
    "tests/test_known_values.py",
    "tests/test_options.py",
    "tests/test_plots.py",
    "tests/test_rotation.py",
    "tests/test_saving.py",
    "tests/test_sparse.py",
    "tests/test_streams.py",
]
# Some of the old pickles hold tensors.
OLDEST_FILTER = "not (torch or strict or jax or old_pickles_keep_their_library)"
# JAX compiles each shape, so it gets only a few.
OLDEST_JAX_TESTS = [
    "tests/test_pytrees.py",
    "tests/test_options.py::test_attention_mask_as_weights",
]


@nox.session
def lint(session):
    session.install("ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session):
    session.install(LAZILY, "mypy", "-e", ".")
    session.run("mypy")


@nox.session
def docs(session):
    """The manual, in build/site. A broken link or a malformed docstring fails it."""
    session.install(LAZILY, "-e", ".[docs]")
    session.run("mkdocs", "build", "--strict")


@nox.session
def tests(session):
    """The tests on every CPU backend, and the benchmarks at small sizes."""
    session.install(LAZILY, TORCH, JAX, "-e", ".[test]")
    env = ONE_THREAD | SPARE_JAX_THREADS | QUICK_COMPILE
    session.run("pytest", *ALL_CORES, *session.posargs, env=env)
    session.run("pytest", *ALL_CORES, "benchmarks", "--small", "--benchmark-disable", "-q", env=env)


@nox.session
def oldest(session):
    """A quick part of the tests, on the oldest versions that pyproject.toml allows."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    floors = list(project["dependencies"])
    for extra in OLDEST_EXTRAS:
        floors += project["optional-dependencies"][extra]
    pins = [floor.replace(">=", "==") for floor in floors]
    session.install(LAZILY, *pins, "pandas", "polars", "pyarrow", "pytest-xdist")
    session.run("pytest", "-q", *ALL_CORES, *OLDEST_TESTS, "-k", OLDEST_FILTER, env=ONE_THREAD)
    session.run("pytest", "-q", *OLDEST_JAX_TESTS, "--backend", "jax", env=ONE_THREAD)


@nox.session(reuse_venv=False)
def wheel(session):
    """The built wheel, with no extras, outside the checkout."""
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(folder), ".")
    session.install(*map(str, folder.glob("*.whl")))
    session.chdir(folder)
    session.run("python", "-c", FIT)


@nox.session(default=False)
def search(session):
    """The long search for inputs that break the contract."""
    session.install(TORCH, "-e", ".[test]")
    session.run("pytest", "tests/test_search.py", "--long", *session.posargs)


@nox.session(default=False)
def benchmarks(session):
    session.install(TORCH, "dask-ml", "-e", ".[test]")
    session.run("pytest", "benchmarks", *session.posargs)


@nox.session(default=False)
def real(session):
    """The race on real data, which is made from public models at the first run."""
    session.install(TORCH, *REAL_DATA, "-e", ".[test]")
    session.run("python", "benchmarks/real.py", *session.posargs)


@nox.session(default=False)
def examples(session):
    """Every example, including those that download a model. Redraws the docs' pictures."""
    session.install(TORCH, "transformers", "-e", ".[test]")
    scripts = sorted(Path("examples").resolve().glob("*.py"))
    session.chdir("docs/images")
    for script in scripts:
        session.run("python", str(script))


@nox.session(default=False)
def gpu(session):
    """The same tests on torch-CUDA, CuPy and JAX-GPU."""
    if not shutil.which("nvidia-smi"):
        session.skip("there is no NVIDIA GPU: nvidia-smi was not found")
    session.install(TORCH, "jax[cuda13]", "cupy-cuda13x", "-e", ".[test]")
    session.run("pytest", "--gpu", "-n", "4", *session.posargs)
