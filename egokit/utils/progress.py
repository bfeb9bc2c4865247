"""Progress on stderr: a bar in a terminal or notebook, and periodic log lines elsewhere."""

import os
import sys
from functools import partial
from pathlib import Path

from tqdm import tqdm

LINE_SECONDS = 10
LINE_FORMAT = "{desc}: {n} of {total}, {rate_fmt}, {remaining} left{postfix}"
STATUS = "EGOKIT_STATUS"  # Names the file from which a run reads its notebook's progress.


class _LineWriter:
    """Turns each redraw of a bar into a line."""

    def write(self, text: str) -> None:
        line = text.strip()  # A closing bar overwrites itself with spaces.
        if STATUS in os.environ and text:
            Path(os.environ[STATUS]).write_text(line, encoding="utf-8")
        elif line:
            print(line, file=sys.stderr, flush=True)


def make_progress_bar(label: str | None, total: int, initial: int = 0) -> tqdm:
    """Return a bar, which is hidden without a `label`, on ranks above 0, or by `TQDM_DISABLE`."""
    make_bar = partial(tqdm, desc=label, total=total, initial=initial, leave=False)
    if not label or os.environ.get("RANK", "0") != "0":
        return make_bar(disable=True)
    is_in_run = STATUS in os.environ
    is_interactive = sys.stderr.isatty() or "JPY_SESSION_NAME" in os.environ  # Set by JupyterLab.
    if is_interactive and not is_in_run:
        return make_bar(delay=2)
    interval = 1 if is_in_run else LINE_SECONDS
    return make_bar(
        file=_LineWriter(),
        bar_format=LINE_FORMAT,
        position=0,
        delay=0 if is_in_run else interval,  # A run shows the line during a slow first step too.
        mininterval=interval,
        maxinterval=interval,
        miniters=1,
    )
