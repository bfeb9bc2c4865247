"""Execute notebooks in place, for the outputs that are committed. Run it with `make notebooks`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from egokit.reporting.results import NOTEBOOK_KEY


def refresh_notebook(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    NotebookClient(notebook, record_timing=False, resources=resources).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # The embedded scores are large, and only sweeps need them.
            cell.outputs = [o for o in cell.outputs if NOTEBOOK_KEY not in o.get("metadata", {})]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        refresh_notebook(Path(argument))
