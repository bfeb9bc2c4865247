"""A released captioner, from its files to captions. An interrupted run resumes from the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, cycle, islice
from pathlib import Path

import torch

from egokit.io.data_root import DataRoot
from egokit.io.text import read_json
from egokit.models.egoinstructor import discovery
from egokit.models.egoinstructor.frames import Clip
from egokit.models.egoinstructor.latents import LatentStore
from egokit.models.egoinstructor.otter import Otter, load_otter
from egokit.models.egoinstructor.prompts import INSTRUCTION, Example, Prompter
from egokit.models.egoinstructor.weights import Weights, read_tensors
from egokit.utils import cache, cache_keys, storage
from egokit.utils.devices import choose_batch_size, get_device, map_batches
from egokit.utils.errors import InputError
from egokit.utils.precision import resolve_precision
from egokit.utils.progress import make_progress_bar

CHUNK_SIZE = 256  # Requests whose latents are in memory together, at 256 kB per clip.


@dataclass(frozen=True)
class Reference:
    """`clip` is None if its video is not on disk."""

    clip: Clip | None
    text: Example


@dataclass(frozen=True)
class CaptionRequest:
    """A clip to caption, with its candidate references, best first."""

    name: str
    clip: Clip
    candidates: Sequence[Reference] = ()
    instruction: str = INSTRUCTION
    text_only_examples: Sequence[Example] = ()  # Included in the prompt without a clip.


@dataclass(frozen=True)
class CaptionResult:
    caption: str
    reference_indices: list[int]  # The candidates that were included with their own clip.


def _iterate_chunks[T](items: Sequence[T], label: str) -> Iterator[Sequence[T]]:
    with make_progress_bar(label, len(items)) as progress_bar:
        for chunk in batched(items, CHUNK_SIZE):
            yield chunk
            progress_bar.update(len(chunk))


class ReleasedCaptioner:
    """The base model and the tokenizer are searched for under `root`, then beside `checkpoint`."""

    def __init__(
        self,
        checkpoint: Path,
        root: DataRoot | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.base_directory = discovery.find_base_directory(checkpoint, root)
        self.base_files = discovery.list_weight_files(self.base_directory)
        self.tokenizer_file = discovery.find_captioner_tokenizer(checkpoint, root)
        self.device, self.precision = get_device(), resolve_precision(precision)
        self.batch_size = batch_size or choose_batch_size(cpu=16, gpu=128)

    @cached_property
    def identity(self) -> list[str]:
        """Everything that a caption depends on, apart from the request and the code."""
        config_file = self.base_directory / "config.json"
        files = [self.checkpoint, config_file, *self.base_files, self.tokenizer_file]
        hashes = [storage.hash_contents([path]) for path in files]
        return [*hashes, self.precision, self.device.type]

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(discovery.read_tokenizer(self.tokenizer_file))

    @cached_property
    def network(self) -> Otter:
        base = Weights({}, str(self.base_directory))
        for path in self.base_files:
            base.tensors |= read_tensors(path)
        config, dtype = (
            read_json(self.base_directory / "config.json"),
            getattr(torch, self.precision),
        )
        network = load_otter(config, base, Weights.read(self.checkpoint), self.device, dtype)
        token_count = self.prompter.tokenizer.get_vocab_size()
        if token_count > network.wte.num_embeddings:
            raise InputError(
                f"{self.tokenizer_file} is not the tokenizer of {self.checkpoint}: it has "
                f"{token_count:,} tokens for {network.wte.num_embeddings:,} embeddings. "
                "Use that of EleutherAI/gpt-neox-20b."
            )
        return network

    def encode_clips(self, clips: Sequence[Clip]) -> LatentStore:
        latents = LatentStore(lambda: self.network, self.identity)
        latents.add(clips)
        return latents

    def find_unreadable_clips(self, clips: Sequence[Clip]) -> dict[Clip, str]:
        """Return each unreadable clip's error message. The other clips are encoded and cached."""
        errors: dict[Clip, str] = {}
        for chunk in _iterate_chunks(clips, "Reading clips"):
            errors |= self.encode_clips(chunk).errors
        return errors

    def generate_captions(
        self, requests: Sequence[CaptionRequest], shots: int
    ) -> list[CaptionResult]:
        """Return each request's caption, given its first `shots` readable candidates."""
        chunks = _iterate_chunks(requests, "Captioning")
        return [result for chunk in chunks for result in self._caption_chunk(chunk, shots)]

    def _caption_chunk(self, requests: Sequence[CaptionRequest], shots: int) -> list[CaptionResult]:
        latents = self.encode_clips([request.clip for request in requests])
        for request in requests:
            if message := latents.errors.get(request.clip):
                raise InputError(f"The clip {request.name!r} cannot be read. {message}")
        reference_indices = select_readable_references(requests, shots, latents)

        item_keys, inputs = [], {}
        for request, indices in zip(requests, reference_indices, strict=True):
            examples, clips = build_prompt_inputs(request, indices, shots)
            prompt = self.prompter.build_prompt(examples, request.instruction)
            digest = storage.hash_values(prompt, [latents.keys[clip] for clip in clips])
            item_keys.append(f"{len(prompt):06} {digest}")  # Sorted keys minimize padding.
            inputs[item_keys[-1]] = request.name, prompt, [latents.tensors[clip] for clip in clips]

        def generate_missing(keys: list[str]) -> Iterator[dict[str, str]]:
            def caption_batch(batch: slice) -> dict[str, str]:
                captions = self._caption_prompts([inputs[key] for key in keys[batch]])
                return dict(zip(keys[batch], captions, strict=True))

            return map_batches(caption_batch, len(keys), self.batch_size)

        cache_key = cache_keys.make_key(__name__, self.identity)
        captions = cache.get_or_compute_many("captions", cache_key, item_keys, generate_missing)
        return list(map(CaptionResult, captions, reference_indices))

    def _caption_prompts(
        self, inputs: list[tuple[str, list[int], list[torch.Tensor]]]
    ) -> list[str]:
        """Each input is a request's name, its prompt, and the latents of the prompt's clips."""
        prompter = self.prompter
        max_length = self.network.max_positions - prompter.search_config.max_length
        for name, prompt, _ in inputs:
            if len(prompt) > max_length:
                raise InputError(
                    f"The prompt for {name!r} has {len(prompt):,} tokens, and the limit is "
                    f"{max_length:,}. Use fewer references, or shorter ones."
                )
        _, prompts, clip_latents = zip(*inputs, strict=True)
        latents = list(map(torch.stack, clip_latents))
        results = self.network.generate_beams(
            prompts, latents, prompter.image_token, prompter.search_config
        )
        return [prompter.decode_caption(beams[0].tokens) for beams in results]


