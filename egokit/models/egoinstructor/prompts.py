"""The released captioners' prompt format and decoding rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from egokit.models.generation import BeamSearchConfig

INSTRUCTION = "Describe the main action in the video."
END, IMAGE, ANSWER, PAD = "<|endofchunk|>", "<image>", "<answer>", "<PAD>"
BOS_TOKEN = 0
BANNED_TEXTS = ("User:", "GPT1:", "GFT:", "GPT:")
SPACED_SUFFIXES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class Example:
    """The text of a reference clip, as an instruction and its answer."""

    answer: str
    instruction: str = INSTRUCTION


def _collapse_whitespace(text: str) -> str:
    return re.sub(r"\s{2,}", " ", text).strip()


def _normalize_instruction(text: str) -> str:
    """The authors choose the first letter's case at random. Here it is always upper case."""
    text = text.lower().lstrip(",.!?*#:;~").replace("-", " ").replace("/", " ")
    return _collapse_whitespace(text).capitalize()


def _normalize_answer(text: str) -> str:
    text = _collapse_whitespace(text).lstrip(".")
    return text if text.endswith(".") or not text else f"{text}."


class Prompter:
    """GPT-NeoX's tokenizer, with the four special tokens that the authors add."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.add_special_tokens([END, IMAGE, ANSWER, PAD])
        tokenizer.encode_special_tokens = True  # A reference that spells `<image>` stays text.
        token_ids = tokenizer.get_vocab()
        self.image_token, self.answer_token = token_ids[IMAGE], token_ids[ANSWER]
        # As the authors call `generate`, in transformers 4.40.
        self.search_config = BeamSearchConfig(
            end_token=token_ids[END],
            beam_count=3,
            max_length=64,
            bans_prompt_trigrams=True,
            banned_sequences=[self._encode(text) for text in BANNED_TEXTS],
        )

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _encode_instruction(self, instruction: str) -> list[int]:
        tokens = self._encode(f"User:{_normalize_instruction(instruction)} GPT:")
        return [self.image_token, *tokens, self.answer_token]

    def build_prompt(
        self, examples: Sequence[Example], instruction: str = INSTRUCTION
    ) -> list[int]:
        """Return the tokens of each example's instruction and answer, then of `instruction`."""
        tokens = [BOS_TOKEN]
        for example in examples:
            tokens += self._encode_instruction(example.instruction)
            tokens += self._encode(_normalize_answer(example.answer))
            tokens.append(self.search_config.end_token)
        return tokens + self._encode_instruction(instruction)

    def decode_caption(self, tokens: list[int]) -> str:
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=False)
        for suffix in SPACED_SUFFIXES:
            text = text.replace(suffix, suffix.strip())
        return text.rpartition(ANSWER)[2].partition(END)[0].strip().strip('"')

    def normalize_ground_truth(self, text: str) -> str:
        """Return a ground-truth caption as the authors score it: tokenized and decoded again."""
        return self.decode_caption(self._encode(text))
