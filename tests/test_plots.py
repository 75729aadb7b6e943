"""What the plots hold."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import everyday, planted

import anypca
import anypca.sklearn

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


FRAME = pd.DataFrame(X).add_prefix("x")
SIZES = ["small", "medium", "large"]
KINDS = np.array(SIZES)[np.arange(200) % 3]


def labels_shown(ax):
    """Each point's label, read from its colour through the legend."""
    marks = zip(ax.get_legend().legend_handles, legend_of(ax), strict=True)
    key = {plt.matplotlib.colors.to_hex(mark.get_color()): text for mark, text in marks}
    return [key[plt.matplotlib.colors.to_hex(c)] for c in ax.collections[0].get_facecolors()]


def test_colours_are_matched_by_index():
    model, rows = anypca.fit(FRAME, 2), FRAME.sort_values("x0")
    assert labels_shown(anypca.plot.scores(model, rows, pd.Series(KINDS))) == [*KINDS[rows.index]]
    with pytest.raises(ValueError, match="index"):
        anypca.plot.scores(model, rows, pd.Series(KINDS, index=range(1, 201)))


def test_an_array_of_text_gets_a_legend():
    assert labels_shown(anypca.plot.scores(anypca.fit(X, 2), X, KINDS)) == [*KINDS]


def test_colour_names_a_column_whose_categories_keep_their_order():
    for frame in (
        FRAME.assign(kind=pd.Categorical(KINDS, SIZES, ordered=True)),
        pl.DataFrame(X, schema=[*FRAME]).with_columns(kind=pl.Series(KINDS, dtype=pl.Enum(SIZES))),
    ):
        ax = anypca.plot.biplot(anypca.sklearn.PCA(2).fit(FRAME), frame, "kind")
        assert (legend_of(ax), labels_shown(ax)) == (SIZES, [*KINDS])


def test_loadings_are_bars_whose_long_names_differ():
    names = [f"a long and shared beginning {i} with a long and shared end" for i in range(12)]
    model = anypca.fit(FRAME, 3)
    for fitted in (model, model.rotate("varimax")):
        ax = anypca.plot.loadings(fitted, components=[2], names=names)
        widths = [bar.get_width() for bar in ax.patches]
        np.testing.assert_allclose(widths, fitted.loadings.iloc[:, 1])
        assert len({label.get_text() for label in ax.get_yticklabels()}) == 12


def test_loadings_of_a_spectrum_are_lines():
    model, wavelengths = anypca.fit(everyday(80, 50), 2), np.linspace(400, 700, 50)
    line = anypca.plot.loadings(model, names=wavelengths).lines[0]
    np.testing.assert_allclose(line.get_data(), [wavelengths, model.loadings[:, 0]])


def test_scree_of_an_estimator_on_a_log_scale():
    assert anypca.plot.scree(anypca.sklearn.PCA().fit(X), log=True).get_yscale() == "log"
