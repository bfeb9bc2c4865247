"""The commands for a user's own videos."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import egokit
from egokit.cli.options import Columns, Json, parse_assignments, parse_settings
from egokit.cli.results import print_rows
from egokit.utils.errors import InputError
from egokit.utils.precision import Precision

app = Typer()

Encoder = Annotated[
    str | None,
    Option(help="A Hugging Face encoder, or one of the authors' two. Default: SigLIP base."),
]
QueryEncoder = Annotated[
    str | None,
    Option(
        help="For a library of the authors' features: the video's encoder. Default: their ego one."
    ),
]
Checkpoints = Annotated[
    Path | None,
    Option("--data", help="Where the authors' checkpoints are. Default: $EGOKIT_DATA, or ./data."),
]
Clips = Annotated[Path | None, Option(help="A clip table of these videos.")]
FrameRate = Annotated[
    float | None, Option(help="The frame rate of directories of numbered frames.")
]
PrecisionOption = Annotated[Precision | None, Option(help="Default: $EGOKIT_PRECISION, or auto.")]
Start = Annotated[float, Option(min=0, help="Seconds into the video.")]
End = Annotated[float | None, Option(min=0, help="Default: the video's end.")]


@app.command()
def extract(
    videos: Annotated[Path, Argument(help="A video, or a directory that is searched recursively.")],
    out: Annotated[Path, Option(help="The directory for the features.")],
    model: Encoder = None,
    clips: Clips = None,
    columns: Columns = None,
    data: Checkpoints = None,
    frames_per_second: FrameRate = None,
    precision: PrecisionOption = None,
) -> None:
    """Extract features from videos, one row per second. Run it again to resume."""
    from egokit.utils import distributed

    features = egokit.extract(
        videos,
        out,
        model,
        clips,
        parse_assignments(columns, "--column"),
        data,
        frames_per_second=frames_per_second,
        precision=precision,
    )
    if distributed.is_first_process():
        print(features.path)


@app.command()
def index(
    folder: Annotated[Path, Argument(help="Videos, with SRT or WebVTT files beside them.")],
    out: Annotated[Path, Option(help="The directory for the library.")],
    model: Encoder = None,
    clips: Clips = None,
    refine: Annotated[
        str | None, Option(help="An instruction model to rewrite the speech.")
    ] = None,
    transcribe: Annotated[
        str | None, Option(help="A Whisper model, for videos that have no subtitles.")
    ] = None,
    columns: Columns = None,
    retriever: Annotated[
        str | None, Option(help="With the authors' encoder: a checkpoint of their retriever.")
    ] = None,
    data: Checkpoints = None,
    frames_per_second: FrameRate = None,
    precision: PrecisionOption = None,
) -> None:
    """Add how-to videos to a searchable library. Run it again after changing the directory."""
    library = egokit.index(
        folder,
        out,
        model,
        clips,
        refine,
        transcribe,
        parse_assignments(columns, "--column"),
        retriever,
        data,
        frames_per_second=frames_per_second,
        precision=precision,
    )
    indexed_clips = library.index.clips
    print(f"{out}: {len(indexed_clips):,} clips from {indexed_clips.video_id.nunique():,} videos")


@app.command()
def search(
    query: Annotated[str, Argument(help="Text, or the path of a video.")],
    index: Annotated[Path, Option(help="A library from `egokit index`.")],
    k: Annotated[int, Option("-k", min=1, help="Number of clips.")] = 5,
    start: Start = 0,
    end: End = None,
    encoder: QueryEncoder = None,
    data: Checkpoints = None,
    as_json: Json = False,
) -> None:
    """Find the library's clips that best match a text or a video."""
    from egokit.reporting.display import Table

    hits = egokit.search(query, index, k, start, end, encoder, data)
    print_rows(hits, lambda rows: Table("", rows.astype({"score": float}).round(3)), as_json)


@app.command()
def caption(
    video: Path,
    index: Annotated[Path | None, Option(help="A library to take references from.")] = None,
    model: Annotated[
        str | None,
        Option(help="A vision-language model, openai:NAME, the authors' captioner, or yours."),
    ] = None,
    k: Annotated[
        int | None,
        Option("-k", min=0, max=64, help="Number of references. Default: 4, or the checkpoint's."),
    ] = None,
    start: Start = 0,
    end: End = None,
    window: Annotated[
        float | None, Option(min=1, help="Seconds per caption. Default: 8, if over 30 s.")
    ] = None,
    out: Annotated[Path | None, Option(help="A new .srt or .json file.")] = None,
    encoder: QueryEncoder = None,
    data: Checkpoints = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="KEY=VALUE: a setting of the model. Repeatable.")
    ] = None,
    no_filter: Annotated[
        bool, Option("--no-filter", help="Show the model every reference, related or not.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Caption a video, and show the references that were used or set aside."""
    from egokit.api.captioning import format_captions
    from egokit.io.subtitles import format_srt
    from egokit.reporting.results import to_records
    from egokit.utils import storage

    if out and (out.exists() or out.suffix.lower() not in (".srt", ".json")):
        raise InputError(f"--out needs a .srt or .json file that does not exist yet, not {out}.")
    captions = egokit.caption(
        video,
        index,
        model,
        k,
        start,
        end,
        window,
        encoder,
        data,
        settings=parse_settings(settings),
        filter_references=not no_filter,
    )
    rows = json.dumps(to_records(captions), indent=1)
    if out:
        storage.write_text(out, format_srt(captions) if out.suffix.lower() == ".srt" else rows)
    print(rows if as_json else format_captions(captions))
