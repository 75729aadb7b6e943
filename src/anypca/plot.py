"""Pictures of a fit, drawn with matplotlib. Each takes `ax=` and returns the Axes."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from anypca._extras import require
from anypca._input.axes import is_integer
from anypca._input.data import Data
from anypca._kernel.model import KernelModel
from anypca._model.model import Model
from anypca._model.rotation import Rotation

_plt = require("matplotlib.pyplot", "plot")
_mpl = require("matplotlib", "plot")

__all__ = ["biplot", "loadings", "scores", "scree"]

_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#555555"
# Okabe and Ito's colours, which stay apart under colour blindness, and then a few more.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
_COLOURS += ["#000000", "#8C613C", "#999999"]
_MOST_CLASSES = 20
_MOST_POINTS = 50_000  # More are drawn as an image.
_MOST_BARS = 40
_PANELS = 4  # Components whose loadings are drawn unless others are asked for.
_LONGEST_NAME = 22
_BAR_BAND = 0.8  # The share of a feature's row that its bars fill.
_BAR_INCHES, _MARGIN_INCHES = 0.09, 1.0


class _Estimator(Protocol):
    @property
    def model_(self) -> Model | KernelModel: ...


def scree(model: Model | KernelModel | _Estimator, *, log: bool = False, ax: Any = None) -> Any:
    """Each component's share of the variance, the cumulative share, and the elbow.

    Args:
        model: A model, or a fitted estimator of `anypca.sklearn`.
        log: Whether the shares are on a logarithmic scale.
        ax: The Axes to draw on; a new one by default.
    """
    model = _with_variances(model)
    shares = 100 * model._shares()
    numbers = np.arange(1, len(shares) + 1)
    ax, is_few = _axes(ax), len(shares) <= _MOST_BARS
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
    ax.set(xlabel="Component", ylabel="Share of variance (%)")
    if log:
        ax.set_yscale("log")
    else:
        ax.set_ylim(0, 103)
    ax.set_xlim(0.4, len(shares) + 0.6)
    ax.xaxis.set_major_locator(_mpl.ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False, loc="center right" if shares.sum() > 70 else "upper right")
    return ax


def scores(
    model: Model | KernelModel | _Estimator,
    x: Any,
    color: Any = None,
    *,
    components: tuple[int, int] = (1, 2),
    ax: Any = None,
) -> Any:
    """The rows of `x` along two components, counted from 1.

    More than 50,000 rows are drawn as an image, instead of as points.

    Args:
        model: A model, or a fitted estimator of `anypca.sklearn`.
        x: (n, d), as for `transform`.
        color: (n,) labels or values, the name of a column of `x`, or one colour. Text, booleans,
            categories and up to 20 different integers get a legend, and other numbers a colour
            bar. A pandas Series is matched to a frame by index.
        components: The components along the horizontal and vertical axes.
        ax: The Axes to draw on; a new one by default.
    """
    model = _with_variances(model)
    x, color = _rows_and_colour(model, x, color)
    points = _points(model, x, components)
    ax = _axes(ax)
    _draw(ax, points, color)
    for axis, i in zip((ax.xaxis, ax.yaxis), components, strict=True):
        axis.set_label_text(f"PC{i} ({model._shares()[i - 1]:.1%})")
    return ax


def biplot(
    model: Model | _Estimator,
    x: Any,
    color: Any = None,
    *,
    components: tuple[int, int] = (1, 2),
    max_features: int = 10,
    names: Sequence[str] | None = None,
    ax: Any = None,
) -> Any:
    """`scores`, with an arrow for each of the features whose loadings in that plane are longest.

    The top and right axes give the loadings' scale. Other arguments are those of `scores`.

    Args:
        max_features: The most arrows to draw.
        names: (d,) names of the features, in place of the model's.
    """
    model = _with_variances(model)
    if not isinstance(model, Model):
        raise TypeError("a biplot needs loadings, which only the Model of a plain PCA has")
    names = _names(model, names)
    ax = scores(model, x, "0.7" if color is None else color, components=components, ax=ax)
    loadings = _to_numpy(model.components * model._deviations()[:, None])[
        np.subtract(components, 1)
    ].T
    lengths = np.hypot(*loadings.T)
    shown = np.argsort(-lengths, kind="stable")[:max_features]
    radius = abs(ax.dataLim.get_points()).max() or 1.0
    stretch = 0.8 * radius / (lengths.max() or 1.0)
    tips, labels = stretch * loadings[shown], _shortened([names[i] for i in shown])
    ends = tips[:, 0] + np.sign(tips[:, 0]) * radius * (0.1 + 0.038 * np.char.str_len(labels))
    ax.set_xlim(min(-1.05 * radius, *ends), max(1.05 * radius, *ends))
    ax.set(ylim=(-1.05 * radius, 1.05 * radius), aspect="equal")
    scale = (lambda score: score / stretch, lambda loading: loading * stretch)
    top = ax.secondary_xaxis("top", functions=scale)
    for axis in (top, ax.secondary_yaxis("right", functions=scale)):
        axis.tick_params(colors=_GREY, labelsize="small")
    _draw_arrows(ax, tips, labels, 0.075 * radius)
    return ax


def loadings(
    model: Model | Rotation | _Estimator,
    *,
    components: Sequence[int] | None = None,
    names: Sequence[Any] | None = None,
    ax: Any = None,
) -> Any:
    """Each feature's loadings: bars for up to 40 features, and lines for more, as in a spectrum.

    Args:
        model: A model, a rotation, or a fitted estimator of `anypca.sklearn`.
        components: Those to draw, counted from 1; by default up to the first four.
        names: (d,) names of the features, in place of the model's. Lines are drawn against names
            that are ordered numbers, such as wavelengths.
        ax: The Axes to draw on; a new one by default.
    """
    model = _core(model)
    if not isinstance(model, Model | Rotation):
        raise TypeError("only the Model of a plain PCA, or a Rotation, has loadings")
    values, names = _to_numpy(model.loadings), _names(model, names)
    if values.ndim != 2:
        raise ValueError("a plot shows one model; take one from the stack with models[i]")
    k = values.shape[1]
    if components is None:
        components = range(1, min(k, _PANELS) + 1)
    if not len(components) or not all(is_integer(i) and 1 <= i <= k for i in components):
        raise ValueError(f"components must be numbers from 1 to {k}, not {components!r}")
    prefix = "RC" if isinstance(model, Rotation) else "PC"
    series = {f"{prefix}{i}": values[:, i - 1] for i in components}
    is_new, ax = ax is None, _axes(ax)
    ax.set_prop_cycle(color=_COLOURS)
    if len(names) > _MOST_BARS:
        _draw_lines(ax, series, names)
    else:
        _draw_bars(ax, series, names)
        if is_new:
            needed = _MARGIN_INCHES + _BAR_INCHES * len(names) * (len(series) + 1)
            ax.figure.set_figheight(max(needed, ax.figure.get_figheight()))
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _draw_bars(ax: Any, series: dict[str, np.ndarray], names: list[str]) -> None:
    rows, height = np.arange(len(names)), _BAR_BAND / len(series)
    for i, (label, values) in enumerate(series.items()):
        ax.barh(rows - _BAR_BAND / 2 + i * height, values, height, align="edge", label=label)
    ax.set_yticks(rows, _shortened(names), parse_math=False)
    ax.axvline(0, color=_GREY, lw=1)
    ax.set(xlabel="Loading", ylim=(len(names) - 0.5, -0.5))


def _draw_lines(ax: Any, series: dict[str, np.ndarray], names: list[str]) -> None:
    places = np.arange(len(names), dtype=float)
    with contextlib.suppress(ValueError):  # The names need not be numbers.
        numbers = np.array(names, dtype=float)
        if np.all(np.diff(numbers) > 0) or np.all(np.diff(numbers) < 0):
            places = numbers
    for label, values in series.items():
        ax.plot(places, values, label=label)
    ax.axhline(0, color=_GREY, lw=1)
    ax.set(xlabel="Feature", ylabel="Loading")


def _with_variances(model: Any) -> Any:
    model = _core(model)
    if isinstance(model, Rotation):
        raise TypeError("this plot needs the Model itself; of a Rotation, plot the loadings")
    return model


def _core(model: Any) -> Any:
    if isinstance(model, Model | KernelModel | Rotation):
        return model
    return model.model_


def _names(model: Model | Rotation, names: Sequence[Any] | None) -> list[str]:
    if names is None:
        names = model.feature_names or [f"x{i}" for i in range(model.n_features)]
    if len(names) != model.n_features:
        raise ValueError(f"names has {len(names)} entries for {model.n_features} features")
    return [str(name) for name in names]


def _rows_and_colour(model: Model | KernelModel, x: Any, color: Any) -> tuple[Any, Any]:
    """The data without a column that only gives colours, and the colours in its rows' order."""
    if not hasattr(x, "columns"):
        return x, color
    if isinstance(color, str):
        frame = require("narwhals", "frames").from_native(x)
        if color not in frame.columns:
            return x, color
        if color not in (model.feature_names or ()):
            x = frame.drop(color).to_native()
        return x, frame[color].to_native()
    if hasattr(x, "index") and hasattr(color, "reindex") and not color.index.equals(x.index):
        if not (color.index.is_unique and x.index.isin(color.index).all()):
            raise ValueError("color's index does not match the rows of x")
        color = color.reindex(x.index)
    return x, color


