"""Saved models."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracle import everyday
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anypca

X = everyday(40, 5)
# The files in saved/ were written by these calls on the rows in saved/rows.csv. Never replace them.
SAVED = Path(__file__).parent / "saved"
KINDS = {
    "model": lambda x: anypca.fit(x, 3, standardize=True),
    "whitening": lambda x: anypca.fit(x, 3).whitening("zca", eps=0.1),
    "kernel": lambda x: anypca.fit_kernel(x, 3, gamma=0.05),
    "moments": lambda x: anypca.moments(x),
}


def results(saved, x):
    model = saved.fit(3) if isinstance(saved, anypca.Moments) else saved
    scores = model.transform(x)
    return scores, model.inverse_transform(scores)


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_from_one_backend_loads_into_any_other(lib, kind, tmp_path):
    expected = results(KINDS[kind](X), X)[0]
    anypca.save(KINDS[kind](lib(X)), tmp_path / "from")
    np.testing.assert_allclose(results(anypca.load(tmp_path / "from"), X)[0], expected, atol=1e-4)
    anypca.save(KINDS[kind](np.asfortranarray(X)), tmp_path / "into")
    loaded = anypca.load(tmp_path / "into", like=lib(X))
    lib.assert_close(loaded.mean, X.mean(0))
    lib.assert_close(results(loaded, lib(X))[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", KINDS)
def test_files_of_format_1_open_whole(kind, dtype):
    rows = pd.read_csv(SAVED / "rows.csv", dtype=dtype)
    loaded = anypca.load(SAVED / f"format1-{kind}-{dtype}.safetensors")
    assert loaded.feature_names == tuple(rows.columns)
    for actual, expected in zip(
        results(loaded, rows), results(KINDS[kind](rows), rows), strict=True
    ):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


def test_odd_models_keep_everything(tmp_path):
    weights = np.arange(40.0).reshape(2, 20)
    for model in (
        anypca.fit(X.reshape(2, 20, 5), 2, stacked=True, weights=weights, ddof=np.int64(0)),
        anypca.fit(X.reshape(8, 5, 5), 2, feature_axis=np.int64(1)),
        anypca.fit_kernel(X @ X.T, 2, kernel="precomputed"),
        anypca.fit_kernel(X, 2, kernel="poly", gamma=np.float32(0.5), landmarks=np.int64(9)),
        anypca.moments(),
    ):
        anypca.save(model, tmp_path / "model")
        loaded = anypca.load(tmp_path / "model")
        assert repr(loaded) == repr(model)
        for name, value in vars(model).items():
            if name != "similarity":
                np.testing.assert_array_equal(getattr(loaded, name), value)


def test_a_kernel_function_is_refused(tmp_path):
    with pytest.raises(TypeError, match="kernel function"):
        anypca.save(anypca.fit_kernel(X, 2, kernel=lambda a, b: a @ b.T), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    anypca.save(anypca.fit(X, 2), tmp_path / "model")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*model"):
        anypca.save(anypca.fit(X, 3), tmp_path / "model")
    assert anypca.load(tmp_path / "model").n_components == 2
    assert len(list(tmp_path.iterdir())) == 1


def rewrite(path, change):
    arrays = load_file(path)
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["anypca"])
    change(header, arrays)
    save_file(arrays, path, {"anypca": json.dumps(header)})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"x"), "inconsistent"),
        (lambda path: save_file({"weight": X}, path), "did not write it"),
        (lambda path: rewrite(path, lambda header, _: header.update(format=3)), "newer"),
        (lambda path: rewrite(path, lambda header, _: header.pop("model")), "damaged"),
        (
            lambda path: rewrite(path, lambda _, arrays: arrays.update(mean=X[0, :2])),
            "inconsistent",
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "faces.safetensors"
    anypca.save(anypca.fit(X, 2), path)
    damage(path)
    with pytest.raises(ValueError, match=rf"faces\.safetensors.*{cause}"):
        anypca.load(path)
