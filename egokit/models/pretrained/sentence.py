"""sentence-transformers models that embed texts and either videos or images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from pydantic import Field

from egokit.models.base import ModelContext
from egokit.models.embedding import l2_normalize
from egokit.models.extraction import EncoderSettings
from egokit.models.pretrained.base import HubModel, make_probe_videos
from egokit.utils import dependencies, hub
from egokit.utils.errors import UnsupportedError
from egokit.utils.precision import ResolvedPrecision

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


class SentenceSettings(EncoderSettings):
    frames: int = Field(default=8, ge=1)
    text_prompt: str | None = None  # Instructions. None selects the model's default.
    video_prompt: str | None = None


class SentenceModel(HubModel):
    """If the model takes images but no videos, a clip is the mean of its frames' unit vectors."""

    settings_class = SentenceSettings
    settings: SentenceSettings
    input_type = "pixels"
    accepts_samples = False
    is_shardable = True
    is_in_family = staticmethod(hub.is_sentence_transformer)

    @classmethod
    def matches_name(cls, name: str, context: ModelContext) -> bool:
        # `extract` and `index` load a dual encoder that is published for both through transformers.
        return super().matches_name(name, context) and (
            bool(context.benchmark_name)
            or not hub.is_dual_encoder(context.resolve_model_source(name))
        )

    @property
    def frames(self) -> int:
        return self.settings.frames

    @property
    def labels(self) -> dict[str, object]:
        prompts = self.settings.model_dump(exclude={"frames"}, exclude_none=True)
        return super().labels | prompts | {"precision": self.precision}

    @cached_property
    def precision(self) -> ResolvedPrecision:
        def embed_probe(precision: ResolvedPrecision) -> np.ndarray:
            network = _load_network(self.source, precision)
            texts = _encode(network, [{"text": "cut the onion"}], None)
            return np.r_[texts, _embed_videos(network, list(make_probe_videos(2)), None)]

        return self.select_precision(self.settings.precision, embed_probe)

    @cached_property
    def network(self) -> SentenceTransformer:
        key = f"sentence transformer {self.source} {self.revision} {self.precision}"
        return self.context.get_or_load(key, lambda: _load_network(self.source, self.precision))

    @property
    def device(self) -> object:
        return self.network.device

    @property
    def similarity(self) -> str:
        return str(self.network.similarity_fn_name)

    def embed_videos(self, videos: Sequence[np.ndarray], view: str) -> np.ndarray:
        return _embed_videos(self.network, videos, self.settings.video_prompt)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        # The library would fetch a plain string that looks like the URL or path of an image.
        tokenizer = self.network.tokenizer
        inputs = [{"text": hub.escape_special_tokens(text, tokenizer)} for text in texts]
        return _encode(self.network, inputs, self.settings.text_prompt, "Embedding texts")


def _embed_videos(
    network: SentenceTransformer, videos: Sequence[np.ndarray], prompt: str | None
) -> np.ndarray:
    if network.supports("video"):
        all_frames = {"video": {"do_sample_frames": False}}
        inputs = [{"video": video} for video in videos]
        return _encode(network, inputs, prompt, processing_kwargs=all_frames)
    images = [{"image": Image.fromarray(frame)} for video in videos for frame in video]
    vectors = l2_normalize(_encode(network, images, prompt))
    return np.asarray(vectors.reshape(len(videos), -1, vectors.shape[1]).mean(1))


def _encode(
    network: SentenceTransformer,
    inputs: Sequence[Mapping[str, object]],
    prompt: str | None,
    progress_label: str | None = None,
    **options: Any,
) -> np.ndarray:
    from egokit.utils.devices import choose_batch_size, map_batches

    batch_size = choose_batch_size(cpu=32, gpu=256)
    options |= {"prompt": prompt, "batch_size": batch_size, "show_progress_bar": False}

    def encode_batch(batch: slice) -> np.ndarray:
        return np.asarray(network.encode(inputs[batch], **options), np.float32)

    with hub.suppress_logging():
        batches = map_batches(encode_batch, len(inputs), batch_size, progress_label)
        return np.concatenate(list(batches))


def _load_network(source: str, precision: ResolvedPrecision) -> SentenceTransformer:
    dependencies.require_library("sentence-transformers", source)
    hub.validate_not_quantised(source)
    with hub.wrap_load_errors(source), hub.suppress_logging():
        from sentence_transformers import SentenceTransformer
        from transformers import PreTrainedModel

        from egokit.utils.devices import get_device

        network = SentenceTransformer(
            hub.get_repository(source),
            device=str(get_device()),
            trust_remote_code=False,
            model_kwargs={"dtype": precision, **hub.NO_REMOTE_KERNELS},
            **hub.get_revision_options(source),
        )
    if not network.supports("text") or not (network.supports("video") or network.supports("image")):
        raise UnsupportedError(f"{source} does not embed both texts and videos or images.")
    if (similarity := network.similarity_fn_name) not in ("cosine", "dot"):
        raise UnsupportedError(f"{source} uses {similarity} similarity, not cosine or dot.")
    # The library does not report missing weights, but transformers marks those that it loaded.
    for module in network.modules():
        if isinstance(module, PreTrainedModel):
            weights = module.named_parameters()
            missing = [key for key, weight in weights if not hasattr(weight, "_is_hf_initialized")]
            hub.validate_weights_loaded(source, missing)
    return network
