"""Tables of captions, choices and ranked lists give the correct column or a resolvable error."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egokit.benchmarks import declared
from egokit.benchmarks.captioning import Captioning
from egokit.utils.errors import InputError

TRUTHS = ["cut the egg", "rinse a pan", "open the jar, slowly", "stir the soup"]
PREDICTIONS = ["cuts an egg", "washes the pan", "opens it, I think", "stirs"]
IDS = ["v_3", "v_1", "v_4", "v_2"]
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "a.tsv": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "records.json": lambda table, path: table.to_json(path, orient="records", indent=1),
    "a.parquet": lambda table, path: table.to_parquet(path, index=False),
    "lists.json": lambda table, path: path.write_text(json.dumps(table.to_dict("list"))),
    "wrapped.json": lambda table, path: path.write_text(
        json.dumps({"model": "m", "results": table.to_dict("records")})
    ),
    "keyed.json": lambda table, path: table.set_index(table.columns[0]).to_json(
        path, orient="index"
    ),
    "pandas.json": lambda table, path: table.set_index(table.columns[0]).to_json(path),
}


def make_benchmark(ids=IDS):
    items = {"clip_id": ids, "video_id": ids, "references": [(text,) for text in TRUTHS]}
    return Captioning(name="toy", items=pd.DataFrame(items))


def write_file(directory, name, content):
    (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory / name


def assert_correct(read, expected, columns, may_be_ambiguous):
    """Only an ambiguous file may raise an error, which `columns` must then resolve."""
    try:
        assert read({}) == expected
    except InputError as error:
        assert may_be_ambiguous and "--column" in str(error)
    assert read(columns) == expected


@settings(max_examples=100)
@given(
    st.sampled_from([IDS, ["2", "0", "3", "1"]]),
    st.sampled_from(["clip_id", "id", "video", "doc_id", "name"]),
    st.sampled_from(["prediction", "caption", "output", "pred_caption", "response"]),
    st.sampled_from([None, "caption", "text", "gt", "output", "target"]),
    st.sets(st.sampled_from(["prompt", "id", "row", "seconds", "draft"])),
    st.permutations(range(4)),
    st.sampled_from(list(WRITERS)),
)
def test_caption_columns_are_correct_or_ambiguous(
    tmp_path_factory, ids, id_name, name, truth_name, extras, order, filename
):
    table = pd.DataFrame({id_name: ids, **({truth_name: TRUTHS} if truth_name else {})})
    table = table.assign(**{name: PREDICTIONS}).iloc[order]
    extra_columns = {"prompt": "Say what happens", "id": range(4), "row": range(4), "seconds": 1.5}
    extra_columns["draft"] = [f"a first try {n}" for n in range(4)]
    table = table.assign(**{extra: extra_columns[extra] for extra in sorted(extras - {id_name})})
    WRITERS[filename](table, path := tmp_path_factory.mktemp("captions") / filename)
    named = {
        "id": "key" if filename in ("keyed.json", "pandas.json") else id_name,
        "prediction": name,
    }
    has_known_names = id_name in ("clip_id", "id", "video") and name in (
        "prediction",
        "caption",
        "output",
    )
    may_be_ambiguous = (
        not has_known_names or truth_name not in (None, "gt") or bool(extras - {"seconds"})
    )
    assert_correct(
        lambda columns: make_benchmark(ids).read(path, columns=columns)[1],
        PREDICTIONS,
        named,
        may_be_ambiguous,
    )


@settings(max_examples=50)
@given(
    st.sampled_from(["image_id", "id", "file"]),
    st.sampled_from(["reference", "caption", "target"]),
    st.sampled_from([None, "pred", "text", "generated"]),
    st.booleans(),
    st.permutations(range(4)),
    st.sampled_from([filename for filename in WRITERS if filename != "pandas.json"]),
)
def test_ground_truth_columns_are_correct_or_ambiguous(
    tmp_path_factory, id_name, name, other, as_lists, order, filename
):
    texts = [[text, "it's done"] for text in TRUTHS]
    table = pd.DataFrame(
        {id_name: IDS, **({other: PREDICTIONS} if other else {}), name: texts}
    ).iloc[order]
    if not as_lists and filename != "keyed.json":
        table = table.explode(name)
    WRITERS[filename](table, path := tmp_path_factory.mktemp("references") / filename)

    def read(columns):
        items = Captioning.from_references([path], columns=columns).items
        return dict(zip(items.clip_id, map(list, items.references), strict=True))

    named = {"reference_id": "key" if filename == "keyed.json" else id_name, "reference": name}
    may_be_ambiguous = id_name == "file" or name == "target" or other in ("text", "generated")
    assert_correct(read, dict(zip(IDS, texts, strict=True)), named, may_be_ambiguous)


@settings(max_examples=50)
@given(
    st.sampled_from(["question_id", "id", "qid"]),
    st.sampled_from(["choice", "pred", "answer", "response"]),
    st.sampled_from([None, "answer", "label", "choice"]),
    st.sampled_from([int, "ABCDE".__getitem__, lambda n: f"({'abcde'[n]})"]),
    st.booleans(),
    st.sampled_from(list(WRITERS)),
)
def test_choice_columns_are_correct_or_ambiguous(
    demo, tmp_path_factory, id_name, name, truth_name, format_choice, numbered, filename
):
    benchmark, rng = demo.benchmark("egomcq"), np.random.default_rng(0)
    choices = rng.integers(5, size=len(benchmark)).tolist()
    table = pd.DataFrame({id_name: benchmark.queries.question_id})
    if truth_name:
        table[truth_name] = benchmark.queries.answer
    table = table.assign(**{name: [format_choice(n) for n in choices]}).sample(
        frac=1, random_state=rng
    )
    if numbered and id_name != "id":
        table["id"] = range(len(table))
    WRITERS[filename](table, path := tmp_path_factory.mktemp("choices") / filename)

    def read(columns):
        return (
            benchmark.get_option_scores(benchmark.read(path, columns=columns)[1]).argmax(1).tolist()
        )

    named = {
        "id": "key" if filename in ("keyed.json", "pandas.json") else id_name,
        "prediction": name,
    }
    may_be_ambiguous = id_name == "qid" or name == "response" or truth_name == "choice" or numbered
    assert_correct(read, choices, named, may_be_ambiguous)


PAIRS = sorted(zip(IDS, PREDICTIONS, strict=True))
DOCUMENTED_LAYOUTS = {
    "tabs.txt": "".join(f"{name}\t{text}\n" for name, text in PAIRS),
    "tabs.tsv": "".join(f"{name}\t{text}\n" for name, text in PAIRS),
    "quoted.txt": "".join(f'"{name}"\t"{text}"\r' for name, text in PAIRS),
    "header.txt": "id\tcaption\n" + "".join(f"{name}\t{text}\n" for name, text in PAIRS),
    "spaces.txt": "".join(f"{name} {text}\n" for name, text in PAIRS),
    "colons.txt": "".join(f"{name}: {text}\n" for name, text in PAIRS),
    "headless.csv": "".join(f'{name},"{text}"\n' for name, text in PAIRS),
    "records.txt": "".join(json.dumps({"id": n, "pred": text}) + "\n" for n, text in PAIRS),
    "one_each.jsonl": "".join(json.dumps({name: text}) + "\n" for name, text in PAIRS),
    "pairs.json": PAIRS,
    "nested.json": {"predictions": {name: [{"caption": text}] for name, text in PAIRS}},
    "printed.csv": "id,pred\n" + "".join(f'{name},"{[text]}"\n' for name, text in PAIRS),
    "beside.json": [
        {"id": name, "caption": text, "label": truth, "model": "My Model", "file": f"{name}.mp4"}
        for name, text, truth in zip(IDS, PREDICTIONS, TRUTHS, strict=True)
    ],
}


@pytest.mark.parametrize("name", DOCUMENTED_LAYOUTS)
def test_read_aligns_documented_layouts_by_id(tmp_path, name):
    assert (
        make_benchmark().read(write_file(tmp_path, name, DOCUMENTED_LAYOUTS[name]))[1]
        == PREDICTIONS
    )


def make_records(**columns):
    return pd.DataFrame(columns).to_dict("records")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([[text, name] for name, text in PAIRS], "No column is known to hold ids"),
        ([["beam_1", name, text] for name, text in PAIRS], "No column is known to hold ids"),
        (
            make_records(id=IDS, caption=TRUTHS, mine=PREDICTIONS),
            "'caption' holds the ground truth",
        ),
        (
            make_records(id=IDS, prediction=TRUTHS, mine=PREDICTIONS),
            "'prediction' holds the ground truth",
        ),
        (
            make_records(id=IDS, caption=[*TRUTHS[:3], "other"], mine=PREDICTIONS),
            "be in 'caption', 'mine'",
        ),
        (make_records(id=IDS, pred=TRUTHS[::-1], pred_2=PREDICTIONS), "be in 'pred', 'pred_2'"),
        (make_records(id=range(4), name=IDS, caption=PREDICTIONS), "ids could be in 'id', 'name'"),
        (
            make_records(
                doc=[{"uid": n} for n in IDS], target=TRUTHS, resps=[[[t]] for t in PREDICTIONS]
            ),
            "No column is known to hold ids.*No column is known to hold the predictions",
        ),
    ],
)
def test_suggested_columns_give_correct_captions(tmp_path, suggested_options, content, cause):
    path = write_file(tmp_path, "p.json", content)
    columns = dict(suggested_options(lambda: make_benchmark().read(path), cause))
    assert make_benchmark().read(path, columns=columns)[1] == PREDICTIONS


def test_rows_without_ids_need_confirmation(tmp_path, suggested_options):
    path = write_file(tmp_path, "p.json", make_records(caption=PREDICTIONS, seconds=[1] * 4))
    in_order = suggested_options(lambda: make_benchmark().read(path), "If the rows are in order")[0]
    assert make_benchmark().read(path, columns=dict([in_order]))[1] == PREDICTIONS
    lines = [f"{text} ({name})" for name, text in PAIRS]
    path = write_file(tmp_path, "p.txt", "\n".join(lines))
    columns = dict(suggested_options(lambda: make_benchmark().read(path), "ids inside its lines"))
    assert make_benchmark().read(path, columns=columns)[1] == lines


def read_references(path, columns=None):
    items = Captioning.from_references([path], columns=columns).items
    return dict(zip(items.clip_id, items.references, strict=True))


def test_leading_number_is_ambiguous_id(tmp_path, suggested_options):
    path = write_file(tmp_path, "r.txt", "3 eggs are cut\n2 pans are rinsed\n")
    as_ids, as_words = suggested_options(lambda: read_references(path), "may start with an id")
    assert read_references(path, dict([as_ids])) == {
        "3": ("eggs are cut",),
        "2": ("pans are rinsed",),
    }
    assert read_references(path, dict([as_words]))["1"] == ("3 eggs are cut",)


def test_ground_truth_reads_wildcards_and_list_literals(tmp_path):
    expected = {"a": ("cut it", "it's cut"), "b": ("rinse it",)}
    path = write_file(tmp_path, "r.csv", "id,caption_1,caption_2\na,cut it,it's cut\nb,rinse it,\n")
    assert read_references(path, {"reference": "caption_*"}) == expected
    printed = [str(np.array(texts)) for texts in expected.values()]
    pd.DataFrame({"id": list(expected), "gt": printed}).to_csv(path)
    assert read_references(path) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "r.csv",
            "id,gt\na,cut it | slice it\n",
            "several ground-truth captions in.*a row of its own",
        ),
        ("r.csv", "id,gt\na,\"[{'raw': 'cut it'}]\"\n", "several ground-truth captions in"),
        ("r.json", {"a": ["cut", "the", "red", "onion"]}, "lists of single words"),
        ("r.json", {"a": {"sentences": ["cut it"]}}, "Captions are read from .* COCO"),
        ("r.xlsx", "PK", "workbook. Save its sheet as CSV"),
        ("r.pkl", "", "Save it as JSON"),
    ],
)
def test_unreadable_ground_truth_error_names_formats(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_references(write_file(tmp_path, name, content))


def test_unknown_role_or_column_raises(tmp_path):
    path = write_file(tmp_path, "p.json", make_records(id=IDS, mine=PREDICTIONS))
    with pytest.raises(InputError, match="Did you mean 'prediction'"):
        make_benchmark().read(path, columns={"predicton": "mine"})
    with pytest.raises(InputError, match="no column 'yours'"):
        make_benchmark().read(path, columns={"prediction": "yours"})


def test_choices_that_may_count_from_one_raise(demo, tmp_path):
    benchmark = demo.benchmark("egomcq")

    def read(choices):
        cells = benchmark.read(write_file(tmp_path, "c.json", list(choices)))[1]
        return benchmark.get_option_scores(cells).argmax(1).tolist()

    choices = [n % 5 for n in range(len(benchmark))]
    with pytest.raises(InputError, match="If yours count from 1, subtract 1"):
        read(n + 1 for n in choices)
    assert read(choices) == choices
    with pytest.raises(InputError, match=r"from 0 or from 1\. Give them as letters"):
        read(n % 4 + 1 for n in choices)
    assert read(f"<think>A?</think>{'ABCD'[n % 4]}. it" for n in choices) == [
        n % 4 for n in choices
    ]
    with pytest.raises(InputError, match="has the choice 'A man cuts it'"):
        read("A man cuts it" for _ in choices)


def build_ranking():
    clips = pd.DataFrame({"clip_id": IDS, "video_id": IDS, "view": "ego", "text": TRUTHS})
    return declared.build_paired_ranking(clips, name="toy")


@given(
    st.permutations(range(8)), st.sampled_from(["v2t", "t2v"]), st.sampled_from(list(WRITERS)[:6])
)
def test_ranked_lists_read_in_any_order_and_format(tmp_path_factory, order, direction, filename):
    ranked = [(name, other, n + 1) for name in IDS for n, other in enumerate(IDS[:2])]
    table = pd.DataFrame(ranked, columns=["query", "candidate", "rank"]).assign(task=direction)
    WRITERS[filename](table.iloc[order], path := tmp_path_factory.mktemp("ranks") / filename)
    items = build_ranking().score_file(path).items
    assert items["rank"].tolist() == [1, 2, 3.5, 3.5] and set(items.subset) == {direction}


def test_rank_table_with_gaps_raises(tmp_path):
    table = "query_id,candidate_id,rank\n" + "".join(f"{n},{n},{n[-1]}\n" for n in IDS)
    with pytest.raises(InputError, match="has a gap in its ranks"):
        build_ranking().score_file(write_file(tmp_path, "r.csv", table))


def test_partial_lists_keep_every_candidate(tmp_path):
    path = write_file(tmp_path, "r.json", {"v_3": ["v_1", "v_3"], "v_4": ["v_4"]})
    with pytest.raises(InputError, match="--partial"):
        build_ranking().score_file(path)
    scores = build_ranking().score_file(path, partial=True)
    assert scores.items["rank"].tolist() == [2, 1] and "partial:2/4" in scores.results.signature[0]


@pytest.mark.parametrize(
    ("true", "predicted"),
    [("caption", "pred_caption"), ("gold", "caption"), ("human", "model_text"), ("text", "hyp")],
)
def test_suggested_columns_do_not_swap_roles(tmp_path, true, predicted):
    truths, predictions = ["cut the egg", "rinse a pan"], ["cut an egg", "dry the pan"]
    table = pd.DataFrame({"clip_id": ["a", "b"], predicted: predictions, true: truths})
    table.to_csv(path := tmp_path / "both.csv", index=False)
    with pytest.raises(InputError) as error:
        Captioning.from_references([path])
    assert str(error.value).endswith(f"--column reference={true}")
    benchmark = Captioning.from_references([path], columns={"reference": true})
    assert benchmark.read(path, columns={"prediction": predicted})[1] == predictions
