"""Extraction of verb and noun classes from captions, by lemmatisation and word-order rules."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pandas as pd

from egokit.io.tables import read_table, validate_column
from egokit.metrics.tags import NARRATION_TAG

Action = tuple[tuple[int, ...], tuple[int, ...]]  # Sorted verb classes, sorted noun classes.

TOKEN = re.compile(r"'?[^\W\d_]+|\d+|[.,;:!?]")
# The part of speech that a function word predicts: "water" is a verb in "you water".
VERB, NOUN, EITHER, UNCHANGED = range(4)
OBJECT_STARTS = frozenset(
    "a an the my your his her our their its it them this that these those some all any each "
    "both".split()
)
PARTICLES = frozenset("up down out off on in over away back".split())
FUNCTION_WORDS = (
    dict.fromkeys(
        "i you we he she they c x y man woman person then now just so okay ok please go goes going "
        "gonna want wanna will 'll 'm 're 've am can let do not first next ahead still continue "
        "start begin keep try . ; : ! ?".split(),
        VERB,
    )
    | dict.fromkeys(
        [",", "and", "or", "but", "to", "it", "them", "is", "are", "be", "have"], EITHER
    )
    | dict.fromkeys(
        "of with from into onto for at by under inside around through until as about more another "
        "other few little bit piece pieces half one two three four tsp tbsp teaspoon teaspoons "
        "tablespoon tablespoons minute minutes second seconds".split()
        + sorted((OBJECT_STARTS | PARTICLES) - {"it", "them"}),
        NOUN,
    )
    | dict.fromkeys(
        ["'s", "'t", "also", "well", "here", "there", "like", "right", "really"], UNCHANGED
    )
)


@dataclass(frozen=True, slots=True)
class WordAnalysis:
    """A word's lemma as a verb and as a noun, where the dictionary allows it to be one."""

    verb: str | None
    noun: str | None
    adjective: bool
    is_rarely_noun: bool = False


@lru_cache(maxsize=1 << 20)
def analyse_word(word: str) -> WordAnalysis:
    from lemminflect import getAllLemmas  # Slow to import.

    lemmas = getAllLemmas(word)
    verb, noun = (lemmas.get(part_of_speech, [None])[0] for part_of_speech in ("VERB", "NOUN"))
    if not lemmas and word.isalpha() and len(word) > 2:  # Most unknown words name a food.
        noun = word.removesuffix("s") if re.search("[^su]s$", word) else word
    elif not noun and word in (verb, f"{verb}s"):  # The dictionary lacks nouns such as "pan".
        return WordAnalysis(verb, verb, "ADJ" in lemmas, is_rarely_noun=True)
    return WordAnalysis(verb, noun, "ADJ" in lemmas)


def _read_classes(path: Path) -> tuple[dict[tuple[str, ...], int], dict[int, str]]:
    """Return each phrase's class and each class's name, from Ego4D's or EK100's format."""
    table = read_table(path, {"label": ["key", "name"], "group": ["instances", "synonyms"]})
    if "id" in table:
        validate_column(~table.id.str.fullmatch(r"\d{1,9}"), table.id, path, "is not an integer")
    class_ids = [int(n) for n in table.get("id", range(len(table)))]
    names = [label.partition("_(")[0] for label in table.label]
    phrases: dict[tuple[str, ...], int] = {}
    # Names first, so that another class's synonym cannot claim one.
    for groups in (names, table.group):
        for class_id, group in zip(class_ids, groups, strict=True):
            for phrase in re.split("[,;]", group.lower()):
                head, *modifiers = re.sub(r"[\[\]'\"]", "", phrase).split(":")  # "board:chopping"
                if words := re.findall(r"[^\W\d_]+", " ".join([*modifiers, head])):
                    phrases.setdefault(tuple(words), class_id)
    return phrases, dict(zip(class_ids, names, strict=True))