def _classes(color: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different labels, in the order of their categories if any, and each row's place."""
    if values.dtype == object:
        values = values.astype(str)
    labels, classes = np.unique(values, return_inverse=True)
    categories = getattr(getattr(color, "dtype", None), "categories", None)
    if not hasattr(categories, "__len__"):
        return labels, classes
    ranks = {label: i for i, label in enumerate(np.asarray(categories).astype(str))}
    order = np.argsort([ranks.get(str(label), len(ranks)) for label in labels], kind="stable")
    return labels[order], np.argsort(order)[classes]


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
    is_scored = ~np.isnan(points).any(axis=1)  # With missing="drop", an incomplete row is not.
    points, colours = points[is_scored], colours[is_scored]
    if len(points) > _MOST_POINTS:
        return _draw_image(ax, points, colours)
    size = np.clip(20_000 / max(n, 1), 2, 24)
    ax.scatter(*points.T, s=size, c=colours, alpha=0.8, linewidths=0, rasterized=n > 5000)


def _colours_and_key(ax: Any, color: Any, n: int) -> np.ndarray:
    """A colour for each row, explained by a legend or a colour bar."""
    is_on_device = hasattr(color, "device") and not isinstance(color, np.ndarray)
    values = (_to_numpy(color) if is_on_device else np.asarray(color)).ravel()
    if len(values) != n:
        raise ValueError(f"color has {len(values)} entries for {n} rows")
    title = str(getattr(color, "name", None) or "")
    is_number = values.dtype.kind in "fiu" and str(getattr(color, "dtype", "")) != "category"
    if values.dtype.kind != "f" or not is_number:
        labels, classes = _classes(color, values)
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


def _shortened(names: list[str]) -> list[str]:
    """Long names without their middles. Those that would then be alike are left whole."""
    half = _LONGEST_NAME // 2
    short = [n if len(n) <= _LONGEST_NAME else f"{n[: half - 1]}…{n[-half:]}" for n in names]
    return [cut if short.count(cut) == 1 else name for name, cut in zip(names, short, strict=True)]


def _spread(heights: np.ndarray, gap: float) -> np.ndarray:
    """Ascending heights at least `gap` apart, each near where it was."""
    steps = gap * np.arange(len(heights))
    level = heights - steps
    return steps + (np.maximum.accumulate(level) + np.minimum.accumulate(level[::-1])[::-1]) / 2
