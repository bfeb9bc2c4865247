"""Controls: the pipeline distinguishes informative references from uninformative ones."""

import numpy as np
import pytest
from scipy.special import log_softmax

import egokit
from egokit.benchmarks.scores import ONE_SEED_NOTE
from egokit.datasets import controls
from egokit.metrics.tags import strip_tags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study():
    return egokit.Study(controls.study_file())


def compute_gain(study, control, settings, baseline_settings):
    """The paired difference in CIDEr between two settings of the captioner."""
    scores = study.evaluate(control, "captioner", "variant", settings)
    scores += study.evaluate(control, "captioner", "baseline", baseline_settings)
    return scores.compute_difference(
        (control, "all", "CIDEr"), {"model": "variant"}, {"model": "baseline"}
    )


NONE, RANDOM, RETRIEVED, ORACLE = (
    {"references": source} for source in ("none", "random", "retrieved", "oracle")
)


def test_positive_control_gains_from_retrieved_references(study):
    assert compute_gain(study, "positive_control", ORACLE, RETRIEVED)["ci_low"] > 0
    assert compute_gain(study, "positive_control", RETRIEVED, NONE)["ci_low"] > 0
    assert compute_gain(study, "positive_control", RANDOM, NONE)["ci_low"] <= 0


def test_negative_control_does_not_gain_from_references(study):
    gain = compute_gain(study, "negative_control", RETRIEVED, NONE)
    assert gain["ci_low"] <= 0
    assert gain["ci_high"] < compute_gain(study, "positive_control", RETRIEVED, NONE)["ci_low"]


def test_transcript_references_score_below_clean_text(study):
    speech = {"reference_text": "transcript"}
    assert compute_gain(study, "positive_control", RETRIEVED, speech)["ci_low"] > 0


@pytest.mark.parametrize("ablation", [{"views": "ego"}, {"exo_text": "transcript"}])
def test_retriever_scores_lower_with_one_view_or_transcripts(study, ablation):
    scores = study.evaluate("cross_view_control", "retriever", "default")
    scores += study.evaluate("cross_view_control", "retriever", "ablated", ablation)
    score = ("cross_view_control", "ego2exo", "R@1")
    assert (
        scores.compute_difference(score, {"model": "default"}, {"model": "ablated"})["ci_low"] > 0
    )


@pytest.mark.parametrize("bank", ["ego", "exo"])
def test_oracle_retrieves_same_action_despite_narration_tags(demo, bank):
    benchmark = demo.benchmark("ego4d_cooking")
    copy = demo.model("copy", benchmark, references="oracle", bank=bank, shots=1).load()

    def parse_action(text):
        verb, _, noun = strip_tags(text).split()
        return verb.removesuffix("s"), noun

    retrieved = [
        parse_action(texts[0]) for texts in copy.finder.references(benchmark.clips).texts()
    ]
    assert (np.array([parse_action(text) for text in benchmark.items.text]) == retrieved).all(
        axis=1
    ).mean() > 0.9


def test_perfect_oracle_gets_no_leak_warning(study):
    oracle = study.evaluate("positive_control", "captioner", references="oracle")
    assert oracle.items.answer.equals(oracle.items.truth)
    assert oracle.results.note[0] == (
        f"Oracle references are chosen with the ground-truth caption. {ONE_SEED_NOTE}"
    )
    submitted = study.score("positive_control", oracle.items.answer.tolist(), "mine")
    assert "equal" in submitted.results.note[0]


@pytest.mark.parametrize("shots", [0, 1, 3])
def test_next_token_losses_sum_to_training_loss(study, shots):
    benchmark = study.benchmark("positive_control")
    captioner = study.model("captioner", benchmark, shots=shots).load()
    clips = benchmark.clips.head(3).assign(text=["cut the egg", "cut the zebra egg", "fry it"])
    frames = benchmark.features["ego"].sample(clips, captioner.samples)
    total = 0
    for n in range(3):
        step = egokit.forcing.next_tokens(captioner, frames[[n]], clips.iloc[[n]])
        assert "".join(step.tokens) == f" {clips.text[n]}<eoc>"
        total -= log_softmax(step.logits, 1)[np.arange(len(step.wanted)), step.wanted].sum()
    loss = egokit.forcing.training_loss(captioner, egokit.ClipSet(clips, benchmark.features["ego"]))
    assert total / 12 == pytest.approx(loss, rel=1e-4)


def test_token_outside_output_vocabulary_has_no_loss():
    study = egokit.Study(controls.study_file())
    benchmark = study.benchmark("positive_control")
    captioner = study.model("captioner", benchmark).load()
    captioner.network.restrict_vocabulary(sorted(captioner.network.tokenize(["cut the egg"])[0]))
    clip = benchmark.clips.head(1).assign(text="cut the onion")
    step = egokit.forcing.next_tokens(captioner, benchmark.features["ego"].sample(clip, 1), clip)
    assert step.tokens == [" cut", " the", "<eoc>"]
    total = -log_softmax(step.logits, 1)[range(3), step.wanted].sum()
    loss = egokit.forcing.training_loss(captioner, egokit.ClipSet(clip, benchmark.features["ego"]))
    assert total / 4 == pytest.approx(loss, rel=1e-4)
