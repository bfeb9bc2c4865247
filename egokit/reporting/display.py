"""A table that renders as text, HTML, Markdown, CSV and LaTeX, with its text escaped in each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from html import escape

import pandas as pd

from egokit.reporting.latex import format_latex_table
from egokit.reporting.results import to_csv

# The interval or standard deviation after a number. A narrow HTML cell wraps before it.
UNCERTAINTY = re.compile(r"(?<=[\d\]] )(\[[-+\d.]+, [-+\d.]+\]|±[\d.]+)")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_<>|#$&~]|\](?=[(\[]))", r"\\\1", text)


@dataclass(frozen=True)
class Table:
    """A formatted table. It prints as text, and Jupyter displays it as HTML.

    Attributes:
        title: The heading.
        cells: The formatted values. With two column levels, the first groups the columns.
        note: The text below the table, and the LaTeX caption.
        numbers: The unformatted values, which CSV export uses in place of `cells`.
        bold: The (row, column) positions of bold cells.
        label_count: The number of leading columns that identify a row.
        rule_row: The row above which LaTeX draws a rule.
    """

    title: str
    cells: pd.DataFrame
    note: str = ""
    numbers: pd.DataFrame | None = None
    bold: frozenset[tuple[int, int]] = frozenset()
    label_count: int = 1
    rule_row: int | None = None

    def _format_grid(
        self, style: str, escape_text: Callable[[str], str] = str, bold_template: str = "**{}**"
    ) -> str:
        from tabulate import tabulate  # `--json` output does not need it.

        columns = self.cells.columns
        headings = columns.map(" ".join) if columns.nlevels > 1 else columns
        header, *rows = (
            [escape_text(" ".join(str(cell).split())) for cell in row]
            for row in [headings, *self.cells.to_numpy(object)]
        )
        for row, column in self.bold:
            rows[row][column] = bold_template.format(rows[row][column])
        return tabulate(rows, header, style, disable_numparse=True)

    def __repr__(self) -> str:
        return f"{self.title}\n\n{self._format_grid('simple')}\n\n{self.note}".strip()

    def _repr_html_(self) -> str:
        grid = self._format_grid("unsafehtml", escape, "<b>{}</b>")
        grid = UNCERTAINTY.sub(r'<small style="white-space:nowrap">\1</small>', grid)
        # The classes keep Jupyter from typesetting dollar signs as mathematics.
        return (
            f'<div class="egokit tex2jax_ignore mathjax_ignore"><b>{escape(self.title)}</b>'
            f'<div class="scrollable" data-label-count="{self.label_count}">{grid}</div>'
            f"<small>{escape(self.note)}</small></div>"
        )

    def markdown(self) -> str:
        """Return the table as GitHub-flavoured Markdown."""
        title = self.title and f"**{_escape_markdown(self.title)}**"
        grid = self._format_grid("github", _escape_markdown)
        return f"{title}\n\n{grid}\n\n{_escape_markdown(self.note)}".strip() + "\n"

    def latex(self) -> str:
        """Return the table as LaTeX, which needs the packages `booktabs` and `adjustbox`."""
        caption = f"{self.title}. {self.note}" if self.title else self.note
        return format_latex_table(self.cells, caption, self.bold, self.rule_row)

    def export(self) -> dict[str, str]:
        """Return the table's Markdown, LaTeX and CSV, by file suffix."""
        numbers = self.cells if self.numbers is None else self.numbers
        return {"md": self.markdown(), "tex": self.latex(), "csv": to_csv(numbers)}
