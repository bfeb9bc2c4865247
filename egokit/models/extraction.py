"""Resumable feature extraction, one row per second, with any model that encodes videos."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from egokit.datasets.clips import hash_table
from egokit.datasets.feature_directory import FeatureDirectory
from egokit.datasets.features import Features, sample_clip_rows
from egokit.io.video import Video, Videos
from egokit.models.base import Model, ModelContext
from egokit.utils import cache, cache_keys, distributed, storage
from egokit.utils.errors import InputError, UnsupportedError
from egokit.utils.precision import Precision, ResolvedPrecision
from egokit.utils.progress import make_progress_bar
from egokit.utils.settings import Settings

Failures = dict[str, str]  # Error messages, by video or clip id.


@dataclass(frozen=True, eq=False)
class RowRequest:
    video: Video
    seconds: np.ndarray  # Ascending row indices.


class EncoderSettings(Settings):
    precision: Precision | None = None


class VideoEncoder(Model):
    """A model that outputs a feature vector for each second of a video."""

    settings_class = EncoderSettings
    settings: EncoderSettings
    output_types: tuple[str, ...] = ("features",)

    @property
    @abstractmethod
    def precision(self) -> ResolvedPrecision: ...

    @property
    @abstractmethod
    def feature_metadata(self) -> dict[str, str]:
        """The `encoder` and `identity` to record beside its features."""

    @abstractmethod
    def list_source_hashes(self, video: Video) -> list[str]:
        """Return the source hash for new features, then others under which old ones are valid."""

    @abstractmethod
    def extract_many(self, requests: Iterable[RowRequest]) -> Generator[np.ndarray | InputError]:
        """Yield each request's rows or decoding error, in order. `requests` is read ahead."""

    def resolve_types(self) -> None:
        """Called only before a model is evaluated, which needs more than features."""
        if self.output_types == ("features",):
            raise UnsupportedError(
                f"{self.name} is a video encoder without a text tower, which answers no benchmark "
                "by itself. Give it to `egokit extract`, and evaluate a retriever on its features."
            )

    def count_rows(self, video: Video) -> int:
        return video.second_count

    def extract_rows(self, video: Video, seconds: np.ndarray) -> np.ndarray:
        """Return a vector for each of the ascending seconds."""
        (rows,) = self.extract_many([RowRequest(video, seconds)])
        if isinstance(rows, InputError):
            raise rows
        return rows


def create_video_encoder(
    context: ModelContext, name: str | Path, precision: str | None = None
) -> VideoEncoder:
    """Resolve `name` in the registry, and check that the model can extract features."""
    model = context.create_model(str(name), {"precision": precision} if precision else {})
    if not isinstance(model, VideoEncoder):
        raise InputError(
            f"{name} is not a video encoder. Name one, such as google/siglip-base-patch16-224 or "
            "InternVideo-MM-L-14.ckpt. `egokit index` takes the authors' retriever as --retriever."
        )
    return model


@dataclass(frozen=True)
class Job:
    """The definition of one feature file."""

    video: Video
    source_hashes: Sequence[str]
    list_seconds: Callable[[], np.ndarray]  # Deferred, since it reads the whole video file.
    owner_path: Path | None = None  # Stops another video with the same id from replacing the file.
    is_sparse: bool = False  # Whether the other seconds are stored too, as rows of NaN.


def create_video_job(encoder: VideoEncoder, video: Video, owner_path: Path | None = None) -> Job:
    source_hashes = encoder.list_source_hashes(video)
    return Job(video, source_hashes, lambda: np.arange(encoder.count_rows(video)), owner_path)


