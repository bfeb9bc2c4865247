"""Copy the notebooks and study files."""

from pathlib import Path

from egokit.utils import storage
from egokit.utils.errors import InputError


def copy_notebooks(folder: str | Path) -> Path:
    """Copy the notebooks and the study files, for editing.

    Args:
        folder: The directory to create.

    Returns:
        That directory.

    Raises:
        InputError: It exists already.
    """
    directory, source_directory = Path(folder), storage.get_package_data("notebooks")
    if directory.exists():
        raise InputError(f"{directory} exists. Name a new directory, so that no edit is lost.")
    with storage.write_atomically(directory) as temporary_path:
        for pattern in ("*.ipynb", "[!.]*/*.ipynb", "studies/*.yaml"):
            # The text is copied without its permissions, since an installation may be read-only.
            for path in source_directory.glob(pattern):
                destination = temporary_path / path.relative_to(source_directory)
                storage.write_text(destination, path.read_text("utf-8"))
    return directory
