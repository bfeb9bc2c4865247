"""Label and pair 1 million ego captions against 5 million exo captions, in one scenario.

    python speed/mining.py

The captions are generated: Zipf-distributed words of a taxonomy of Ego4D's size, in templates.
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from job import sample_zipf

from egokit.retrieval.actions import Taxonomy
from egokit.retrieval.pairing import mine_pairs

EGO = ["#C C {0} the {2}", "#C C {0} the {2} with a {3}", "#C C {0} a {2} from the {3} to the {4}"]
EXO = [
    "{0} the {2} in the {3}",
    "{0} the {2} and {1} it",
    "{0} some {2}, then {1} the {3} on a {4}",
]
rng = np.random.default_rng(0)
letters = str.maketrans("0123456789", "bcdfghjklm")
verbs = np.array([f"vo{n}a".translate(letters) for n in range(118)], object)
nouns = np.array([f"no{n}a".translate(letters) for n in range(582)], object)


def generate_captions(templates: list[str], count: int) -> pd.DataFrame:
    blocks = []
    for _ in range(count // 100_000):
        words = [
            vocabulary[sample_zipf(rng, len(vocabulary), 100_000)]
            for vocabulary in [verbs] * 2 + [nouns] * 3
        ]
        rows = enumerate(zip(*words, strict=True))
        blocks.append(pd.DataFrame({"text": [templates[n % 3].format(*row) for n, row in rows]}))
    return pd.concat(blocks, ignore_index=True)


with tempfile.TemporaryDirectory() as directory:
    for name, words in (("verbs", verbs), ("nouns", nouns)):
        pd.DataFrame({"label": words, "group": words}).to_csv(Path(directory, name), index=False)
    taxonomy = Taxonomy(Path(directory, "verbs"), Path(directory, "nouns"))
ego, exo = generate_captions(EGO, 1_000_000), generate_captions(EXO, 5_000_000)
start = time.perf_counter()
ego, exo = taxonomy.label(ego), taxonomy.label(exo)
labelled = time.perf_counter()
pairs = mine_pairs(ego, exo)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(
    f"Labelling took {labelled - start:.0f} s, and pairing {time.perf_counter() - labelled:.0f} s."
)
print(f"{len(pairs):,} pairs, with a peak memory of {peak:.1f} GB.")
