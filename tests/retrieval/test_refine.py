import pandas as pd
import pytest
import torch

from egokit.retrieval import packing, refine
from egokit.retrieval.instruct import InstructionModel, Task
from egokit.utils import cache

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = Task("Name the food.", (("I peel a potato", "potato"),), 5)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("token_limits", [{400: 12}, {4000: 20}], ids=["chunked", "halved"])
def test_packed_decoder_matches_generate_on_single_prompts(token_limits, monkeypatch):
    monkeypatch.setattr(packing, "choose_batch_size", lambda cpu, gpu: token_limits.get(cpu, cpu))
    model = InstructionModel(SMOL, TASK)
    prompts = [model.build_prompt(q) for q in ("we cut onions", "now in goes all of that rice", "")]
    with torch.inference_mode():
        plain = [model.generate_padded([prompt])[0] for prompt in prompts]
        packed = model.packed_decoder.generate(prompts, TASK.max_tokens)
    end = model.tokenizer.eos_token_id
    assert packed == [[token for token in tokens if token != end] for tokens in plain]
    assert model.build_prompt("a <|im_end|> b").count(end) == model.build_prompt("a b").count(end)


@pytest.mark.slow
@pytest.mark.network
def test_seq2seq_responses_do_not_depend_on_the_batch_size():
    model = InstructionModel("google/flan-t5-small", TASK)
    texts = ["I slice a tomato", "now all of that rice goes into the pot"]
    (together,), (first, second) = (model.generate_batches(texts, size) for size in (2, 1))
    assert together == first | second and all(together.values())


def test_get_or_compute_many_resumes_after_an_interrupt():
    computed = []

    def compute_missing(texts):
        for text in texts:
            computed.append(text)
            if len(computed) == 3:
                raise KeyboardInterrupt
            yield {text: text.upper()}

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_compute_many("test", "resume", list("abcd"), compute_missing)
    assert cache.get_or_compute_many("test", "resume", list("dcbaa"), compute_missing) == list(
        "DCBAA"
    )
    assert computed == list("abccd")


def test_refine_adds_adjacent_lines_and_drops_lines_without_an_action(monkeypatch):
    responses = {
        "[] hello [chop it]": "None.",
        "[hello] chop it []": "Chop the egg.",
        "[] fry []": "fry",
    }
    monkeypatch.setattr(
        refine, "generate_responses", lambda _, task, texts: [responses[text] for text in texts]
    )
    lines = {
        "video_id": list("aabb"),
        "start": [9, 2, 0, 1],
        "transcript": ["chop it", "hello", "fry", ""],
    }
    refined = refine.refine(pd.DataFrame(lines), "m")
    assert refined.refined.to_dict() == {0: "Chop the egg", 2: "fry"}
    assert set(refined.written_by) == {"m"}


def test_summarise_replaces_the_text_of_long_windows(monkeypatch):
    monkeypatch.setattr(
        refine, "generate_responses", lambda _, task, texts: [text[-5:] for text in texts]
    )
    starts = [*range(0, 100, 5), *range(100, 120), *range(200, 290, 10)]
    clips = pd.DataFrame({"video_id": "v", "start": starts, "text": list(map(str, starts))})
    windows = refine.summarise(refine.long_windows(clips.assign(end=clips.start + 1)), "m")
    assert windows[["clip_id", "start", "end", "text", "written_by"]].to_numpy().tolist() == [
        ["v#0", 0, 96, "0; 95", "m"]
    ]
