"""Pretrained dual encoders: a text tower and a vision tower with one embedding space."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from pydantic import Field

from egokit.benchmarks.base import Benchmark
from egokit.datasets.features import Features, read_feature_metadata
from egokit.models.base import InputType
from egokit.models.embedding import l2_normalize
from egokit.models.extraction import EncoderSettings, extract_sampled
from egokit.models.pretrained.hub_encoder import HubEncoder
from egokit.models.protocols import SAMPLES, FeatureSpec
from egokit.utils import hub
from egokit.utils.errors import InputError, MissingDataError, UnsupportedError, log
from egokit.utils.precision import ResolvedPrecision, get_requested_precision


class TwoTowerEncoder(HubEncoder):
    """The parts common to dual encoders. A clip's features are pooled as mean unit vectors."""

    output_types = ("embeddings", "features")
    is_shardable = True

    @property
    def device(self) -> object:
        from egokit.utils.devices import get_device

        return get_device()

    @property
    def text_precision(self) -> ResolvedPrecision:
        """Texts are cheap and cached, so they use bfloat16 only on request."""
        is_requested = get_requested_precision(self.settings.precision) == "bfloat16"
        return "bfloat16" if is_requested else "float32"

    @property
    def labels(self) -> dict[str, object]:
        encodes_frames = self.input_type == "pixels" or self.extracts_features
        precision = self.precision if encodes_frames else self.text_precision
        return super().labels | {"precision": precision}

    def get_cache_inputs(self) -> object:
        return [super().get_cache_inputs(), self.text_precision]

    def embed_clips(self, frames: np.ndarray, view: str) -> np.ndarray:
        return np.asarray(l2_normalize(frames).mean(1))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        from egokit.models.encoders import frozen_vectors

        return frozen_vectors(self.source, texts, self.text_precision)


class DualEncoderSettings(EncoderSettings):
    frames: int | None = Field(default=None, ge=1)  # If set, frames are read instead of features.


class DualEncoder(TwoTowerEncoder):
    """An image-text model. It reads stored features, extracts its own, or reads frames."""

    settings_class = DualEncoderSettings
    settings: DualEncoderSettings

    @staticmethod
    def is_in_family(source: str) -> bool:
        return hub.is_dual_encoder(source) or hub.is_open_clip(source)

    @cached_property
    def input_type(self) -> InputType:  # type: ignore[override]
        if self.settings.frames or (self.context.has_own_videos and not self._has_features()):
            return "pixels"
        return "features"

    @property
    def frames(self) -> int:
        return self.settings.frames or SAMPLES

    @property
    def expects(self) -> dict[str, FeatureSpec]:
        return dict.fromkeys(("ego", "exo"), FeatureSpec(self.embed_texts(["a"]).shape[1]))

    def _list_benchmark_features(self) -> list[Features]:
        if not self.context.benchmark_name:
            return []
        benchmark = self.context.benchmark
        return [benchmark.features[view] for view in benchmark.clips["view"].unique()]

    def _has_features(self) -> bool:
        return all(
            self.context.root.find_all(str(features.source))
            and not self._get_conflicting_encoder(features)
            for features in self._list_benchmark_features()
        )

    def _get_conflicting_encoder(self, features: Features) -> str | None:
        """Return the features' encoder if it is known to differ from this model or revision."""
        if features.encoder is None:
            return None
        if hub.get_repository(features.encoder) != hub.get_repository(self.source):
            return features.encoder
        if metadata := features.extracted and read_feature_metadata(features.path):
            identity = str(metadata["identity"])
        elif features.encoder != hub.get_repository(features.encoder):
            identity = hub.get_model_identity(features.encoder)
        else:
            return None
        return None if identity == hub.get_model_identity(self.source) else identity

    def validate(self) -> None:
        if self.input_type == "pixels" or self.extracts_features:
            return
        for features in self._list_benchmark_features():
            # A local directory may be a copy of the repository that the features name.
            may_be_copy = Path(self.source).is_dir() and features.encoder != self.source
            if not may_be_copy and (encoder := self._get_conflicting_encoder(features)):
                raise UnsupportedError(
                    f"The model reads features from {hub.get_model_identity(self.source)}, and "
                    f"{features.source} is from {encoder}."
                )

    @property
    def extracts_features(self) -> bool:
        if self.input_type == "pixels" or self._has_features():
            return False
        try:
            self.context.get_video_sources()
        except MissingDataError:
            return False
        return True

    def prepare_benchmark(self, benchmark: Benchmark, samples: int | None) -> Benchmark:
        if samples and self.input_type == "pixels":
            if self.settings.frames not in (None, samples):
                raise InputError(f"Give {self.name} either `frames` or `samples`, not both.")
            self.settings = self.settings.model_copy(update={"frames": samples})
        if not self.extracts_features:
            return benchmark
        features = {}
        for view, source in self.context.get_video_sources().items():
            clips = benchmark.clips[benchmark.clips["view"] == view]
            if not self.context.partial:
                source.require(clips)
            features[view] = extract_sampled(
                self, source.videos, clips, samples or SAMPLES, source.clamp
            )
        return replace(benchmark, features=features)

    def embed_videos(self, videos: Sequence[np.ndarray], view: str) -> np.ndarray:
        vectors = self.network.encode_images(frame for video in videos for frame in video)
        return self.embed_clips(vectors.reshape(len(videos), self.frames, -1), view)


class XClip(TwoTowerEncoder):
    """X-CLIP adds to each text embedding a prompt that it computes from the scored video.

    Stored features lack the patch embeddings for that, so benchmarks always give it frames.
    """

    input_type = "pixels"
    accepts_samples = False

    @staticmethod
    def is_in_family(source: str) -> bool:
        return hub.read_config(source).get("model_type") == "xclip"

    @property
    def frames(self) -> int:
        return self.network.frame_count

    def embed_videos(self, videos: Sequence[np.ndarray], view: str) -> np.ndarray:
        return self.network.encode(map(self.network.preprocess, videos))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        if not self.context.benchmark_name:
            _warn_prompts_unused()
        return super().embed_texts(texts)

    def score_video(self, video: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Run the forward pass from the text embeddings on, so that each text is encoded once."""
        import torch

        from egokit.utils.devices import map_batches, use_autocast, use_inference_mode

        model, device = self.network.tower.model, self.network.device
        pixels = self.network.preprocess(video)["pixel_values"].to(device)
        with use_inference_mode(), use_autocast(self.precision):
            output = model.get_video_features(pixel_values=pixels)
            patches = model.prompts_visual_layernorm(output.last_hidden_state[:, 1:])
            patches = (patches @ model.prompts_visual_projection).float().mean(0, keepdim=True)

        def score_texts(batch: slice) -> torch.Tensor:
            embeddings = torch.tensor(texts[None, batch], device=device)
            prompted = embeddings + model.prompts_generator(embeddings, patches)
            return torch.cosine_similarity(prompted[0], output.pooler_output.float()).cpu()

        return torch.cat(list(map_batches(score_texts, len(texts), 8192))).numpy()


@cache
def _warn_prompts_unused() -> None:
    log.warning("X-CLIP's per-video prompts cannot be applied to stored features.")
