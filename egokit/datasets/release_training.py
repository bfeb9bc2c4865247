"""The release's training clips. Their JSON is streamed once into a table in the cache."""

from array import array
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from egokit.datasets import release
from egokit.datasets.clips import describe_exclusion
from egokit.datasets.release import (
    TRAINING_FILES,
    JsonObject,
    parse_entries,
    parse_span,
    parse_text,
)
from egokit.datasets.stored_clips import StoredClips, write_clips
from egokit.io.data_root import DataRoot
from egokit.io.json_stream import stream_entries
from egokit.utils import cache, cache_keys, storage
from egokit.utils.errors import InputError, UnsupportedError

CAPTIONER_STEM = "E4DOL_crossview_train"
_clean_narration = lru_cache(1 << 16)(release.clean_narration)


def _parse_clip(item: JsonObject) -> dict[str, object]:
    clip: dict[str, object] = {**parse_span(item, "vid", "start_second", "end_second")}
    if "verb" in item and "noun" in item:
        clip["verbs"], clip["nouns"] = (
            _format_class_ids(item["verb"]),
            _format_class_ids(item["noun"]),
        )
    clip["text"] = parse_text(item.get("refined_text")) or parse_text(item["text"])
    return clip


def _format_class_ids(class_ids: list[int] | None) -> str:
    return " ".join(map(str, sorted(set(map(int, class_ids or ())))))


def _parse_ego_clip(item: JsonObject) -> dict[str, object]:
    clip = _parse_clip(item)
    clip["text"] = _clean_narration(str(clip["text"]))
    clip["partners"] = list(map(int, item.get("nv_index") or ()))
    return clip


def _parse_exo_clip(item: JsonObject) -> dict[str, object]:
    clip = _parse_clip(item)
    start, end = float(item["start_second"]), float(item["end_second"])
    if end - start <= 1:  # Widened, since speech is not aligned with the video.
        clip["start"], clip["end"] = max(0, start - 5), start + 6
    clip["transcript"] = parse_text(item["text"])
    clip["refined"] = parse_text(item.get("refined_text"))
    return clip


def _stream_clips(path: Path, view: str) -> Iterator[dict[str, object]]:
    """Yield the retriever's clips. Ego clips reference their partners by the integer keys."""
    keys = array("q")
    parse = _parse_ego_clip if view == "ego" else _parse_exo_clip
    for key, clip in parse_entries(stream_entries(path), path, parse):
        if not key.isdecimal() or len(key) > 18:
            raise InputError(f'{path} has the key {key!r}, and should be keyed "0", "1" and so on.')
        keys.append(int(key))
        clip["clip_id"] = key
        yield clip
    sorted_keys = np.sort(np.asarray(keys))
    if len(repeated := sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]):
        raise InputError(f"{path} repeats '{repeated[0]}'. Download the file again.")


def _store_retriever_clips(path: Path, view: str, directory: Path) -> None:
    write_clips(directory, _stream_clips(path, view), partners=pa.int64())


def _store_captioner_clips(root: DataRoot, directory: Path) -> None:
    """The training and the test file parent number their entries from 0, so these get a prefix."""
    ego, exo = release.read_instructions(root, CAPTIONER_STEM)
    ego["partners"] = [[f"train:{name}" for name in names] for names in ego.partners]
    for view, clips in {"ego": ego, "exo": exo}.items():
        clips["clip_id"] = "train:" + clips.clip_id
        rows = (row._asdict() for row in clips.itertuples())
        write_clips(directory / view, rows, partners=pa.string())


def read_training(root: DataRoot, captions: bool, validation_fraction: float) -> list[StoredClips]:
    """Return the ego and exo training clips of the captioner (`captions`) or the retriever."""
    if captions:
        files = [
            root.find(f"{CAPTIONER_STEM}_{suffix}.json") for suffix in ("instructions", "config")
        ]
        key = cache_keys.make_key(__name__, storage.hash_contents(files))
        parent = cache.get_or_build("tables", key, partial(_store_captioner_clips, root))
        directories = {view: parent / view for view in ("ego", "exo")}
    else:
        paths = {view: root.find(name) for view, name in TRAINING_FILES.items()}
        directories = {}
        for view, path in paths.items():
            key = cache_keys.make_key(__name__, view, storage.hash_contents([path]))
            directories[view] = cache.get_or_build(
                "tables", key, partial(_store_retriever_clips, path, view)
            )
    features = release.get_release_features(root, "ego4d", "howto100m")
    clip_sets = []
    for view, directory in directories.items():
        clips = StoredClips(directory, view, features[view], validation_fraction)
        if not clips.count:
            raise UnsupportedError(f"None of the release's {view} training clips has any text.")
        if clips.textless_count:
            clips = clips.add_notes(describe_exclusion(clips.textless_count, view, "have no text"))
        clip_sets.append(clips)
    return clip_sets
