"""Fetch and check datasets."""

from pathlib import Path

import pandas as pd

from egokit.benchmarks import paper
from egokit.datasets.manifests import load_manifest, open_data_root
from egokit.utils.errors import InputError


def fetch_data(
    name: str, data: str | Path | None = None, *, annotations_only: bool = False
) -> None:
    """Download, verify and unpack the missing files of a dataset.

    Args:
        name: A name from `list_data`, or the path of a manifest. `cooking` is built from its
            sources after they are downloaded.
        data: The data directory. The default is `EGOKIT_DATA`, or else `./data`.
        annotations_only: Skip features and checkpoints. Scoring a file, or a model that reads
            pixels, needs neither.

    Raises:
        InputError: If a download fails or has the wrong hash, or a file needs a manual download.
    """
    from egokit.datasets import downloads

    if name != "cooking":
        downloads.fetch(name, open_data_root(data), annotations_only)
    elif annotations_only:
        raise InputError("cooking's tables are built with its features. Omit --annotations-only.")
    elif not all(map(open_data_root(data).find_all, load_manifest(name).makes)):
        from egokit.datasets import cooking
        from egokit.models.pretrained.vision import VisionEncoder

        downloads.fetch(name, open_data_root(data))
        cooking.prepare(open_data_root(data), VisionEncoder(cooking.ENCODER).encode_images)


def check_data(
    name: str, data: str | Path | None = None, *, annotations_only: bool = False
) -> pd.DataFrame:
    """Check a dataset's files against their hashes, and a benchmark's items and features.

    Args:
        name: A name from `list_data`, or the path of a manifest.
        data: The data directory.
        annotations_only: Skip features and checkpoints.

    Returns:
        A row for each file, with the columns `file`, `ok` and `state`.

    Raises:
        InputError: If a benchmark's annotations are unreadable, or a clip has no features.
    """
    from egokit.datasets import downloads

    root = open_data_root(data)
    report = downloads.check(name, root, annotations_only)
    if name in paper.READERS and report.ok.all():
        benchmark = paper.load(name, root)
        if not annotations_only:
            for view, clips in benchmark.clips.groupby("view"):
                benchmark.features[view].require(clips)
        state = f"{len(benchmark):,}; the paper has {load_manifest(name).items:,}"
        report.loc[len(report)] = [
            "items",
            benchmark.official_items in (None, len(benchmark)),
            state,
        ]
    return report


def list_data(data: str | Path | None = None) -> pd.DataFrame:
    """List the datasets that `fetch_data` accepts.

    Args:
        data: The data directory.

    Returns:
        A row for each dataset, with its download size and the number of its files on disk.
    """
    from egokit.datasets import downloads

    return downloads.list_datasets(open_data_root(data))
