"""A Hugging Face vision-language model as a caption generator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import transformers

from egokit.models.prompting import DEFAULT_PROMPT, Prompt, PromptedGenerator, Response
from egokit.utils import cache_keys, devices, hub
from egokit.utils.errors import InputError
from egokit.utils.prefetch import count_cpus, prefetch_map

# These split each image into many tiles, and were trained to take frames as a video instead.
VIDEO_INPUT_MODEL_TYPES = ("llava_next_video", "llava_onevision", "video_llava")


@dataclass
class VisionLanguageGenerator(PromptedGenerator):
    """Decodes greedily, in batches. A model without a chat template gets only the middle frame."""

    precision: str = "float32"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self.device = devices.get_device()
        self.config = hub.load_pretrained("AutoConfig", self.name)
        if type(self.config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise InputError(f"{self.name} is not a vision-language model, so it cannot caption.")
        self.processor = hub.load_pretrained("AutoProcessor", self.name)
        tokenizer, image_processor = self.processor.tokenizer, self.processor.image_processor
        tokenizer.padding_side = "right" if self.config.is_encoder_decoder else "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if getattr(image_processor, "do_image_splitting", False):  # One tile for each frame.
            image_processor.do_image_splitting = False
            image_processor.size = getattr(image_processor, "max_image_size", image_processor.size)
        if not self.processor.chat_template:
            if "frames" not in self.settings.model_fields_set:
                self.settings = self.settings.model_copy(update={"frames": 1})
            if self.settings.frames > 1 or self.settings.prompt != DEFAULT_PROMPT:
                raise InputError(
                    f"{self.name} has no chat template, so it takes one frame and no prompt. "
                    "Remove the settings `frames` and `prompt`."
                )

    @cached_property
    def model(self) -> Any:
        model = hub.load_pretrained("AutoModelForImageTextToText", self.name, dtype=self.precision)
        return devices.prepare_for_inference(model)

    def make_cache_key(self) -> str:
        limits = self.settings.frame_size, self.settings.max_tokens
        identity = hub.get_model_identity(self.name)
        return cache_keys.make_key(__name__, identity, self.precision, str(self.device), limits)

    def escape_text(self, text: str) -> str:
        if not self.processor.chat_template:
            raise InputError(
                f"{self.name} has no chat template, so it cannot be shown references. "
                "Set `shots` to 0."
            )
        return hub.escape_special_tokens(text, self.processor.tokenizer)

    def _decode_prompt(self, prompt: Prompt) -> list[dict[str, Any]]:
        """Return the prompt as the content of a chat message."""
        content: list[dict[str, Any]] = []
        for segment in prompt:
            if isinstance(segment, str):
                content.append({"type": "text", "text": segment})
            elif self.config.model_type in VIDEO_INPUT_MODEL_TYPES:
                frames = np.array(segment.read_images(self.settings.frame_size))
                content.append({"type": "video", "video": frames})
            else:
                images = segment.read_images(self.settings.frame_size)
                content += [{"type": "image", "image": image} for image in images]
        return content

    def _build_inputs(self, prompts: Sequence[Prompt]) -> transformers.BatchFeature:
        contents = list(prefetch_map(self._decode_prompt, prompts, count_cpus()))
        if not self.processor.chat_template:
            return self.processor(
                [content[0]["image"] for content in contents], return_tensors="pt"
            )
        return self.processor.apply_chat_template(
            [[{"role": "user", "content": content}] for content in contents],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )

    def _generate_texts(self, prompts: Sequence[Prompt]) -> list[str]:
        inputs = self._build_inputs(prompts).to(self.model.device, self.model.dtype)
        prompt_length = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        max_length = getattr(self.config.get_text_config(), "max_position_embeddings", np.inf)
        if prompt_length + self.settings.max_tokens > max_length:
            raise InputError(
                f"A prompt of {prompt_length:,} tokens plus max_tokens={self.settings.max_tokens} "
                f"exceeds the context length of {self.name}, {max_length:,}. Reduce `frames`, "
                "`reference_frames`, `frame_size`, `shots` or `max_tokens`."
            )
        token_ids = self.model.generate(
            **inputs,
            max_new_tokens=self.settings.max_tokens,
            do_sample=False,
            pad_token_id=self.processor.tokenizer.pad_token_id,
        )
        if not self.config.is_encoder_decoder:
            token_ids = token_ids[:, prompt_length:]
        return list(self.processor.batch_decode(token_ids, skip_special_tokens=True))

    def generate_responses(self, prompts: Mapping[str, Prompt]) -> Iterator[dict[str, Response]]:
        keys, _ = list(prompts), self.model  # Loads the weights outside inference mode.

        def generate_batch(batch: slice) -> dict[str, Response]:
            with hub.suppress_logging():
                texts = self._generate_texts([prompts[key] for key in keys[batch]])
            return {key: {"text": text} for key, text in zip(keys[batch], texts, strict=True)}

        batch_size = self.batch_size or devices.choose_batch_size(cpu=4, gpu=64)
        return devices.map_batches(generate_batch, len(keys), batch_size, "Captioning")
