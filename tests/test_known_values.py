"""Results that are published, or follow from the definition."""

import numpy as np
import pytest
from sklearn import datasets, decomposition

import anypca


def test_two_latent_factors(lib):
    rng = np.random.default_rng(42)
    latent = rng.normal(size=(200, 2)) * [3, 1.5]
    basis = np.linalg.qr(rng.normal(size=(5, 2)))[0]
    x = lib(latent @ basis.T + 0.3 * rng.normal(size=(200, 5)))
    model = anypca.fit(x)
    variances = [8.9681, 1.9580, 0.1099, 0.0868, 0.0720]
    assert lib.read(model.explained_variance) == pytest.approx(variances, abs=6e-5)
    errors = [lib.read(model.truncate(k).reconstruction_error(x)).mean() for k in range(1, 5)]
    assert errors == pytest.approx([2.2156, 0.2674, 0.1580, 0.0716], abs=6e-5)
    assert model.elbow() == 2


@pytest.mark.parametrize(
    ("name", "standardize", "ratios", "digits"),
    [
        ("iris", False, [0.9246], 1e-4),
        ("wine", True, [0.36198848, 0.19207490], 1e-6),
        ("breast_cancer", True, [0.44272026, 0.18971182], 1e-6),
        ("digits", False, [0.14890594, 0.13618771], 1e-6),
    ],
)
def test_ratios_of_public_data(lib, name, standardize, ratios, digits):
    x = getattr(datasets, f"load_{name}")().data
    model = anypca.fit(lib(x), len(ratios), standardize=standardize)
    assert lib.read(model.explained_variance_ratio) == pytest.approx(ratios, abs=digits)


def test_digits_need_29_components(lib):
    x = lib(datasets.load_digits().data)
    assert anypca.fit(x, 0.95).n_components == 29
    assert anypca.fit(x).components_for(0.95) == 29


@pytest.mark.parametrize("rank", [1, 3, 7])
def test_minka_rule_agrees_with_scikit_learn(lib, rank):
    rng = np.random.default_rng(rank)
    x = rng.normal(size=(200, rank)) @ rng.normal(size=(rank, 12)) + rng.normal(size=(200, 12))
    expected = decomposition.PCA("mle").fit(x).n_components_
    assert anypca.fit(lib(x), "mle").n_components == expected
