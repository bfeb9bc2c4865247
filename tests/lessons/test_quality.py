import pytest

from egokit.lessons import quality
from egokit.retrieval import refine


@pytest.mark.slow
def test_score_refinement_gives_full_f1_to_the_ground_truth(shared, monkeypatch):
    monkeypatch.setattr(refine, "generate_responses", lambda _, task, texts: ["stir"] * len(texts))
    steps, lines = quality.refine_youcook2_steps(shared, "model", video_count=4)
    assert steps.video_id.nunique() == 4
    assert set(steps.refined) == set(lines.refined) == {"stir"}

    results = quality.score_refinement(steps.assign(refined=steps.text))
    results = results.set_index(["text", "metric"])
    assert results.value["refined"][["verb F1", "noun F1"]].tolist() == [1, 1]
    raw = results.loc["raw"]
    assert ((raw.ci_low < raw.value) & (raw.value < raw.ci_high)).all()
    assert (raw.value < results.value["refined"]).all()
