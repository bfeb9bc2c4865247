"""A word-level tokenizer for text towers that are trained from scratch."""

from collections import Counter
from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

UNKNOWN, END = "<unknown>", "<end>"


def train_word_tokenizer(texts: Iterable[str], max_words: int = 30_000) -> Tokenizer:
    """Return a deterministic tokenizer of lower-case words, which appends an end token."""
    splitter = pre_tokenizers.Whitespace()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text.lower()))
    words = [UNKNOWN, END, *(word for word, _ in counts.most_common(max_words))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, UNKNOWN))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), splitter
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 1)])
    return tokenizer