class Taxonomy:
    """Classes from a verb file and a noun file. Without files, each lemma is a separate class."""

    def __init__(self, verbs: Path | None = None, nouns: Path | None = None) -> None:
        self.is_open_vocabulary = verbs is None or nouns is None
        (self.verbs, self.verb_names), (self.nouns, self.noun_names) = (
            ({}, {}) if path is None else _read_classes(path) for path in (verbs, nouns)
        )
        self.compounds = {phrase[0] for phrase in self.nouns if len(phrase) > 1}

    def _register_lemma(self, lemma: str | None, names: dict[int, str]) -> int | None:
        if lemma is None:
            return None
        names[class_id := zlib.crc32(lemma.encode())] = lemma
        return class_id

    def _find_verb_class(self, words: list[str], index: int) -> int | None:
        lemma = analyse_word(words[index]).verb
        if self.is_open_vocabulary:
            return self._register_lemma(lemma, self.verb_names)
        lemma = lemma or words[index]
        # A particle follows its verb or ends the caption: "turn on tap", "turn tap on".
        for particle in (words[index + 1], words[-2]):
            if particle in PARTICLES and (lemma, particle) in self.verbs:
                return self.verbs[lemma, particle]
        return self.verbs.get((lemma,), self.verbs.get((words[index],)))

    def _find_noun_class(self, words: list[str], index: int) -> tuple[int | None, int]:
        """Return the class and the length of the longest noun phrase that starts at `index`."""
        if self.is_open_vocabulary:
            word = analyse_word(words[index])
            is_modifier = word.adjective and words[index + 1] not in FUNCTION_WORDS
            return self._register_lemma(None if is_modifier else word.noun, self.noun_names), 1
        for length in (3, 2, 1) if words[index] in self.compounds else (1,):
            *modifiers, head = words[index : index + length]
            for form in (head, analyse_word(head).noun):
                if (class_id := self.nouns.get((*modifiers, str(form)))) is not None:
                    return class_id, length
        return None, 1

    def classify_text(self, text: str) -> Action:
        words = [*TOKEN.findall(NARRATION_TAG.sub(" ", text).lower()), "."]
        verbs, nouns, expected, index = set(), set(), VERB, 0
        while index < len(words) - 1:
            word, length = words[index], 1
            if (role := FUNCTION_WORDS.get(word)) is not None:
                expected = expected if role == UNCHANGED else role
            else:
                noun, length = self._find_noun_class(words, index)
                analysis = analyse_word(word)
                is_only_verb = (
                    noun is None or (self.is_open_vocabulary and analysis.is_rarely_noun)
                ) and not analysis.adjective
                is_verb = expected == VERB or (
                    expected == EITHER
                    and not word.endswith("ed")
                    and (words[index + 1] in OBJECT_STARTS or is_only_verb)
                )
                if is_verb and (verb := self._find_verb_class(words, index)) is not None:
                    verbs.add(verb)
                    expected, length = NOUN, 1
                elif noun is not None:
                    nouns.add(noun)
                    expected = EITHER
            index += length
        return tuple(sorted(verbs)), tuple(sorted(nouns))

    def label(self, clips: pd.DataFrame) -> pd.DataFrame:
        """Extract the verb and noun classes of each caption.

        Args:
            clips: A table with the column `text`.

        Returns:
            A copy with the sorted class ids in `verbs` and `nouns`, and the name of the first of
            each in `verb` and `noun`.
        """
        text_indices, texts = pd.factorize(clips.text)
        interned: dict[tuple[int, ...], tuple[int, ...]] = {}  # Saves memory.
        verbs, nouns = [], []
        for text in texts:
            verb_classes, noun_classes = self.classify_text(text)
            verbs.append(interned.setdefault(verb_classes, verb_classes))
            nouns.append(interned.setdefault(noun_classes, noun_classes))
        columns = {}
        for part_of_speech, sets, names in (
            ("verb", verbs, self.verb_names),
            ("noun", nouns, self.noun_names),
        ):
            columns[f"{part_of_speech}s"] = pd.Series(sets, dtype=object).to_numpy()[text_indices]
            first_names = [names[classes[0]] if classes else None for classes in sets]
            columns[part_of_speech] = pd.array(first_names, str)[text_indices]
        return clips.assign(**columns)


def compute_label_agreement(
    predicted: Iterable[Iterable[int]], expected: Iterable[Iterable[int]]
) -> dict[str, float]:
    """Return the micro-averaged precision, recall and F1 of each caption's predicted classes."""
    pairs = [(set(a), set(b)) for a, b in zip(predicted, expected, strict=True)]
    correct_count = sum(len(a & b) for a, b in pairs)
    predicted_count, expected_count = sum(len(a) for a, _ in pairs), sum(len(b) for _, b in pairs)
    return {
        "precision": correct_count / max(predicted_count, 1),
        "recall": correct_count / max(expected_count, 1),
        "F1": 2 * correct_count / max(predicted_count + expected_count, 1),
    }
