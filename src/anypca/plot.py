"""Pictures of a fit, drawn with matplotlib. Each takes `ax=` and returns the Axes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from anypca._extras import require
from anypca._input.data import Data, is_integer
from anypca._kernel.model import KernelModel
from anypca._model.model import Model

_plt = require("matplotlib.pyplot", "plot")
_mpl = require("matplotlib", "plot")

__all__ = ["biplot", "scores", "scree"]

_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#555555"
# Okabe and Ito's colours, which stay apart under colour blindness, and then a few more.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
_COLOURS += ["#000000", "#8C613C", "#999999"]
_MOST_CLASSES = 20
_MOST_POINTS = 50_000  # More are drawn as an image.


def scree(model: Model | KernelModel, *, ax: Any = None) -> Any:
    """Each component's share of the variance, the cumulative share, and the elbow."""
    shares = 100 * model._shares()
    numbers = np.arange(1, len(shares) + 1)
    ax, is_few = _axes(ax), len(shares) <= 40
    if is_few:
        ax.bar(numbers, shares, color=_BLUE, label="each")
    else:
        ax.stairs(shares, np.append(0.5, numbers + 0.5), fill=True, color=_BLUE, label="each")
    ax.plot(
        numbers, shares.cumsum(), "o-" if is_few else "-", color=_ORANGE, ms=4, label="cumulative"
    )
    with contextlib.suppress(ValueError):  # The elbow may lie beyond the kept components.
        elbow = model.elbow()
        ax.axvline(elbow + 0.5, color=_GREY, ls="--", lw=1, label=f"elbow: keep {elbow}")
    ax.set(xlabel="Component", ylabel="Share of variance (%)", ylim=(0, 103))
    ax.set_xlim(0.4, len(shares) + 0.6)
    ax.xaxis.set_major_locator(_mpl.ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False, loc="center right" if shares.sum() > 70 else "upper right")
    return ax


def scores(
    model: Model | KernelModel,
    x: Any,
    color: Any = None,
    *,
    components: tuple[int, int] = (1, 2),
    ax: Any = None,
) -> Any:
    """The rows of `x` along two components, counted from 1.

    `color` has a label or a value for each row. Text, booleans and up to 20 different integers
    are labels, and get a legend. Other numbers get a colour bar.
    """
    points = _points(model, x, components)
    ax = _axes(ax)
    _draw(ax, points, color)
    for axis, i in zip((ax.xaxis, ax.yaxis), components, strict=True):
        axis.set_label_text(f"PC{i} ({model._shares()[i - 1]:.1%})")
    return ax


def biplot(
    model: Model,
    x: Any,
    color: Any = None,
    *,
    components: tuple[int, int] = (1, 2),
    max_features: int = 10,
    names: Sequence[str] | None = None,
    ax: Any = None,
) -> Any:
    """`scores`, with an arrow for each of the features whose loadings in that plane are longest.

    The top and right axes give the loadings' scale.
    """
    if not isinstance(model, Model):
        raise TypeError("a biplot needs loadings, which only the Model of a plain PCA has")
    names = list(
        model.feature_names or map("x{}".format, range(model.n_features))
        if names is None
        else names
    )
    if len(names) != model.n_features:
        raise ValueError(f"names has {len(names)} entries for {model.n_features} features")
    ax = scores(model, x, "0.7" if color is None else color, components=components, ax=ax)
    loadings = _to_numpy(model.components * model._deviations()[:, None])[
        np.subtract(components, 1)
    ].T
    lengths = np.hypot(*loadings.T)
    shown = np.argsort(-lengths, kind="stable")[:max_features]
    radius = abs(ax.dataLim.get_points()).max() or 1.0
    stretch = 0.8 * radius / (lengths.max() or 1.0)
    tips, labels = stretch * loadings[shown], [_shortened(str(names[i])) for i in shown]
    ends = tips[:, 0] + np.sign(tips[:, 0]) * radius * (0.1 + 0.038 * np.char.str_len(labels))
    ax.set_xlim(min(-1.05 * radius, *ends), max(1.05 * radius, *ends))
    ax.set(ylim=(-1.05 * radius, 1.05 * radius), aspect="equal")
    scale = (lambda score: score / stretch, lambda loading: loading * stretch)
    for axis in (ax.secondary_xaxis("top", scale), ax.secondary_yaxis("right", scale)):
        axis.tick_params(colors=_GREY, labelsize="small")
    _draw_arrows(ax, tips, labels, 0.075 * radius)
    return ax


