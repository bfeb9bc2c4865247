"""METEOR's WordNet, filtered to the synonyms that a corpus can use.

For every pair of captions, the jar looks up each word's base form and compares all the senses of
every two words. Doing that once for each word of the corpus changes no match.
"""

import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from egokit.metrics import java

# WordNet's rules for a base form, in the order that the jar tries them.
SUFFIX_RULES = (
    "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y es:e es: ed:e ed: ing:e ing: "
    "er: est: er:e est:e"
)
RULES = [rule.split(":") for rule in SUFFIX_RULES.split()]


def _read_entries(name: str) -> Iterator[tuple[str, str]]:
    """Read one of the jar's dictionaries, whose lines alternate between keys and values."""
    with zipfile.ZipFile(java.get_resource_path("meteor/meteor-1.5.jar")) as jar:
        lines = jar.read(f"synonym/english.{name}").decode().splitlines()
    return zip(lines[::2], lines[1::2], strict=True)


def _find_base_form(word: str, senses: Mapping[str, str]) -> str:
    if len(word) > 2 and not word.endswith("ss"):
        for suffix, replacement in RULES:
            if word.endswith(suffix) and (base := word[: -len(suffix)] + replacement) in senses:
                return base
    return word


def write_dictionary(words: Collection[str], directory: Path) -> None:
    """Write a dictionary in which these words are synonyms exactly where they are in the jar's."""
    senses = dict(_read_entries("synsets"))
    irregular = defaultdict(list)
    for base, forms in _read_entries("exceptions"):
        for form in forms.split():
            irregular[form].append(base)
    members = defaultdict(set)
    for word in words:
        for entry in (word, *irregular.get(word, [_find_base_form(word, senses)])):
            for sense in senses.get(entry, "").split():
                members[sense].add(word)
    groups = {frozenset(group) for group in members.values() if len(group) > 1}
    group_indices = defaultdict(list)
    for index, group in enumerate(groups):
        for word in group:
            group_indices[word].append(str(index))
    files = {
        "synsets": "".join(
            f"{word}\n{' '.join(indices)}\n" for word, indices in group_indices.items()
        ),
        # Listing each word as an exception disables the jar's search for a base form.
        "exceptions": f"\n{' '.join(words)}\n",
        "relations": "",
    }
    for name, text in files.items():
        (directory / f"english.{name}").write_text(text, "utf-8")
