"""Matching the videos on disk to those that a library already contains."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from pathlib import Path

import pandas as pd

from egokit.datasets.feature_directory import make_relative_path
from egokit.io.suffixes import strip_video_suffix
from egokit.io.video import Video, Videos, get_video_stem
from egokit.utils.errors import log


def list_recorded_paths(library_directory: Path, clip: Mapping[str, object]) -> list[Path]:
    """Return a clip's video path relative to the library, then its absolute path, if recorded.

    The first is valid if the library moved with its videos, and the second if it moved alone.
    """
    paths = [clip.get("path"), clip.get("absolute_path")]
    directory = library_directory.resolve()
    return [Path(os.path.normpath(directory / p)) for p in paths if p and isinstance(p, str)]


class Catalog:
    """A library's videos while `videos` are indexed into it. A clip's `source` hashes its video."""

    def __init__(self, library_directory: Path, clips: pd.DataFrame, videos: Videos) -> None:
        self._library_directory = library_directory.resolve()
        self._videos = videos
        # A symbolic link to one video keeps its own name.
        path = videos.path
        self._root = path.parent.resolve() / path.name if path.is_file() else path.resolve()
        self._hashes: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        self._durations: dict[str, float] = {}
        self._ids_by_title = defaultdict[str, list[str]](list)
        for clip in clips.drop_duplicates("video_id").to_dict("records"):
            video_id = title = clip["video_id"]
            self._hashes[video_id] = clip["source"]
            if recorded_paths := list_recorded_paths(library_directory, clip):
                self._paths[video_id] = self._select_path(*recorded_paths)
                self._durations[clip["source"]] = clip.get("video_seconds", 0)
                title = strip_video_suffix(self._paths[video_id].stem)
            self._ids_by_title[title].append(video_id)
        self._missing_ids = {
            video_id
            for video_id in self._hashes
            if video_id not in self._paths or not self._paths[video_id].exists()
        }

    def _select_path(self, relative: Path, absolute: Path | None = None) -> Path:
        is_deleted = relative.is_relative_to(self._root) and relative.parent.exists()
        if absolute is None or relative.exists() or is_deleted:
            return relative
        return absolute if absolute.exists() or absolute.is_relative_to(self._root) else relative

    def _get_absolute_path(self, path: Path) -> Path:
        """Resolve symbolic links in the indexed directory's own path, but not below it."""
        return self._root / path.relative_to(self._videos.path)

    def get_duration(self, video: Video) -> float:
        """Return the recorded duration if there is one, since measuring it reads the whole file."""
        return self._durations.get(video.hash_contents()) or video.duration

    def assign_ids(self, videos: Mapping[str, Video]) -> dict[str, str]:
        """Return each video's id in the library. A known video keeps its id, even if it moved."""
        paths = {name: self._get_absolute_path(video.path) for name, video in videos.items()}
        known_paths = set(self._paths.values())
        for name in videos:
            if paths[name] not in known_paths and (moved_id := self._find_moved(videos[name])):
                self._follow_move(moved_id, paths[name], known_paths)
        id_by_path = {path: video_id for video_id, path in self._paths.items()}
        ids = {name: id_by_path[paths[name]] for name in videos if paths[name] in id_by_path}
        used_ids = self._hashes.keys() - self.list_removed_ids()
        for name in [name for name in videos if name not in ids]:
            candidates = _generate_ids(name, paths[name])
            ids[name] = next(candidate for candidate in candidates if candidate not in used_ids)
            used_ids.add(ids[name])
            self._paths[ids[name]] = paths[name]
            self._missing_ids.discard(ids[name])
            if ids[name] != name:
                log.warning("The library has another %r, so this one is %r.", name, ids[name])
        return ids

    def _find_moved(self, video: Video) -> str | None:
        """Return the id of a missing video with the same title and content."""
        for video_id in self._ids_by_title.get(get_video_stem(video.path), ()):
            if video_id in self._missing_ids and self._hashes[video_id] == video.hash_contents():
                return video_id
        return None

    def _follow_move(self, moved_id: str, new_path: Path, known_paths: set[Path]) -> None:
        """Update a moved video's path, and its siblings' if their whole directory moved here."""
        new_paths = {}
        old_path, suffix = self._paths.get(moved_id), new_path.relative_to(self._root).parts
        if old_path and suffix and old_path.parts[-len(suffix) :] == suffix:
            old_root = old_path.parents[len(suffix) - 1]
            if not old_root.exists():
                new_paths = {
                    video_id: self._root / path.relative_to(old_root)
                    for video_id, path in self._paths.items()
                    if path.is_relative_to(old_root)
                }
        # If most are absent, these are copies from a directory that is only unmounted.
        if 2 * sum(path.exists() for path in new_paths.values()) < len(new_paths):
            new_paths = {}
        for video_id, path in (new_paths | {moved_id: new_path}).items():
            if path not in known_paths:
                self._paths[video_id] = path
                known_paths.add(path)
                if path.exists():
                    self._missing_ids.discard(video_id)

    def list_removed_ids(self) -> Collection[str]:
        """Return the library's videos that were in the indexed directory and no longer are."""
        proxies = set(map(self._get_absolute_path, self._videos.proxies))
        return {
            video_id
            for video_id, path in self._paths.items()
            if path in proxies
            or (video_id in self._missing_ids and path.is_relative_to(self._root))
        }

    def add_paths(self, clips: pd.DataFrame) -> pd.DataFrame:
        """Record the current location of each clip's video, unless the video is missing."""
        paths = {key: path for key, path in self._paths.items() if key not in self._missing_ids}
        columns = {
            "path": {key: make_relative_path(paths[key], self._library_directory) for key in paths},
            "absolute_path": {
                key: os.fsencode(paths[key]).decode(errors="replace") for key in paths
            },
        }
        for name, values in columns.items():
            located = clips.video_id.map(values).astype(object)
            clips = clips.assign(**{name: located.fillna(clips.get(name, "")).fillna("")})
        return clips


def _generate_ids(name: str, path: Path) -> Iterator[str]:
    """Yield `soup`, then `second/soup` with one more parent each time, then `soup (2)`."""
    yield name
    *name_parents, title = name.split("/")
    parents = [parent.lstrip(".") for parent in path.parent.parts[1:]]
    for depth in range(len(name_parents) + 1, len(parents) + 1):
        yield "/".join([*parents[-depth:], title])
    yield from (f"{name} ({number})" for number in count(2))