def _axes(ax: Any) -> Any:
    if ax is None:
        ax = _plt.subplots(layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def _to_numpy(values: Any) -> np.ndarray:
    data = Data(values)
    return data.ops.to_numpy(data.array.compute() if data.is_lazy else data.array)


def _points(model: Model | KernelModel, x: Any, components: tuple[int, int]) -> np.ndarray:
    k = len(model._shares())
    if len(components) != 2 or not all(is_integer(i) and 1 <= i <= k for i in components):
        raise ValueError(f"components must be two numbers from 1 to {k}, not {components!r}")
    z = _to_numpy(model.truncate(max(components)).transform(x))
    if z.ndim > 1 and model.feature_axis is not None:
        z = np.moveaxis(z, model.feature_axis, -1)
    return z.reshape(-1, z.shape[-1])[:, np.subtract(components, 1)].astype(float)


def _draw(ax: Any, points: np.ndarray, color: Any) -> None:
    n = len(points)
    if color is None or isinstance(color, str):
        colours = np.tile(_mpl.colors.to_rgb(color or _BLUE), (n, 1))
    else:
        colours = _colours_and_key(ax, color, n)
    if n > _MOST_POINTS:
        return _draw_image(ax, points, colours)
    size = np.clip(20_000 / max(n, 1), 2, 24)
    ax.scatter(*points.T, s=size, c=colours, alpha=0.8, linewidths=0, rasterized=n > 5000)


def _colours_and_key(ax: Any, color: Any, n: int) -> np.ndarray:
    """A colour for each row, explained by a legend or a colour bar."""
    values = (_to_numpy(color) if hasattr(color, "device") else np.asarray(color)).ravel()
    if len(values) != n:
        raise ValueError(f"color has {len(values)} entries for {n} rows")
    title = str(getattr(color, "name", None) or "")
    is_number = values.dtype.kind in "fiu" and str(getattr(color, "dtype", "")) != "category"
    if values.dtype.kind != "f" or not is_number:
        labels, classes = np.unique(
            values.astype(str) if values.dtype == object else values, return_inverse=True
        )
        if len(labels) <= _MOST_CLASSES:
            palette = _COLOURS if len(labels) <= len(_COLOURS) else _mpl.colormaps["tab20"].colors
            _add_legend(ax, labels, palette, title)
            return _mpl.colors.to_rgba_array(palette)[classes, :3]
        if not is_number:
            raise ValueError(
                f"color has {len(labels)} labels; at most {_MOST_CLASSES} can be told apart"
            )
    mapping = _mpl.cm.ScalarMappable(cmap=_mpl.colormaps["viridis"].with_extremes(bad="0.8"))
    colours = mapping.to_rgba(np.ma.masked_invalid(values))[:, :3]
    ax.figure.colorbar(mapping, ax=ax).set_label(title, parse_math=False)
    return colours


def _add_legend(ax: Any, labels: np.ndarray, palette: Sequence[Any], title: str) -> None:
    marks = [_mpl.lines.Line2D([], [], marker="o", ls="", color=c) for c in palette[: len(labels)]]
    # The texts are set afterwards, since a legend would hide a label that starts with "_".
    legend = ax.legend(
        marks,
        ["."] * len(marks),
        title=title,
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1.07, 0.5),
    )
    legend.get_title().set_parse_math(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False)


def _draw_image(ax: Any, points: np.ndarray, colours: np.ndarray, size: int = 400) -> None:
    """Each pixel has its points' mean colour, and is more opaque the more of them there are."""
    low, span = points.min(0), np.ptp(points, axis=0)
    span[span == 0] = 1
    pixels = ((points - low) / span * (size - 1)).round().astype(int) @ [1, size]
    counts = np.bincount(pixels, minlength=size**2)
    channels = [np.bincount(pixels, c, size**2) / np.maximum(counts, 1) for c in colours.T]
    opacity = (counts > 0) * (0.35 + 0.65 * np.log1p(counts) / np.log1p(counts.max()))
    image = np.stack([*channels, opacity], axis=-1).reshape(size, size, 4).clip(0, 1)
    extent = (low[0], low[0] + span[0], low[1], low[1] + span[1])
    ax.imshow(image, origin="lower", extent=extent, aspect="auto")


def _draw_arrows(ax: Any, tips: np.ndarray, names: list[str], line_height: float) -> None:
    """Names on each side are spread apart in height, and tied to their arrows."""
    from matplotlib.patheffects import withStroke

    halo = [withStroke(linewidth=2.5, foreground="white")]
    for side in (-1, 1):
        (members,) = np.nonzero((tips[:, 0] >= 0) == (side > 0))
        members = members[np.argsort(tips[members, 1])]
        for i, height in zip(members, _spread(tips[members, 1], line_height), strict=True):
            ax.annotate(
                "",
                tips[i],
                (0, 0),
                arrowprops={"arrowstyle": "-|>", "color": "0.15", "shrinkA": 0, "shrinkB": 0},
            )
            ax.annotate(
                names[i],
                tips[i],
                (tips[i, 0] + side * 0.6 * line_height, height),
                ha="left" if side > 0 else "right",
                va="center",
                fontsize="small",
                parse_math=False,
                path_effects=halo,
                arrowprops={
                    "arrowstyle": "-",
                    "color": "0.5",
                    "lw": 0.5,
                    "relpos": (side < 0, 0.5),
                },
            )


def _shortened(name: str) -> str:
    return name if len(name) <= 22 else name[:21] + "…"


def _spread(heights: np.ndarray, gap: float) -> np.ndarray:
    """Ascending heights at least `gap` apart, each near where it was."""
    steps = gap * np.arange(len(heights))
    level = heights - steps
    return steps + (np.maximum.accumulate(level) + np.minimum.accumulate(level[::-1])[::-1]) / 2
