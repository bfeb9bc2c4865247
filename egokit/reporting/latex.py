"""LaTeX export. A checksum header marks generated files, so that no other file is overwritten."""

from collections.abc import Collection
from itertools import groupby
from pathlib import Path

import pandas as pd

from egokit.utils import storage
from egokit.utils.errors import InputError

# pandas' own escaping omits <, > and |, and the [ and * that a preceding \\ would consume.
ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def escape_latex(value: object) -> str:
    return " ".join(str(value).split()).translate(str.maketrans(ESCAPES))


def _format_group_rules(groups: pd.Index) -> str:
    rules, last = [], 0
    for name, members in groupby(groups):
        first, last = last + 1, last + len(list(members))
        if name:
            rules.append(rf"\cmidrule(lr){{{first}-{last}}}")
    return " ".join(rules)


def format_latex_table(
    cells: pd.DataFrame,
    caption: str,
    bold_cells: Collection[tuple[int, int]] = (),
    rule_row: int | None = None,
) -> str:
    """Return a `table` environment that is scaled down if it exceeds the page.

    With two column levels, the first groups the columns. A rule is drawn above row `rule_row`.
    """
    escaped = cells.astype(object).map(escape_latex).reset_index(drop=True)
    for row, column in bold_cells:
        escaped.iat[row, column] = rf"\textbf{{{escaped.iat[row, column]}}}"
    groups = cells.columns.get_level_values(0) if cells.columns.nlevels > 1 else None
    alignment = ["l"] * cells.shape[1] if groups is None else ["r" if g else "l" for g in groups]
    styler = escaped.style.hide().format_index(escape_latex, axis="columns")
    tabular = styler.to_latex(hrules=True, column_format="".join(alignment), multicol_align="c")
    lines = tabular.splitlines()
    if rule_row is not None:
        lines.insert(lines.index(r"\midrule") + 1 + rule_row, r"\midrule")
    if groups is not None:
        lines.insert(lines.index(r"\toprule") + 2, _format_group_rules(groups))
    preamble = [
        r"\begin{table}\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        r"\adjustbox{max width=\linewidth, max totalheight=0.8\textheight}{%",
    ]
    return "\n".join([*preamble, *lines]) + "}\n\\end{table}\n"


def _make_header(body: str) -> str:
    checksum = storage.hash_values(body)
    return f"% Written by egokit ({checksum}), which replaces it only while unedited."


def validate_latex_path(path: Path) -> None:
    """Raise unless `path` is a new .tex file, or an unmodified one that egokit wrote."""
    if path.suffix != ".tex":
        raise InputError(f"--latex expects the path of a .tex file, got {path}.")
    if not path.exists():
        return
    header, _, body = path.read_text("utf-8", errors="replace").partition("\n")
    if header != _make_header(body):
        raise InputError(
            f"{path} exists, and was modified or not written by egokit. Pass another path to "
            "--latex, or delete that file."
        )


def write_latex(path: Path, body: str) -> None:
    validate_latex_path(path)
    storage.write_text(path, f"{_make_header(body)}\n{body}")
