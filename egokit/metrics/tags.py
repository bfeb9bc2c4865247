"""Text in a caption that is not part of it: narration tags, and a chat model's markup."""

import re

NARRATION_TAG = re.compile(r"#(?:c\s+c|c|o|unsure|summary)\b", re.IGNORECASE)
REASONING_TAG = "(?:think|thinking|thought|reasoning)"
# A chat template may open the block, and a length limit may truncate it before it closes.
REASONING = re.compile(rf"\A.*</{REASONING_TAG}>|<{REASONING_TAG}>.*\Z", re.IGNORECASE | re.DOTALL)
# Everything up to the last marker of the model's turn, in the common chat templates.
PROMPT = re.compile(
    r"""\A.*(?:
        (?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)\s*(?:assistant|model)\b
      | <[|\uff5c][Aa]ssistant[|\uff5c]> | \[/INST\] | \#\#\#\ (?:Response|Assistant):
      | (?:\b(?:ASSISTANT|Assistant|GPT)|^assistant):
      | assistant\n\n | ^(?:assistant|model)\n
    ) | \A\s*Question:.*\bAnswer:""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[(?:CLS|SEP|PAD|BOS|EOS)\]|(?i:</?(?:answer|s|bos|sos|eos"
    r"|pad|start|end|image|video|extra_id_\d+|(?:start|end)_of_\w+)>)"
)
MARKUP_CHARACTER = re.compile(r"[<\[:\n]")


def strip_tags(text: str) -> str:
    """Remove Ego4D's narration tags, such as `#C C` and `#unsure`."""
    return " ".join(NARRATION_TAG.sub(" ", text).split())


def strip_markup(text: str) -> str:
    """Remove an echoed prompt, a `<think>` block, and special tokens such as `</s>`."""
    if not MARKUP_CHARACTER.search(text):
        return text
    return SPECIAL_TOKEN.sub(" ", REASONING.sub(" ", PROMPT.sub(" ", text)))
