"""The variance table."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

# A longer table shows its first rows, an ellipsis, and its last rows.
_MOST_ROWS = 40
_LAST_ROWS = 4
_NUMBERS = ("variance", "ratio", "cumulative")


class Summary:
    """Prints as a table. `summary["cumulative"]` is a column, and `dict(summary)` all of them."""

    def __init__(
        self,
        names: Sequence[str],
        variances: np.ndarray,
        shares: np.ndarray,
        main_features: list[tuple[str, ...]] | None,
    ) -> None:
        self._columns: dict[str, Any] = {
            "component": list(names),
            "variance": variances,
            "ratio": shares,
            "cumulative": np.cumsum(shares),
        }
        if main_features is not None:
            self._columns["main features"] = main_features

    def keys(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    def __getitem__(self, column: str) -> Any:
        return self._columns[column]

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = [">" if name in _NUMBERS else "<" for name in self._columns]
        line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
        return "\n".join(line.format(*row).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        header, *body = self._cells()
        # The classes keep a notebook from reading dollar signs in names as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><thead>{row(header, "th")}</thead>'
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
        )

    def _cells(self) -> list[list[str]]:
        rows = [
            [
                name,
                f"{variance:#.5g}".rstrip("."),
                f"{share:.2%}",
                f"{total:.2%}",
                *map(_list_names, features),
            ]
            for name, variance, share, total, *features in zip(*self._columns.values(), strict=True)
        ]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS - _LAST_ROWS - 1 : -_LAST_ROWS] = [["..."] * len(self._columns)]
        return [self.keys(), *rows]


def _list_names(names: tuple[str, ...]) -> str:
    return ", ".join(name if name.isprintable() else repr(name) for name in names)
