"""Feature extraction with a pretrained image or video encoder, decoding on every CPU core."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import chain, groupby, islice
from operator import attrgetter
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from egokit.datasets.features import CLASS_TOKEN
from egokit.io.video import Video
from egokit.models.extraction import RowRequest, VideoEncoder
from egokit.models.pretrained.base import HubModel, make_probe_videos
from egokit.utils import hub, storage
from egokit.utils.errors import InputError
from egokit.utils.precision import ResolvedPrecision, get_requested_precision
from egokit.utils.prefetch import count_cpus, prefetch_map
from egokit.utils.progress import make_progress_bar

if TYPE_CHECKING:
    from egokit.models.pretrained.vision import TowerInputs, VisionEncoder

MAX_DECODING_THREADS = 32
MIN_SEGMENT_ROWS = 8  # Amortises opening the file and seeking.
MAX_CHUNK_FRAMES = 32  # Bounds the preprocessed frames that one decoding task holds.
MAX_EARLY_FRAMES = 16  # Decoded while the network loads.
IMAGE_MODEL_TYPES = ("clip", "siglip", "siglip2")  # Known to take one frame before they are loaded.

_load_lock = Lock()


class SegmentReader:
    """Reads one segment's preprocessed rows in chunks, in order, from any threads."""

    def __init__(self, request: RowRequest, rows: Iterator[TowerInputs], chunk_size: int) -> None:
        self.request = request
        self._rows, self._chunk_size = rows, chunk_size
        self._chunks = deque[list["TowerInputs"] | InputError]()
        self._lock = Lock()

    def read_chunk(self) -> SegmentReader:
        with self._lock:
            try:
                self._chunks.append(list(islice(self._rows, self._chunk_size)))
            except InputError as error:
                self._chunks.append(error)
        return self

    def pop_chunk(self) -> list[TowerInputs]:
        if isinstance(chunk := self._chunks.popleft(), InputError):
            raise chunk
        return chunk


class HubEncoder(HubModel, VideoEncoder):
    """A second's row encodes its center frame, or as many frames as a video model takes."""

    @cached_property
    def precision(self) -> ResolvedPrecision:
        def embed_probe(precision: ResolvedPrecision) -> np.ndarray:
            network = self._load_network(precision)
            return network.encode(map(network.preprocess, make_probe_videos(network.frame_count)))

        return self.select_precision(self.settings.precision, embed_probe)

    @cached_property
    def network(self) -> VisionEncoder:
        return self._load_network(self.precision)

    def _load_network(self, precision: ResolvedPrecision) -> VisionEncoder:
        with _load_lock:  # A decoding thread may ask while the main thread is loading.
            from egokit.models.pretrained.vision import VisionEncoder

            key = f"vision encoder {self.source} {self.revision} {precision}"
            return self.context.get_or_load(key, lambda: VisionEncoder(self.source, precision))

    @cached_property
    def feature_metadata(self) -> dict[str, str]:
        # Version 0.2.0 gave classifiers a random pooler, whose features must not pass as current.
        identity = hub.get_model_identity(self.source)
        may_lack_pooler = hub.read_config(self.source).get("model_type") in hub.CLASS_TOKEN_MODELS
        if may_lack_pooler and self.network.tower.uses_class_token:
            identity += CLASS_TOKEN
        return {"encoder": self.source, "identity": identity}

    def list_source_hashes(self, video: Video) -> list[str]:
        source_hash = video.hash_contents()
        if corrections := video.list_display_corrections():
            source_hash = storage.hash_values(source_hash, *corrections)
        hashes = {"float32": source_hash, "bfloat16": storage.hash_values(source_hash, "bfloat16")}
        accepts_either = get_requested_precision(self.settings.precision) == "auto"
        return [hashes[self.precision], *(hashes.values() if accepts_either else ())]

    def extract_many(self, requests: Iterable[RowRequest]) -> Generator[np.ndarray | InputError]:
        thread_count = min(count_cpus(), MAX_DECODING_THREADS)
        tasks = self._plan_decoding(requests)
        readers = prefetch_map(SegmentReader.read_chunk, tasks, thread_count, 3 * thread_count)
        with closing(readers):
            for request, request_readers in groupby(readers, attrgetter("request")):
                yield self._encode_request(request, request_readers)

    def _plan_decoding(self, requests: Iterable[RowRequest]) -> Iterator[SegmentReader]:
        """Yield each segment's reader once for each of its chunks."""
        for request in requests:
            offsets = self._frame_offsets
            chunk_size = math.ceil(MAX_CHUNK_FRAMES / len(offsets))
            first_times = request.seconds + offsets[0]
            for segment in request.video.split_at_keyframes(first_times, MIN_SEGMENT_ROWS):
                times = segment[:, None] + (offsets - offsets[0])
                reader = SegmentReader(request, self._read_rows(request.video, times), chunk_size)
                for _ in range(0, len(segment), chunk_size):
                    yield reader
                    _ = self.network  # Loads while the first chunk is being decoded.

    @cached_property
    def _frame_offsets(self) -> np.ndarray:
        """The times of a row's frames within its second."""
        is_image_model = hub.read_config(self.source).get("model_type") in IMAGE_MODEL_TYPES
        frame_count = 1 if is_image_model else self.network.frame_count
        return np.arange(frame_count) / frame_count if frame_count > 1 else np.array([0.5])

    def _read_rows(self, video: Video, times: np.ndarray) -> Iterator[TowerInputs]:
        frames = video.read_frames(times.ravel())
        if "network" not in vars(self):
            frames = chain(list(islice(frames, MAX_EARLY_FRAMES)), frames)
        for row_times in times:
            yield self.network.preprocess(list(islice(frames, len(row_times))))

    def _encode_request(
        self, request: RowRequest, readers: Iterable[SegmentReader]
    ) -> np.ndarray | InputError:
        def pop_rows() -> Iterator[TowerInputs]:
            for reader in readers:
                for row in reader.pop_chunk():
                    yield row
                    progress_bar.update()

        with make_progress_bar(request.video.path.name, len(request.seconds)) as progress_bar:
            try:
                return self.network.encode(pop_rows())
            except InputError as error:
                return error
