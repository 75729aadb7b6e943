"""The results of a run, as a table, JSON or a chart."""

import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anypca._extras import require


@dataclasses.dataclass(frozen=True)
class Row:
    workload: str = ""
    shape: tuple[int, ...] = ()
    k: float | None = None
    backend: str = ""
    dtype: str = ""
    method: str = ""
    is_peer: bool = False
    seconds: float | None = None
    first_seconds: float | None = None  # Includes compilation.
    error: float | None = None  # The worst relative error in a variance.
    peak_bytes: int | None = None
    floor: float | None = None
    note: str = ""  # Why there is no time.

    is_accurate: bool = False  # A peer counts only if it is.

    @property
    def job(self) -> tuple[Any, ...]:
        return self.workload, self.shape, self.k, self.dtype


@dataclasses.dataclass(frozen=True)
class Report:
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
        rival = self.rival(row)
        return rival.seconds / row.seconds if rival and rival.seconds and row.seconds else None

    def mean_speed_ups(self) -> dict[str, float]:
        """For each backend, the geometric mean of the default fit's speed-ups."""
        found: dict[str, list[float]] = {}
        for row, ratio in self._defaults():
            found.setdefault(row.backend, []).append(ratio)
        return {backend: statistics.geometric_mean(ratios) for backend, ratios in found.items()}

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
        means = ", ".join(f"{name} {mean:.2f}×" for name, mean in self.mean_speed_ups().items())
        basis = (
            "the fastest accurate peer on the same array" if has_peers else "each data's first row"
        )
        facts = "; ".join(f"{name}: {value}" for name, value in self.machine.items())
        return "\n".join(
            [*table, "", f"Speed-up is over {basis}. Geometric means: {means or 'none'}.", facts]
        )

    def write_json(self, path: str | Path) -> None:
        rows = [{**dataclasses.asdict(row), "speed_up": self.speed_up(row)} for row in self.rows]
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
            _shown(row.error, "{:.0e}".format),
            _shown(row.peak_bytes, lambda size: f"{size / 1e6:,.0f} MB"),
            _shown(self.speed_up(row), "{:.2f}×".format),
        ]


def _shown(value: Any, form: Callable[[Any], str]) -> str:
    return "" if value is None else form(value)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _plain(text: str) -> str:
    return text.replace("|", r"\|").replace("<", r"\<")
