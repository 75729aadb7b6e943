"""Files and pickles, of this release and of earlier ones."""

import copy
import dataclasses
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracle import everyday
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from saved_cases import CASES, FRAME, LAYERS, WIDE, answers
from saved_cases import X as ROWS

import anypca
from anypca._saving import schema

X = everyday(40, 5)
# The files in saved/ were written by these calls on the rows in saved/rows.csv. Never replace them.
SAVED = Path(__file__).parent / "saved"
KINDS = {
    "model": lambda x: anypca.fit(x, 3, standardize=True),
    "whitening": lambda x: anypca.fit(x, 3).whitening("zca", eps=0.1),
    "kernel": lambda x: anypca.fit_kernel(x, 3, gamma=0.05),
    "moments": lambda x: anypca.moments(x),
}


def cases_stored_as(*suffixes):
    """Pairs of an archive, as saved_cases.py writes them, and a case in it."""
    for path in sorted(SAVED.glob("*.zip")):
        with zipfile.ZipFile(path) as archive:
            members = map(Path, archive.namelist())
        yield from ((path.stem, member.stem) for member in members if member.suffix in suffixes)


PICKLES = list(cases_stored_as(".pickle", ".pt"))
FILES = list(cases_stored_as(".safetensors"))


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
    scores, points = results(KINDS[kind](rows), rows)
    for actual, expected in zip(results(loaded, rows), (scores, points), strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


def stored(release, name):
    with zipfile.ZipFile(SAVED / f"{release}.zip") as archive:
        return io.BytesIO(archive.read(name))


def unpickled(release, name):
    if name in LAYERS:
        import torch

        return torch.load(stored(release, f"{name}.pt"), weights_only=False)
    return pickle.load(stored(release, f"{name}.pickle"))


def assert_answers_as_stored(saved, release, name):
    expected = np.load(stored(release, f"{name}.npz"))
    found = answers(saved, CASES[name][0](ROWS))
    for key, value in expected.items():
        digits = 1e-4 if value.dtype == np.float32 else 1e-10
        assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape), key
        np.testing.assert_allclose(
            found[key], value, rtol=0, atol=digits * abs(value).max(initial=0), err_msg=key
        )


def private_names(contents):
    """The names in a pickle that lead inside the package."""
    texts = [text for _, text, _ in pickletools.genops(contents) if isinstance(text, str)]
    return [text for text in texts if text.startswith("anypca") and "._" in text]


@pytest.mark.parametrize(("release", "name"), PICKLES)
def test_stored_pickles_answer_as_they_did(release, name):
    assert_answers_as_stored(unpickled(release, name), release, name)


@pytest.mark.parametrize("name", [name for release, name in PICKLES if release == "0.1.0"])
def test_old_pickles_are_stored_again_under_public_names(name):
    contents = pickle.dumps(unpickled("0.1.0", name))
    assert not private_names(contents)
    assert_answers_as_stored(pickle.loads(contents), "0.1.0", name)


@pytest.mark.parametrize(("release", "name"), FILES)
def test_stored_files_answer_as_they_did(release, name, tmp_path):
    (tmp_path / "file").write_bytes(stored(release, f"{name}.safetensors").read())
    like = CASES[name][0](ROWS) if name.endswith(("torch", "jax")) else None
    assert_answers_as_stored(anypca.load(tmp_path / "file", like), release, name)


@pytest.mark.parametrize("name", [name for name in CASES if "jax" not in name])
def test_new_pickles_name_nothing_private(name):
    make_input, fit = CASES[name]
    x = make_input(ROWS)
    saved = fit(x)
    contents = pickle.dumps(saved)
    assert not private_names(contents)
    found = answers(pickle.loads(contents), x)
    for key, value in answers(saved, x).items():
        np.testing.assert_array_equal(found[key], value, err_msg=key)


@pytest.mark.parametrize("name", ["moments", "kernel"])
def test_an_old_pickle_opens_before_anything_is_imported(name):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        input=stored("0.1.0", f"{name}.pickle").read(),
        cwd=Path(anypca.__file__).parent.parent,
    )
    assert printed.decode().lower().startswith(name)


def test_old_pickles_keep_their_library_and_labels():
    import jax
    import torch

    for kind in ("model", "whitening", "kernel", "moments"):
        assert isinstance(unpickled("0.1.0", f"{kind}-torch").mean, torch.Tensor)
        assert isinstance(unpickled("0.1.0", f"{kind}-jax").mean, jax.Array)
    for name in ("model-frame", "whitening", "kernel", "moments"):
        assert unpickled("0.1.0", name).feature_names == tuple(FRAME.columns)
    assert list(unpickled("0.1.0", "model-frame").loadings.index) == list(FRAME.columns)
    x = jax.numpy.asarray(ROWS)
    for name, new in (("model", anypca.fit(ROWS, 3).to(x)), ("moments", anypca.moments(x))):
        assert jax.tree.structure(unpickled("0.1.0", f"{name}-jax")) == jax.tree.structure(new)