def select_readable_references(
    requests: Sequence[CaptionRequest], shots: int, latents: LatentStore
) -> list[list[int]]:
    """Return the indices of each request's first readable candidates. Later ones are not opened."""

    def select_candidates(request: CaptionRequest) -> dict[int, Clip]:
        clips = enumerate(reference.clip for reference in request.candidates)
        usable = ((index, clip) for index, clip in clips if clip and clip not in latents.errors)
        return dict(islice(usable, shots))

    while True:  # Only decoding reveals a damaged clip, which the next candidate then replaces.
        selections = list(map(select_candidates, requests))
        new_clips = [clip for clips in selections for clip in clips.values() if clip not in latents]
        if not new_clips:
            return list(map(list, selections))
        latents.add(new_clips)


def build_prompt_inputs(
    request: CaptionRequest, reference_indices: list[int], shots: int
) -> tuple[list[Example], list[Clip]]:
    """Return a prompt's examples and clips. The request's own clip comes last.

    Too few readable references are repeated in order, where the authors repeat them at random. With
    none, the first `shots` texts are paired with the request's own clip, as in the authors' code.
    """
    references = [request.candidates[index] for index in islice(cycle(reference_indices), shots)]
    if not references:
        references = [Reference(request.clip, other.text) for other in request.candidates[:shots]]
    examples = [reference.text for reference in references]
    clips = [reference.clip for reference in references if reference.clip]
    return [*request.text_only_examples, *examples], [*clips, request.clip]
