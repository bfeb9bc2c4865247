"""Optional libraries."""

from importlib import metadata

from egokit.utils.errors import UnsupportedError


def require_library(library: str, feature: str) -> None:
    """Raise `UnsupportedError` if the distribution `library`, which `feature` needs, is missing."""
    try:
        metadata.distribution(library)
    except metadata.PackageNotFoundError:
        raise UnsupportedError(
            f"{feature} needs {library}, which is not installed. Run: pip install {library}"
        ) from None