@pytest.mark.parametrize("name", ["incremental-waiting", "incremental-wide"])
def test_an_old_wide_estimator_goes_on_with_no_square_matrix(name):
    pca = unpickled("0.1.0", name).partial_fit(WIDE[8:])
    assert len(pickle.dumps(pca)) < 2 * WIDE.nbytes
    exact = np.linalg.svd(WIDE - WIDE.mean(0, dtype=float), compute_uv=False)
    np.testing.assert_allclose(pca.singular_values_, exact[: pca.n_components_], rtol=1e-4)
    np.testing.assert_allclose(pca.var_, WIDE.var(0, dtype=float), rtol=1e-4)


def test_the_schema_holds_every_attribute():
    written_out = {"Moments": {"summary"}, "Sketch": {"statistics"}}
    for name, kind in schema.KINDS.items():
        if dataclasses.is_dataclass(kind.cls):
            attributes = {field.name for field in dataclasses.fields(kind.cls)}
        else:
            attributes = set(vars(kind.cls()))
        assert attributes == {*kind.table.values(), *written_out.get(name, ())}, name
    # These are written out. They leave out the hints, which are off, and `rounding`, once judged.
    summary = anypca.moments(X.astype(np.float32)).summary
    assert set(vars(summary)) == {"high", "low"}
    held = {name for name, value in vars(summary.high).items() if value is not False}
    assert held == {*schema._STATISTICS.values(), "scatter"}
    assert set(vars(summary.high.scatter)) == {"matrix", "rounding"}


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.parametrize("kind", KINDS)
def test_pickles_and_copies_stay_in_their_library(lib, kind):
    saved = KINDS[kind](lib(X))
    expected = lib.read(results(saved, lib(X))[0])
    for copied in (lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy):
        # JAX itself unpickles an array onto its default device.
        same, mean = copied(saved), copied(saved.mean)
        assert (type(same.mean), same.mean.device) == (type(mean), mean.device)
        assert (same.mean == mean).all()
        lib.assert_close(results(same, lib(X))[0], expected)


@pytest.mark.only("torch")
def test_a_copy_keeps_the_gradient(lib):
    def gradient(copied):
        x = lib(X).requires_grad_()
        white = copied(anypca.fit(x, 3)).whitening("zca").transform(x)
        (white * lib(X[::-1])).sum().backward()
        return lib.read(x.grad)

    np.testing.assert_array_equal(gradient(copy.copy), gradient(lambda model: model))


@pytest.mark.only("jax")
def test_leaves_that_jax_made_arrays_survive(lib, tmp_path):
    import jax

    for saved in (anypca.fit(X, 3).to(lib(X)), anypca.moments(X).to(lib(X))):
        moved = jax.device_put(saved, lib(X).device)
        anypca.save(moved, tmp_path / "file")
        for same in (
            anypca.load(tmp_path / "file", like=lib(X)),
            pickle.loads(pickle.dumps(moved)),
            pickle.loads(pickle.dumps(jax.device_get(moved))),
        ):
            assert jax.tree.structure(same) == jax.tree.structure(saved)
            assert same.n_samples == len(X)
            for a, b in zip(jax.tree.leaves(same), jax.tree.leaves(saved), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-12)


@pytest.mark.only("strict")
@pytest.mark.single
def test_a_file_of_moments_is_plain_and_loses_no_digits(lib, tmp_path):
    x = (X + 1e4).astype(np.float32)
    anypca.save(anypca.moments(lib(x[:15])) + anypca.moments(lib(x[15:])), tmp_path / "file")
    arrays = load_file(tmp_path / "file")
    assert set(arrays) == {"n_samples", "mean", "mean_remainder", "spread", "unit", "scatter"}
    mean = arrays["mean"] + arrays["mean_remainder"]
    np.testing.assert_allclose(mean[0], x.mean(0, dtype=float), rtol=1e-10)
    covariance = arrays["scatter"] * arrays["unit"] * arrays["unit"].T
    np.testing.assert_allclose(covariance, np.cov(x.T, ddof=0), atol=1e-4)


def test_stacks_of_moments_survive(tmp_path):
    x = X.reshape(2, 20, 5)
    anypca.save(anypca.moments(x, stacked=True), tmp_path / "file")
    loaded = pickle.loads(pickle.dumps(anypca.load(tmp_path / "file")))
    np.testing.assert_allclose(loaded.covariance(), [np.cov(rows.T) for rows in x], atol=1e-12)


def cubic(a, b):
    return (a @ b.T) ** 3


def test_a_pickle_keeps_a_kernel_function():
    model = anypca.fit_kernel(X, 2, kernel=cubic)
    same = pickle.loads(pickle.dumps(model))
    assert same.kernel is cubic
    np.testing.assert_array_equal(same.transform(X), model.transform(X))


def test_what_a_later_release_stored_is_refused():
    with pytest.raises(ValueError, match=r"newer.*upgrade anypca"):
        anypca.restore(schema.FORMAT + 1, "Model", {})
    with pytest.raises(ValueError, match=r"novelty.*upgrade anypca"):
        anypca.restore(schema.FORMAT, "Model", {"novelty": 1})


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
