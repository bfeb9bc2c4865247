"""Rewrites transcripts as short action descriptions, and summarizes sequences of narrations."""

import numpy as np
import pandas as pd

from egokit.retrieval.instruct import Task, generate_responses

CONTEXT_WORDS = 8  # From each neighbouring line: enough to resolve a pronoun.
MAX_WORDS = 400  # Of one line or window. Longer speech describes more than one action.
NO_ACTION = "none"

REFINE = Task(
    "Each message is a line of speech from a how-to video, with its neighbours in brackets. "
    "Rewrite the line as one short command that names the action and its objects. "
    f"If the line describes no action, answer {NO_ACTION}.",
    (
        (
            "[here are my two carrots] so i'm just gonna chop them up real fine [like so]",
            "chop the carrots",
        ),
        ("[hi everyone] this is my mom's favorite dish, so good [let's start]", NO_ACTION),
        (
            "[the pan is hot] okay now in goes the rice and we give it a stir [smells great]",
            "add the rice to the pan and stir",
        ),
        ("[add some salt] you can see it's a really nice color [next the eggs]", NO_ACTION),
    ),
    max_tokens=20,
)
SUMMARISE = Task(
    "Each message lists the actions in a video, in order. Summarise them in one short sentence.",
    (
        (
            "takes a mug; fills the kettle; opens a jar; pours water in the mug; stirs the coffee",
            "The person boils water and makes a mug of coffee.",
        ),
    ),
    max_tokens=40,
)


def _slice_words(text: str, selection: slice) -> str:
    return " ".join(text.split()[selection])


def refine(clips: pd.DataFrame, model: str, mask: pd.Series | None = None) -> pd.DataFrame:
    """Rewrite each clip's transcript as a short description of its action.

    The model also sees the nearest words of the adjacent lines in the same video. Responses are
    cached, so an interrupted call resumes.

    Args:
        clips: A clip table with `video_id` and `transcript`, and optionally `start`.
        model: The name or directory of an instruction-tuned Hugging Face model.
        mask: A boolean Series with the index of `clips`. Other rows serve only as context.

    Returns:
        The clips that describe an action, with the new columns `refined` and `written_by`.

    Raises:
        InputError: If `model` cannot be loaded.
    """
    order = ["video_id", *clips.columns.intersection(["start"])]
    transcribed = clips[clips.transcript.str.strip() != ""]
    lines = transcribed.sort_values(order, kind="stable")
    transcripts = lines.groupby("video_id").transcript
    before, after = transcripts.shift(1, fill_value=""), transcripts.shift(-1, fill_value="")
    texts = [
        f"[{_slice_words(previous, np.s_[-CONTEXT_WORDS:])}] "
        f"{_slice_words(line, np.s_[:MAX_WORDS])} "
        f"[{_slice_words(following, np.s_[:CONTEXT_WORDS])}]"
        for previous, line, following in zip(before, lines.transcript, after, strict=True)
    ]
    inputs = pd.Series(texts, lines.index, dtype=str)
    if mask is not None:
        transcribed, inputs = transcribed[mask[transcribed.index]], inputs[mask[inputs.index]]
    outputs = pd.Series(generate_responses(model, REFINE, inputs.tolist()), inputs.index, dtype=str)
    refined = transcribed.assign(refined=outputs.str.strip(" .\"'"), written_by=model)
    return refined[~refined.refined.str.lower().isin(["", NO_ACTION])]


def long_windows(
    clips: pd.DataFrame, narrations: int = 20, shortest: float = 60, longest: float = 300
) -> pd.DataFrame:
    """Merge consecutive clips of each video into long windows.

    Args:
        clips: A clip table with `video_id`, `start`, `end` and `text`.
        narrations: Number of clips per window.
        shortest: Minimum duration of a window, in seconds.
        longest: Maximum duration of a window, in seconds.

    Returns:
        A clip table with one row per window, whose `text` joins its clips' texts with semicolons.
    """
    ordered = clips.sort_values(["video_id", "start"], kind="stable")
    run = ordered.groupby("video_id").cumcount() // narrations
    aggregations = {
        name: (name, "first") for name in ("view", "scenario", "split") if name in clips
    }
    windows = ordered.groupby(["video_id", run.rename("run")]).agg(
        start=("start", "min"),
        end=("end", "max"),
        text=("text", "; ".join),
        narrations=("text", "size"),
        **aggregations,
    )
    is_in_range = (windows.end - windows.start).between(shortest, longest)
    windows = windows[is_in_range & (windows.narrations == narrations)].reset_index()
    windows.insert(0, "clip_id", windows.video_id + "#" + windows.pop("run").astype(str))
    return windows


def summarise(windows: pd.DataFrame, model: str) -> pd.DataFrame:
    """Replace each window's text with one generated sentence.

    Args:
        windows: The result of `long_windows`.
        model: The name or directory of an instruction-tuned Hugging Face model.

    Returns:
        A copy of `windows` with the new `text`, and `model` in the column `written_by`.

    Raises:
        InputError: If `model` cannot be loaded.
    """
    texts = [_slice_words(text, np.s_[:MAX_WORDS]) for text in windows.text]
    return windows.assign(text=generate_responses(model, SUMMARISE, texts), written_by=model)
