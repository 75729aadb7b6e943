"""Other dtypes, layouts, options and interfaces, each beside what a user would otherwise call."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn import decomposition, pipeline, preprocessing

import anypca
from anypca.bench import WORKLOADS, Workload, _methods

TALL = Workload("tall", (200_000, 256), 32)


def theirs(k, **options):
    return decomposition.PCA(k, svd_solver="covariance_eigh", **options)


HELD = {
    "float32": lambda x: x,
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "uint8": lambda x: np.clip(128 + 150 * x, 0, 255).astype(np.uint8),
    "Fortran order": np.asfortranarray,
    "large mean": lambda x: x + 1000,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}
FITS = {
    "anypca": lambda x, k: anypca.fit(x, k).explained_variance,
    "anypca.sklearn": lambda x, k: anypca.sklearn.PCA(k).fit(x).explained_variance_,
    "sklearn": lambda x, k: theirs(k).fit(x).explained_variance_,
}


@pytest.mark.parametrize("method", FITS)
@pytest.mark.parametrize("held", HELD)
def test_data_as_held(timed, prepare, held, method):
    workload, x, _ = prepare(TALL)
    x = HELD[held](x)
    exact = workload.exact_variances(np.asarray(x))
    timed(f"fit, {held}", method, lambda: FITS[method](x, workload.k), exact)


@pytest.mark.parametrize("method", FITS)
def test_small_fit(timed, prepare, method):
    _, x, exact = prepare(WORKLOADS["small"])
    timed("fit, 150×4", method, lambda: FITS[method](x, 2), exact())


def weighted_covariance(x, k):
    return np.linalg.eigh(np.cov(x.T, aweights=np.ones(len(x)), dtype=np.float32))


JOBS = {
    ("standardize", "anypca"): lambda x, k: anypca.fit(x, k, standardize=True),
    ("standardize", "sklearn"): lambda x, k: pipeline.make_pipeline(
        preprocessing.StandardScaler(), theirs(k)
    ).fit(x),
    ("weights", "anypca"): lambda x, k: anypca.fit(x, k, weights=np.ones(len(x))),
    ("weights", "np.cov + eigh"): weighted_covariance,
    ("whiten", "anypca"): lambda x, k: anypca.whiten(x, "pca"),
    ("whiten", "sklearn"): lambda x, k: theirs(None, whiten=True).fit_transform(x),
}


@pytest.mark.parametrize(("job", "method"), JOBS)
def test_options(timed, prepare, job, method):
    workload, x, _ = prepare(TALL)
    timed(job, method, lambda: JOBS[job, method](x, workload.k))


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("decay", [1, 6])
def test_an_input_that_needs_refining(timed, prepare, library, decay):
    workload, x, exact = prepare(Workload("steep", TALL.shape, TALL.k, decay))
    x = torch.from_numpy(x) if library == "torch" else x
    name = "easy" if decay == 1 else "ill-conditioned"
    timed(f"refining, {library}", name, lambda: FITS["anypca"](x, workload.k), exact())


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_backends_own_svd(timed, prepare, library):
    workload, x, exact = prepare(Workload("steep", TALL.shape, TALL.k, 6))
    x = torch.from_numpy(x) if library == "torch" else x
    timed(f"refining, {library}", "svd", lambda: _methods._svd(x, workload.k), exact())


@pytest.mark.parametrize("method", ["anypca", "anypca.sklearn", "sklearn"])
@pytest.mark.parametrize("rows", [1, 1_000_000])
def test_transform(timed, prepare, rows, method):
    workload, x, _ = prepare(Workload("long", (1_000_000, 128), 16))
    fit = {"anypca": anypca.fit, "anypca.sklearn": lambda x, k: anypca.sklearn.PCA(k).fit(x)}
    model, x = fit.get(method, lambda x, k: theirs(k).fit(x))(x[:9999], workload.k), x[:rows]
    timed(f"transform, {rows:,} rows", method, lambda: model.transform(x))


@pytest.mark.parametrize("method", ["anypca", "anypca, jitted", "cov + eigh", "svd"])
def test_jax(timed, prepare, method):
    workload, x, exact = prepare(TALL)
    ours, x = _methods.solver("auto", workload), jax.device_put(x)
    methods = {
        "anypca": ours,
        "anypca, jitted": jax.jit(ours),
        **_methods.last_resorts("jax", workload),
    }
    timed("fit, JAX", method, lambda: methods[method](x), exact())


@pytest.mark.parametrize("module", ["numpy", "anypca", "sklearn.decomposition"])
def test_import(timed, module):
    command = [sys.executable, "-c", f"import {module}"]
    timed("import", module, lambda: subprocess.run(command, check=True))
