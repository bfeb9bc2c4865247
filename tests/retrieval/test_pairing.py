import numpy as np
import pandas as pd
import pytest

from egokit.lessons.quality import read_ek100_narrations, score_label_extraction
from egokit.retrieval.actions import Taxonomy
from egokit.retrieval.pairing import mine_pairs


def generate_clips(rng, count, max_classes):
    def sample_sets(classes):
        return [
            tuple(sorted(rng.permutation(classes)[: rng.integers(max_classes)].tolist()))
            for _ in range(count)
        ]

    return pd.DataFrame(
        {
            "verbs": sample_sets(7),
            "nouns": sample_sets(12),
            "scenario": rng.choice(["a", "A", "b"], count),
        }
    )


@pytest.mark.parametrize(
    ("max_classes", "k", "by_scenario"), [(4, 3, True), (4, 500, False), (10, 5, True)]
)
def test_mine_pairs_matches_exhaustive_search(max_classes, k, by_scenario):
    rng = np.random.default_rng(max_classes)
    ego, exo = generate_clips(rng, 80, max_classes), generate_clips(rng, 300, max_classes)
    pairs = mine_pairs(ego, exo, k, by_scenario)
    assert pairs.ego.is_monotonic_increasing and not pairs.duplicated(["ego", "exo"]).any()
    for index, clip in enumerate(ego.itertuples()):
        ranks = {}
        for other in exo.itertuples():
            verbs, nouns = set(clip.verbs) & set(other.verbs), set(clip.nouns) & set(other.nouns)
            if (
                verbs
                and nouns
                and (clip.scenario.lower() == other.scenario.lower() or not by_scenario)
            ):
                ranks[other.Index] = (-len(verbs) - len(nouns), len(other.verbs + other.nouns))
        partners = pairs[pairs.ego == index]
        assert [ranks[partner] for partner in partners.exo] == sorted(ranks.values())[:k]
        assert partners.shared.tolist() == [-ranks[partner][0] for partner in partners.exo]


@pytest.mark.parametrize(
    ("text", "verbs", "nouns"),
    [
        ("#C C peels the potatoes with knives", "peel", "knife potato"),
        ("so now we 're going to water the plant", "water", "plant"),
        ("pour water and oil the hot pan", "oil pour", "pan water"),
        ("add chopped onions, salt and pepper", "add", "onion pepper salt"),
        ("", "", ""),
    ],
)
def test_default_taxonomy_uses_lemmas(text, verbs, nouns):
    taxonomy = Taxonomy()
    classes = taxonomy.classify_text(text)
    assert sorted(taxonomy.verb_names[n] for n in classes[0]) == verbs.split()
    assert sorted(taxonomy.noun_names[n] for n in classes[1]) == nouns.split()


def test_taxonomy_merges_synonyms_and_phrases(tmp_path):
    (tmp_path / "v.csv").write_text("label,group\nwash,\"['rinse']\"\nturn,turn\nstart,turn on\n")
    (tmp_path / "n.csv").write_text("id,key,instances\n4,board,board:chopping\n9,tap,faucet\n")
    taxonomy = Taxonomy(tmp_path / "v.csv", tmp_path / "n.csv")
    assert taxonomy.classify_text("Rinses the chopping boards") == ((0,), (4,))
    assert taxonomy.classify_text("turn the faucet on") == ((2,), (9,))


def test_extraction_matches_ek100_labels(shared):
    taxonomy = Taxonomy(
        *(shared / f"ek100/EPIC_100_{name}_classes.csv" for name in ("verb", "noun"))
    )
    quality = score_label_extraction(read_ek100_narrations(shared / "ek100"), taxonomy)
    assert quality.F1["verbs"] > 0.85 and quality.F1["nouns"] > 0.95
