"""The results of a run, as a table, JSON or a chart."""

import collections
import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anypca._extras import require


@dataclasses.dataclass(frozen=True)
class Row:
    """One method on one array.

    Attributes:
        workload: The name of the data. `shape`, `k` and `dtype` are its own too.
        backend: The library and device.
        method: One of anypca's solvers or, if `is_peer`, another library's method.
        seconds: The median time of a call.
        first_seconds: The time of the first call, which includes compilation.
        error: The worst relative error in a variance.
        peak_bytes: The most memory that a call adds, where that can be read.
        floor: The least time that the reading and the arithmetic could take.
        note: Why there is no time.
        is_accurate: Whether the variances meet the contract. A peer counts only if they do.
        without: The route of anypca that was turned off.
    """

    workload: str = ""
    shape: tuple[int, ...] = ()
    k: float | None = None
    backend: str = ""
    dtype: str = ""
    method: str = ""
    is_peer: bool = False
    seconds: float | None = None
    first_seconds: float | None = None
    error: float | None = None
    peak_bytes: int | None = None
    floor: float | None = None
    note: str = ""
    is_accurate: bool = False
    without: str = ""

    @property
    def job(self) -> tuple[Any, ...]:
        return self.workload, self.shape, self.k, self.dtype


@dataclasses.dataclass(frozen=True)
class Report:
    """The results of a run. `str` gives a Markdown table.

    Attributes:
        rows: One for each workload, dtype, backend and method.
        machine: The hardware, and the libraries' versions.
    """

    rows: list[Row]
    machine: dict[str, str]

    def rival(self, row: Row) -> Row | None:
        """The fastest accurate peer on the same array. In a run with no peers, the first method."""
        timed = [r for r in self.rows if r.seconds and r.job == row.job]
        if not any(r.is_peer for r in self.rows):
            return next(iter(timed), None)
        peers = (r for r in timed if r.is_peer and r.backend == row.backend and r.is_accurate)
        return min(peers, key=lambda r: r.seconds or 0, default=None)

    def speed_up(self, row: Row) -> float | None:
        """How many times as fast a row is as its rival, if it has one."""
        rival = self.rival(row)
        return rival.seconds / row.seconds if rival and rival.seconds and row.seconds else None

    def mean_speed_ups(self) -> dict[str, float]:
        """For each backend, the geometric mean of the default fit's speed-ups."""
        found: dict[str, list[float]] = {}
        for row, ratio in self._defaults():
            found.setdefault(row.backend, []).append(ratio)
        return {backend: statistics.geometric_mean(ratios) for backend, ratios in found.items()}

    def gain(self, row: Row) -> float | None:
        """For a row with a route turned off, how many times as fast the fit is with that route."""
        same = (r for r in self.rows if (r.job, r.backend) == (row.job, row.backend))
        usual = next((r.seconds for r in same if r.method == "auto"), None)
        return row.seconds / usual if row.without and row.seconds and usual else None

    def __str__(self) -> str:
        """A table that is also Markdown."""
        header = [
            "data",
            "k",
            "backend",
            "dtype",
            "method",
            "time",
            "first call",
            "floor",
            "error",
            "memory",
            "speed-up",
        ]
        lines = [header, *map(self._cells, (row for row in self.rows if not row.note))]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
        for row in self.rows:
            if row.note:
                what = ", ".join(filter(None, (row.workload, row.backend, row.dtype, row.method)))
                table.append(f"| {what} | not run: {_plain(row.note)} |")
        has_peers = any(row.is_peer for row in self.rows)
        counts = collections.Counter(row.backend for row, _ in self._defaults())
        totals = collections.Counter(name for name, _ in {(r.backend, r.job) for r in self.rows})
        means = ", ".join(
            f"{name} {mean:.2f}× ({counts[name]} of {totals[name]} rows)"
            for name, mean in self.mean_speed_ups().items()
        )
        basis = (
            "the fastest accurate peer on the same array" if has_peers else "each data's first row"
        )
        facts = "; ".join(f"{name}: {value}" for name, value in self.machine.items())
        summary = f"Speed-up is over {basis}. Geometric means: {means or 'none'}."
        if any(row.seconds and not row.is_accurate for row in self.rows):
            summary += " An error marked ✗ misses the contract."
        return "\n".join([*table, "", *self._gains(), summary, facts])

    def _gains(self) -> list[str]:
        found: dict[str, list[str]] = {}
        for row in self.rows:
            if gain := self.gain(row):
                title = f"Gain from the {row.without} on {row.backend}, {row.dtype}"
                found.setdefault(title, []).append(f"{_plain(row.workload)} {gain:.2f}×")
        lines = [f"- {title}: {', '.join(gains)}" for title, gains in sorted(found.items())]
        return [*lines, ""] if lines else []

    def write_json(self, path: str | Path) -> None:
        """Write the machine and all rows, each with its speed-up and gain."""
        rows = [
            {**dataclasses.asdict(row), "speed_up": self.speed_up(row), "gain": self.gain(row)}
            for row in self.rows
        ]
        Path(path).write_text(json.dumps({"machine": self.machine, "rows": rows}, indent=1))

    def write_chart(self, path: str | Path) -> None:
        """Bars of the default fit's speed-ups."""
        bars = {
            (
                f"{row.workload} ({row.dtype})" if self._has_dtypes() else row.workload,
                row.backend,
            ): ratio
            for row, ratio in self._defaults()
        }
        names, backends = (list(dict.fromkeys(key[i] for key in bars)) for i in (0, 1))
        figure = require("matplotlib.figure", "bench").Figure(
            (7, 1.2 + 0.17 * len(names) * (len(backends) + 0.5)), layout="constrained"
        )
        ax, height = figure.subplots(), 0.8 / max(len(backends), 1)
        for i, backend in enumerate(backends):
            shown = [name for name in names if (name, backend) in bars]
            places = [names.index(name) - 0.4 + (i + 0.5) * height for name in shown]
            drawn = ax.barh(places, [bars[name, backend] for name in shown], height, label=backend)
            ax.bar_label(drawn, fmt="%.1f×", padding=2, fontsize="small")
        ax.set_yticks(range(len(names)), names, parse_math=False)
        ax.axvline(1, color="0.3", lw=1)
        ax.invert_yaxis()
        ax.spines[["top", "right"]].set_visible(False)
        has_peers = any(row.is_peer for row in self.rows)
        ax.set_xlabel(
            "Speed-up over " + ("the fastest accurate peer" if has_peers else "the first backend")
        )
        ax.legend(frameon=False)
        figure.savefig(path, dpi=130)

    def _has_dtypes(self) -> bool:
        return len({row.dtype for row in self.rows if row.dtype}) > 1

    def _defaults(self) -> list[tuple[Row, float]]:
        first = next((row.method for row in self.rows if row.method), None)
        return [
            (row, ratio)
            for row in self.rows
            if row.method == first and (ratio := self.speed_up(row))
        ]

    def _cells(self, row: Row) -> list[str]:
        return [
            " ".join(dict.fromkeys((_plain(row.workload), "×".join(map(str, row.shape))))),
            f"{row.k}",
            row.backend,
            row.dtype,
            row.method if row.is_peer else f"anypca {row.method}",
            *(_shown(time, _duration) for time in (row.seconds, row.first_seconds, row.floor)),
            _shown(row.error, ("{:.0e}" if row.is_accurate else "{:.0e} ✗").format),
            _shown(row.peak_bytes, lambda size: f"{size / 1e6:,.0f} MB"),
            _shown(self.speed_up(row), "{:.2f}×".format),
        ]


def _shown(value: Any, form: Callable[[Any], str]) -> str:
    return "" if value is None else form(value)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _plain(text: str) -> str:
    return text.replace("|", r"\|").replace("<", r"\<")
