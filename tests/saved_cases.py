"""The objects in the archives of saved/, and what a program might ask of each.

Run with a release on the path, this writes that release's archive: each object as a pickle, and
as a file if it can be one, with the release's own answers.

    python tests/saved_cases.py tests/saved/<release>.zip
"""

import io
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import anypca

FRAME = pd.read_csv(Path(__file__).parent / "saved" / "rows.csv")
X = np.array(FRAME, order="C")
COUNTS = np.arange(40.0) % 4
# Past 4,096 features an IncrementalPCA keeps no d×d matrix. Columns that repeat pack small.
WIDE = np.tile(X, 820).astype(np.float32)
# The third column follows from the first two, and the last is constant.
DEGENERATE = np.column_stack([X[:, :2], X[:, 0] - X[:, 1], 1e-3 * X[:, 3], np.full(40, 7.0)])


def tensor(values, dtype=np.float32):
    import torch

    return torch.from_numpy(np.array(values, dtype))


def jax_array(values):
    import jax.numpy as jnp

    return jnp.asarray(values, jnp.float32)


def same(values):
    return np.array(values)


def single(values):
    return np.array(values, np.float32)


def frame(values):
    return pd.DataFrame(values, columns=FRAME.columns)


def stack(values):
    return np.stack([values[:20], values[20:]])


def channels_first(values):
    return np.reshape(values, (4, 10, 5)).transpose(0, 2, 1)


def with_holes(values):
    x = np.array(values)
    x.flat[::11] = np.nan
    return x


def unequal_moments(x):
    """JAX's moments of 0.1.0 kept groups of very different sizes apart."""
    return anypca.moments(x[:38]) + anypca.moments(x[38:])


def estimator(name, *arguments, **options):
    return getattr(anypca.sklearn, name)(*arguments, **options)


def incremental(*batches):
    pca = estimator("IncrementalPCA", 3)
    for batch in batches:
        pca.partial_fit(batch)
    return pca


def solved(pca):
    assert pca.components_ is not None
    return pca


def flipped(pca):
    pca.components_, pca.explained_variance_ = -pca.components_, 4 * pca.explained_variance_
    return pca


def trained(x):
    layer = anypca.torch.BatchWhitening(5, momentum=0.5)
    layer(x)
    return layer.eval()


def waiting(x):
    layer = anypca.torch.PCA(5, 3, whiten="pca").fit(x[:20])
    return layer.partial_fit(x[20:30]).partial_fit(x[30:])


def weighted_waiting(x):
    return anypca.torch.PCA(5, 3).partial_fit(x, weights=tensor(COUNTS))


# Each name has the function that makes its input from X, and the one that fits that input.
MODELS = {
    "model": (same, lambda x: anypca.fit(x, 3, standardize=True)),
    "model-frame": (frame, lambda x: anypca.fit(x, 3, weights=COUNTS, ddof=0)),
    "model-stack": (
        stack,
        lambda x: anypca.fit(x, 2, stacked=True, weights=COUNTS.reshape(2, 20) + 0.5),
    ),
    "model-axis": (channels_first, lambda x: anypca.fit(x, 3, feature_axis=1)),
    "model-null": (lambda _: single(DEGENERATE), lambda x: anypca.fit(x)),
    "model-torch": (tensor, lambda x: anypca.fit(x, 3)),
    "model-jax": (jax_array, lambda x: anypca.fit(x, 3)),
    "whitening": (frame, lambda x: anypca.fit(x, 3).whitening("zca", eps=0.1)),
    "whitening-complete": (same, lambda x: anypca.fit(x[:3]).whitening("zca", eps=0.1)),
    "whitening-torch": (tensor, lambda x: anypca.fit(x, 3).whitening("pca")),
    "whitening-jax": (jax_array, lambda x: anypca.fit(x, 3).whitening("zca")),
    "kernel": (frame, lambda x: anypca.fit_kernel(x, 3, gamma=0.05)),
    "kernel-landmarks": (same, lambda x: anypca.fit_kernel(x, 3, kernel="poly", landmarks=9)),
    "kernel-precomputed": (
        lambda x: x @ x.T,
        lambda x: anypca.fit_kernel(x, 2, kernel="precomputed"),
    ),
    "kernel-torch": (tensor, lambda x: anypca.fit_kernel(x, 3, kernel="laplacian")),
    "kernel-jax": (jax_array, lambda x: anypca.fit_kernel(x, 3, kernel="cosine")),
    "moments": (frame, lambda x: anypca.moments(x, weights=COUNTS)),
    "moments-far": (lambda x: single(x + 1e4), unequal_moments),
    "moments-constant": (lambda _: DEGENERATE, unequal_moments),
    "moments-torch": (tensor, unequal_moments),
    "moments-torch-double": (lambda x: tensor(x, np.float64), unequal_moments),
    "moments-jax": (jax_array, unequal_moments),
}
if hasattr(anypca, "restore"):  # These came with format 2.
    MODELS |= {
        "rotation": (frame, lambda x: anypca.fit(x, 3).rotate("promax")),
        "model-holes": (with_holes, lambda x: anypca.fit(x, 2, missing="em")),
        "kernel-far": (lambda x: single(x + 1e3), lambda x: anypca.fit_kernel(x, 3, kernel="poly")),
        "moments-stack": (stack, lambda x: anypca.moments(x, stacked=True)),
        "model-axes": (
            lambda x: x.reshape(20, 2, 5),
            lambda x: anypca.fit(x, 3, feature_axis=(1, 2)),
        ),
    }