def write_features(
    encoder: VideoEncoder, directory: FeatureDirectory, jobs: Mapping[str, Callable[[], Job]]
) -> Failures:
    """Write the feature files that are missing or stale, and return the failures by id.

    Processes that write to one directory share the jobs through file locks. Each returns once all
    files are written, and takes over the jobs of a process that dies.
    """
    failures: Failures = {}
    contended_ids: list[str] = []
    pending = deque[tuple[str, Job, np.ndarray, ExitStack]]()

    def claim_jobs(item_ids: Iterable[str], wait: bool) -> Iterator[RowRequest]:
        for item_id in item_ids:
            try:
                with ExitStack() as lock:
                    lock.enter_context(directory.lock(item_id, wait))
                    job = jobs[item_id]()
                    if not directory.is_current(item_id, job.source_hashes, job.owner_path):
                        seconds = job.list_seconds()
                        pending.append((item_id, job, seconds, lock.pop_all()))
                        yield RowRequest(job.video, seconds)
                        continue
            except TimeoutError:
                contended_ids.append(item_id)
                continue
            except InputError as error:
                failures[item_id] = str(error)
            progress_bar.update()

    def run_jobs(item_ids: Iterable[str], wait: bool) -> None:
        with closing(encoder.extract_many(claim_jobs(item_ids, wait))) as results:
            for rows in results:
                item_id, job, seconds, lock = pending.popleft()
                with lock:
                    if isinstance(rows, InputError):
                        failures[item_id] = str(rows)
                    else:
                        if job.is_sparse:
                            rows = _scatter_rows(rows, seconds, encoder.count_rows(job.video))
                        directory.save(item_id, rows, job.source_hashes[0], job.owner_path)
                progress_bar.update()

    all_ids = list(jobs)
    local_ids = [all_ids[index] for index in distributed.get_local_indices(len(all_ids))]
    with make_progress_bar("Extracting", len(jobs)) as progress_bar:
        try:
            run_jobs(dict.fromkeys(local_ids + all_ids), wait=False)
            for item_id in contended_ids:  # Waiting while holding other locks could deadlock.
                run_jobs([item_id], wait=True)
        finally:
            for *_, lock in pending:
                lock.close()
    return failures


def _scatter_rows(rows: np.ndarray, indices: np.ndarray, row_count: int) -> np.ndarray:
    all_rows = np.full((row_count, rows.shape[1]), np.nan, np.float16)
    all_rows[indices] = rows
    return all_rows


def raise_failures(failures: Failures) -> None:
    if messages := list(dict.fromkeys(failures.values())):
        raise InputError("\n".join([f"{len(messages):,} failed. The others are done.", *messages]))


def extract_videos(encoder: VideoEncoder, videos: Videos, output_directory: Path) -> Failures:
    """Write one feature file per video."""

    def create_job(video_id: str) -> Job:
        video = videos[video_id]
        return create_video_job(encoder, video, video.path)

    directory = FeatureDirectory(output_directory)
    directory.claim(encoder.feature_metadata, "video")
    return write_features(encoder, directory, {name: partial(create_job, name) for name in videos})


def extract_clips(
    encoder: VideoEncoder, videos: Videos, clips: pd.DataFrame, output_directory: Path
) -> Failures:
    """Write one feature file per clip, from the seconds that it overlaps."""

    def create_job(video_id: str, start: float, end: float | None) -> Job:
        video = videos[video_id]
        hashes = [storage.hash_values(h, (start, end)) for h in encoder.list_source_hashes(video)]
        return Job(video, hashes, partial(video.list_seconds, start, end))

    directory = FeatureDirectory(output_directory)
    directory.claim(encoder.feature_metadata, "clip")
    jobs = {
        row["clip_id"]: partial(create_job, row["video_id"], row.get("start", 0), row.get("end"))
        for row in clips.sort_values("video_id", kind="stable").to_dict("records")
    }
    return write_features(encoder, directory, jobs)


def extract_sampled(
    encoder: VideoEncoder, videos: Videos, clips: pd.DataFrame, samples: int, clamp: bool
) -> Features:
    """Return cached per-video features with only the rows that `samples` per clip select."""

    def list_seconds(video: Video, video_clips: pd.DataFrame) -> np.ndarray:
        row_count = encoder.count_rows(video)
        if "start" not in video_clips:
            return np.arange(row_count)
        start, end = video_clips[["start", "end"]].to_numpy().T
        return np.unique(sample_clip_rows(start, end, row_count, samples))

    def create_job(video_id: str, video_clips: pd.DataFrame) -> Job:
        video = videos[video_id]
        source_hashes = encoder.list_source_hashes(video)
        return Job(video, source_hashes, partial(list_seconds, video, video_clips), is_sparse=True)

    key = cache_keys.make_key(
        [extract_sampled, type(encoder)],
        encoder.feature_metadata["identity"],
        encoder.precision,
        hash_table(clips, ["video_id", "start", "end"]),
        samples,
    )
    directory = FeatureDirectory(cache.get_entry_path("features", key), is_cache=True)
    directory.claim(encoder.feature_metadata, "video")
    jobs = {}
    for video_id, video_clips in clips.groupby("video_id"):
        if video_id in videos:
            jobs[video_id] = partial(create_job, video_id, video_clips)
        else:  # A deleted video has no features, as with an empty cache.
            directory.delete(video_id)
    raise_failures(write_features(encoder, directory, jobs))
    return Features(directory.path, clamp=clamp)
