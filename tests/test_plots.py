"""What the plots hold."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from oracle import everyday, planted

import anypca

X = everyday()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_scree():
    ax = anypca.plot.scree(anypca.fit(planted(50, 5, [4, 3, 0.1, 0.1, 0.1])))
    assert ax.patches[0].get_height() == pytest.approx(1600 / 25.03)
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(100)
    assert "elbow: keep 2" in legend_of(ax)


@pytest.mark.only("numpy", "torch", "jax", "cupy")
@pytest.mark.single
@pytest.mark.parametrize("fit", [anypca.fit, anypca.fit_kernel])
def test_scores_of_any_backend(lib, fit):
    model, (_, given) = fit(lib(X), 4), plt.subplots()
    ax = anypca.plot.scores(
        model, lib(X), lib(np.arange(200) % 3, np.int32), components=(3, 1), ax=given
    )
    assert ax is given
    expected = lib.read(model.transform(lib(X)))[:, [2, 0]]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-5)
    assert ax.get_xlabel() == f"PC3 ({lib.read(model.explained_variance_ratio)[2]:.1%})"
    assert legend_of(ax) == ["0", "1", "2"]


def test_many_points_become_an_image_with_a_colour_bar():
    x = everyday(60_000, 3)
    ax = anypca.plot.scores(anypca.fit(x), x, x[:, 0])
    assert (len(ax.images), len(ax.collections), len(ax.figure.axes)) == (1, 0, 2)


def test_names_stay_text():
    frame = pd.DataFrame(X).add_prefix(r"$\cost").add_suffix("$")
    labels = pd.Series(["_a", r"$\b$"] * 100, name=r"$\kind$")
    ax = anypca.plot.biplot(anypca.fit(frame, 2), frame, labels, max_features=5)
    ax.figure.savefig(io.BytesIO())  # Read as mathematics, each name would raise here.
    assert legend_of(ax) == [r"$\b$", "_a"]
    lengths = np.hypot(*anypca.fit(X, 2).loadings.T)
    assert {t.get_text() for t in ax.texts} - {""} == set(frame.columns[np.argsort(lengths)[-5:]])


def test_bad_use():
    with pytest.raises(ValueError, match="from 1 to 1"):
        anypca.plot.scores(anypca.fit(X, 1), X)
    with pytest.raises(ValueError, match="3 entries for 200 rows"):
        anypca.plot.scores(anypca.fit(X, 2), X, [1, 2, 3])
    with pytest.raises(TypeError, match="loadings"):
        anypca.plot.biplot(anypca.fit_kernel(X, 2), X)