ESTIMATORS = {
    "pca": (frame, lambda x: estimator("PCA", 3).fit(x)),
    "pca-white": (single, lambda x: estimator("PCA", 3, whiten=True).fit(x)),
    "pca-flipped": (same, lambda x: flipped(estimator("PCA", 3, whiten=True).fit(x))),
    "pca-short": (same, lambda x: estimator("PCA", 2).fit(x[:4])),
    "pca-none": (same, lambda x: estimator("PCA", 0).fit(x)),
    "pca-torch": (tensor, lambda x: estimator("PCA", 3).fit(x)),
    "incremental": (same, lambda x: estimator("IncrementalPCA", 3).fit(x)),
    "incremental-unsolved": (single, lambda x: incremental(x[:20], x[20:])),
    "incremental-waiting": (lambda _: WIDE, lambda x: incremental(x[:4], x[4:8])),
    "incremental-waiting-solved": (lambda _: WIDE, lambda x: solved(incremental(x[:4], x[4:8]))),
    "incremental-wide": (lambda _: WIDE, lambda x: estimator("IncrementalPCA", 5).fit(x[:8])),
    "kernel-pca": (
        same,
        lambda x: estimator("KernelPCA", 3, kernel="rbf", fit_inverse_transform=True).fit(x),
    ),
}
LAYERS = {
    "layer-torch": (tensor, lambda x: anypca.torch.PCA(5, 3, whiten="zca", eps=0.1).fit(x)),
    "layer-torch-waiting": (tensor, waiting),
    "layer-torch-weighted": (tensor, weighted_waiting),
    "layer-torch-from-model": (tensor, lambda x: anypca.torch.PCA.from_model(anypca.fit(x, 2))),
    "batch-whitening-torch": (tensor, trained),
}
CASES = MODELS | ESTIMATORS | LAYERS

_MOST_COLUMNS = 40
_ATTRIBUTES = (
    "mean",
    "n_samples",
    "explained_variance",
    "explained_variance_ratio",
    "noise_variance",
    "loadings",
    "mean_",
    "var_",
    "explained_variance_",
    "noise_variance_",
    "eigenvalues_",
    "n_samples_seen_",
)


def answers(saved, x):
    """Arrays by name. It may change `saved`."""
    found = {}
    for name, value in _answers(saved, x):
        value = np.asarray(value.detach() if hasattr(value, "detach") else value)
        found[name] = np.atleast_1d(value)[..., :_MOST_COLUMNS]
    return found


def _answers(saved, x):
    for name in _ATTRIBUTES:
        if hasattr(saved, name):
            yield name, getattr(saved, name)
    if isinstance(saved, anypca.Moments):
        yield "covariance", saved.covariance()
        yield "scores", saved.fit(2, standardize=True).transform(x)
        yield "added", (saved + _more_moments(x)).covariance()
    elif callable(saved):
        yield from _layer_answers(saved, x)
    else:
        yield from _map_answers(saved, x)


def _more_moments(x):
    if x.ndim > 2:
        return anypca.moments(x[:, :7], stacked=True)
    return anypca.moments(x[:38])


def _map_answers(saved, x):
    scores = saved.transform(x)
    yield "scores", scores
    if getattr(saved, "kernel", None) != "precomputed":
        yield "points", saved.inverse_transform(scores)
    if isinstance(saved, anypca.Model):
        yield "hotelling_t2", saved.hotelling_t2(x)
        yield "white", saved.whitening("pca").transform(x)
        yield "log_likelihood", saved.truncate(1).log_likelihood(x)
    if hasattr(saved, "score_samples") and not saved.whiten:
        yield "score_samples", saved.score_samples(x)
    # In 0.1.0, a wide `fit` could not be added to.
    if hasattr(saved, "partial_fit") and saved.n_components_ < X.shape[1]:
        yield "added", saved.partial_fit(x[8:12]).transform(x)


def _layer_answers(layer, x):
    yield "output", layer(x)
    if hasattr(layer, "inverse"):
        yield "points", layer.inverse(layer(x))
        if layer.moments is not None:
            yield "added", layer.partial_fit(x[:7])(x)
    else:
        layer.train()(x[:20])
        yield "added", layer.eval()(x)


def _bytes_of(write):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "file")
        return path.read_bytes()


def write_archive(path):
    import torch

    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, (make_input, fit) in CASES.items():
            x = make_input(X)
            saved = fit(x)
            if name in LAYERS:
                archive.writestr(f"{name}.pt", _bytes_of(lambda to, s=saved: torch.save(s, to)))
            else:
                archive.writestr(f"{name}.pickle", pickle.dumps(saved))
            if name in MODELS:
                contents = _bytes_of(lambda to, s=saved: anypca.save(s, to))
                archive.writestr(f"{name}.safetensors", contents)
            np.savez(file := io.BytesIO(), **answers(saved, x))
            archive.writestr(f"{name}.npz", file.getvalue())

        # These files of format 1 lie beside the archives.
        for loose in sorted(Path(__file__).parent.glob("saved/format1-kernel-*")):
            x = FRAME.astype(loose.stem.rpartition("-")[2])
            np.savez(file := io.BytesIO(), **answers(anypca.load(loose), x))
            archive.writestr(f"{loose.stem}.npz", file.getvalue())


if __name__ == "__main__":
    write_archive(sys.argv[1])
