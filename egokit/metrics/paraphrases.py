"""METEOR's paraphrase table, filtered to the entries that a corpus can use.

Loading all 5.3 million takes most of METEOR's time and memory. An entry can only match if the
corpus has every bigram of its phrases, so dropping the others changes no statistic.
"""

import gzip
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, feather

from egokit.metrics import java
from egokit.utils import cache, cache_keys


def _build_index(directory: Path) -> None:
    """Store the table as pairs of phrase indices, and each phrase as word indices."""
    lines = csv.read_csv(
        java.get_resource_path("meteor/data/paraphrase-en.gz"),
        csv.ReadOptions(column_names=["line"]),
        csv.ParseOptions(delimiter="\x01", quote_char=False, ignore_empty_lines=False),
        csv.ConvertOptions(column_types={"line": pa.string()}),
    )["line"]
    # An entry is three lines: a probability, which the jar ignores, and two phrases.
    is_phrase = pa.array(np.tile([False, True, True], len(lines) // 3))
    encoded = lines.filter(is_phrase).dictionary_encode()
    phrases = encoded.chunks[-1].dictionary
    pairs = np.concatenate([chunk.indices for chunk in encoded.chunks]).reshape(-1, 2)
    split = pc.split_pattern(phrases, " ")
    words = split.flatten().dictionary_encode()
    np.save(directory / "pairs.npy", np.ascontiguousarray(pairs.T))
    np.save(directory / "words.npy", words.indices)
    np.save(directory / "starts.npy", split.offsets)
    # Words are indexed by first occurrence, so a phrase's highest index is a rare word's.
    np.save(directory / "rarest.npy", np.maximum.reduceat(words.indices, split.offsets[:-1]))
    for name, column in (("phrases", phrases), ("vocabulary", words.dictionary)):
        feather.write_feather(
            pa.table({name: column}), directory / name, "uncompressed", None, 1 << 30
        )


def _encode_bigrams(words: np.ndarray) -> np.ndarray:
    """Return one integer for each word together with its successor."""
    return words.astype(np.int64) << 32 | np.roll(words, -1)


def filter_table(sentences: Sequence[str]) -> bytes:
    """Return the entries that could match in these normalized sentences, in the jar's format."""
    directory = cache.get_or_build("meteor", cache_keys.make_key(__name__), _build_index)
    pairs, words, starts, rarest = (
        np.load(directory / f"{name}.npy", "r") for name in ("pairs", "words", "starts", "rarest")
    )
    phrases, vocabulary = (
        feather.read_table(directory / name, memory_map=True)[0]
        for name in ("phrases", "vocabulary")
    )
    tokens = pc.split_pattern(pa.array(sentences, pa.string()), " ").flatten()
    unknown_index = len(vocabulary)
    corpus = pc.index_in(tokens, vocabulary.combine_chunks()).fill_null(unknown_index).to_numpy()
    present = np.bincount(corpus, minlength=unknown_index + 1) > 0

    usable = present.take(rarest)
    phrase_words = pa.ListArray.from_arrays(starts, words).take(np.flatnonzero(usable))
    word_indices, offsets = phrase_words.values.to_numpy(), phrase_words.offsets.to_numpy()
    has_bigram = pc.is_in(
        _encode_bigrams(word_indices), pa.array(_encode_bigrams(corpus))
    ).to_numpy(False, True)
    has_bigram[offsets[1:] - 1] = True  # A phrase's last word has no successor.
    usable[usable] = np.logical_and.reduceat(present.take(word_indices) & has_bigram, offsets[:-1])
    candidates = np.flatnonzero(usable.take(pairs[0]))
    usable_pairs = pairs[:, candidates[usable[pairs[1, candidates]]]]
    entries = pc.binary_join_element_wise(
        "0", *(phrases.take(column) for column in usable_pairs), "\n"
    )
    return gzip.compress("\n".join(entries.to_pylist()).encode(), compresslevel=0)
