"""One-line responses from a Hugging Face instruction model: batched, greedy and resumable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from egokit.retrieval.packing import PackedDecoder
from egokit.utils import cache_keys, hub
from egokit.utils.cache import get_or_compute_many
from egokit.utils.devices import choose_batch_size, map_batches, prepare_for_inference
from egokit.utils.precision import resolve_precision


@dataclass(frozen=True)
class Task:
    """An instruction with few-shot examples, each an input and its response."""

    instruction: str
    examples: tuple[tuple[str, str], ...]
    max_tokens: int


def generate_responses(model: str, task: Task, inputs: Sequence[str]) -> list[str]:
    """Return a response to each input. The model is loaded only if one is not cached."""
    precision = resolve_precision()
    cache_key = cache_keys.make_key(__name__, hub.get_model_identity(model), vars(task), precision)

    def generate_missing(texts: list[str]) -> Iterator[dict[str, str]]:
        batch_size = choose_batch_size(cpu=48, gpu=192)
        return InstructionModel(model, task, precision).generate_batches(texts, batch_size)

    return get_or_compute_many("answers", cache_key, inputs, generate_missing)


class InstructionModel:
    """A language model that is prompted for one task."""

    def __init__(self, name: str, task: Task, precision: str = "float32") -> None:
        self.task, self.tokenizer = task, hub.load_pretrained("AutoTokenizer", name)
        self.is_seq2seq = hub.load_pretrained("AutoConfig", name).is_encoder_decoder
        auto_class = "AutoModelForSeq2SeqLM" if self.is_seq2seq else "AutoModelForCausalLM"
        self.model = prepare_for_inference(hub.load_pretrained(auto_class, name, dtype=precision))

    def build_prompt(self, text: str) -> list[int]:
        text = hub.escape_special_tokens(text, self.tokenizer)
        if not self.tokenizer.chat_template:
            shots = [f"{source}\nAnswer: {target}" for source, target in self.task.examples]
            prompt = "\n\n".join([self.task.instruction, *shots, f"{text}\nAnswer:"])
            return list(self.tokenizer(prompt)["input_ids"])
        contents = [content for example in self.task.examples for content in example] + [text]
        contents[0] = f"{self.task.instruction}\n\n{contents[0]}"
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": content}
            for index, content in enumerate(contents)
        ]
        encoding = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return list(encoding["input_ids"])

    def generate_batches(self, texts: Sequence[str], batch_size: int) -> Iterator[dict[str, str]]:
        config = self.model.config
        has_full_attention = set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        can_pack = has_full_attention and config._attn_implementation == "sdpa"

        def generate_batch(batch: slice) -> dict[str, str]:
            prompts = list(map(self.build_prompt, texts[batch]))
            if can_pack and not self.is_seq2seq:
                tokens = self.packed_decoder.generate(prompts, self.task.max_tokens)
            else:
                tokens = self.generate_padded(prompts)
            responses = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            first_lines = [response.strip().partition("\n")[0] for response in responses]
            return dict(zip(texts[batch], first_lines, strict=True))

        return map_batches(generate_batch, len(texts), batch_size, "Generating")

    def generate_padded(self, prompts: list[list[int]]) -> list[list[int]]:
        """Decode with transformers' `generate`, which supports every architecture."""
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        batch = self.tokenizer.pad(
            {"input_ids": prompts},
            padding_side="right" if self.is_seq2seq else "left",
            return_tensors="pt",
        )
        tokens = self.model.generate(
            **batch.to(self.model.device), max_new_tokens=self.task.max_tokens, do_sample=False
        )
        return list(tokens[:, 0 if self.is_seq2seq else batch.input_ids.shape[1] :].tolist())

    @cached_property
    def packed_decoder(self) -> PackedDecoder:
        """A decoder whose prefix is the instruction and the examples."""
        prompt = self.build_prompt("a")
        pairs = enumerate(zip(prompt, self.build_prompt("1"), strict=False))
        shared_length = next(position for position, (first, second) in pairs if first != second)
        # Without the last shared token, which may merge with the first word of an input.
        return PackedDecoder(self.model, prompt[: shared_length - 1])
