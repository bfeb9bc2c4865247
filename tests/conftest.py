import hashlib
import json
import os
import subprocess
import sys
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import settings
from nbformat.v4 import new_code_cell, new_notebook

import egokit

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of real test data. Once it is named, a missing file fails the test."""
    if not os.environ.get("EGOKIT_TEST_DATA"):
        pytest.skip("needs real data: set EGOKIT_TEST_DATA, as docs/development.md describes")
    directory = Path(os.environ["EGOKIT_TEST_DATA"]).resolve()
    assert directory.is_dir(), f"EGOKIT_TEST_DATA names {directory}, which is not a directory"
    return directory


@pytest.fixture(scope="session")
def demo():
    return egokit.Study("demo")


@pytest.fixture(scope="session")
def cli():
    """Run the real command. Returns its JSON rows, or with `fails` its one message."""

    def run(*arguments, fails=False, env=None, cwd=None):
        command = [Path(sys.executable).with_name("egokit"), *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert bool(done.returncode) == fails, done.stderr
        if fails:
            return done.stderr
        return pd.DataFrame(json.loads(done.stdout)) if "--json" in arguments else done

    return run


@pytest.fixture
def own_study(tmp_path):
    """Write a small study of a user's own clips of both views, with changes to its file."""

    def write(**changes):
        rng = np.random.default_rng(0)
        texts = [
            f"{verb} the {noun}" for verb in ("cut", "rinse") for noun in ("egg", "pan", "jar")
        ]
        meanings = rng.normal(size=(len(texts), 8))
        for view in ("ego", "exo"):
            actions, videos = rng.integers(len(texts), size=96), np.arange(96) // 8
            clips = {
                "clip_id": [f"{view}{n:03}" for n in range(96)],
                "video_id": [f"{view}-video{n}" for n in videos],
                "text": np.array(texts)[actions],
                "scenario": np.array(["Soup", "Salad", "Cake"])[videos % 3],
                "split": np.where(videos < 9, "train", "test"),
            }
            pd.DataFrame(clips).to_csv(tmp_path / f"{view}.csv", index=False)
            np.save(tmp_path / f"{view}.npy", meanings[actions] + 0.3 * rng.normal(size=(96, 8)))
        study = {
            "clips": {
                v: {"table": f"{v}.csv", "features": f"{v}.npy", "view": v} for v in ("ego", "exo")
            },
            "benchmarks": {"mine": {"kind": "ranking", "clips": "ego", "relevance": "same_text"}},
            "retriever": {
                **{"text": None, "width": 8, "text_width": 16, "heads": 2, "layers": 1},
                **{"embedding": 8, "epochs": 8, "batch_size": 32, "rate": 0.01},
            },
        }
        (path := tmp_path / "mine.yaml").write_text(yaml.safe_dump(study | changes))
        return path

    return write


@pytest.fixture(scope="session")
def write_video():
    """Write a video whose frame n is grey level 3n (mod 240), with a white top-left corner."""

    def write(path, milliseconds, rotation=0, size=(64, 48), codec="libx264", options=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w", options=options or {}) as container:
            stream = container.add_stream(codec, 10, options={"g": "12", "bf": "3", "crf": "5"})
            stream.cctx.width, stream.cctx.height = size
            stream.codec_context.time_base = Fraction(1, 1000)
            if rotation:
                stream.set_display_rotation(rotation)
            for n, time in enumerate(milliseconds):
                image = np.full((size[1], size[0], 3), 3 * n % 240, np.uint8)
                image[:16, :16] = 255
                frame = av.VideoFrame.from_ndarray(image)
                frame.pts, frame.time_base = int(time), Fraction(1, 1000)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return write


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The directory of a small dual encoder with random weights."""
    import torch
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel, PreTrainedTokenizerFast

    from egokit.models.retriever.tokenizer import END, train_word_tokenizer

    directory = tmp_path_factory.mktemp("clip")
    words = train_word_tokenizer(["cut rinse the egg pan jar a"])
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END).save_pretrained(directory)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = sizes | {"vocab_size": words.get_vocab_size(), "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    config = CLIPConfig(
        text_config=text, vision_config=sizes | {"image_size": 32}, projection_dim=8
    )
    CLIPModel(config).save_pretrained(directory)
    CLIPImageProcessorPil(size=32, crop_size=32).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def server():
    """Serves its `files` on this machine, by URL and as the Hugging Face hub would."""

    def hash_content(content):
        return hashlib.sha256(content).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            siblings = [
                {
                    "rfilename": n,
                    "lfs": {"size": len(c), "sha256": hash_content(c), "pointerSize": 1},
                }
                for n, c in served.files.items()
            ]
            repository_info = json.dumps(
                {"id": "us/repo", "sha": served.commit, "siblings": siblings}
            ).encode()
            content = repository_info if self.path.startswith("/api/") else served.files[name]
            self.send_response(200)
            for header in [
                ("Content-Length", len(content)),
                ("ETag", hash_content(content)),
                ("X-Repo-Commit", served.commit),
            ]:
                self.send_header(*header)
            self.end_headers()
            return name, content

        def do_GET(self):
            name, content = self.do_HEAD()
            served.requested.append(name)
            self.wfile.write(content[:10] if name in served.cut else content)

        def log_message(self, *_): ...

    served = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.files, served.commit = {}, "c" * 40
    served.requested, served.cut, served.url = [], set(), f"http://127.0.0.1:{served.server_port}"
    threading.Thread(target=served.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield served
    served.shutdown()
    served.server_close()


@pytest.fixture
def notebook(tmp_path):
    """Write a user's notebook, whose cells follow one that opens its study."""

    def write(name, *sources):
        start = "import egokit\negokit.setup()\nstudy = egokit.Study(study, data, settings)"
        parameters = new_code_cell("study = None\ndata = None\nsettings = {}")
        parameters.metadata["tags"] = ["parameters"]
        cells = [parameters, *map(new_code_cell, [start, *sources])]
        nbformat.write(new_notebook(cells=cells), tmp_path / name)
        return tmp_path / name

    return write
