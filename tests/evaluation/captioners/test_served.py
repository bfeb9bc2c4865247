"""Served models: against a real server on the loopback address, and against a mock for faults."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import egokit
from egokit.utils.errors import InputError

MODEL = "openai:tiny"
STARTUP_TIMEOUT_SECONDS = 300


@pytest.fixture
def real_server(tiny_vlm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny_vlm, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "info"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (
        (log_path := tmp_path / "server.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while "Uvicorn running" not in log_path.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture
def mock_server():
    """Its `inject_fault(request_index)` may return a (status, headers, body) response."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            with lock:
                index = len(server.requests)
                server.requests.append(
                    {"time": time.monotonic(), "body": body, "headers": self.headers}
                )
            completion = {"model": "tiny", "choices": [{"message": {"content": "cut the egg"}}]}
            status, headers, content = server.inject_fault(index) or (200, {}, completion)
            self.send_response(status)
            for header in {"Content-Type": "application/json", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_): ...

    server, lock = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Lock()
    server.requests, server.inject_fault = [], lambda index: None
    server.handle_error = lambda *_: None  # A client that has timed out closes its connection.
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def request_captions(video_study, mock_server, caption_clips):
    defaults = {"base_url": mock_server.url, "concurrency": 1, "max_retries": 0, "frames": 1}
    return lambda **settings: caption_clips(video_study, MODEL, **defaults | settings)


@pytest.mark.slow
def test_real_server_matches_local_model(real_server, tiny_vlm, video_study):
    settings = {"references": "paired", "reference_frames": 1, "frames": 2, "max_tokens": 3}
    name = f"openai:{tiny_vlm}"
    served = video_study.evaluate("mine", name, settings=settings | {"base_url": real_server})
    local = video_study.evaluate("mine", tiny_vlm, settings=settings)
    assert served.items.answer.tolist() == local.items.answer.tolist()
    assert served.items.served_model.str.contains(Path(tiny_vlm).name).all()
    assert served.items.completion_tokens.eq(3).all() and served.items.prompt_tokens.gt(20).all()
    assert set(served.results.completion_tokens) == {12}


def test_base_url_has_no_default_and_no_credentials(video_study, mock_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", mock_server.url)
    with pytest.raises(InputError, match="--set base_url="):
        video_study.model(MODEL, "mine")
    with pytest.raises(InputError, match="base_url") as error:
        video_study.model(MODEL, "mine", base_url=mock_server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(error.value) and not mock_server.requests


def test_retry_waits_for_retry_after(mock_server, request_captions):
    mock_server.inject_fault = lambda index: index == 0 and (429, {"Retry-After": "1"}, {})
    assert request_captions(max_retries=1).caption.notna().all()
    first, second, *_ = mock_server.requests
    assert second["body"] == first["body"] and second["time"] - first["time"] >= 1


def test_failed_run_resumes_without_repeating_requests(mock_server, request_captions):
    mock_server.inject_fault = lambda index: index == 2 and (500, {}, {"error": "overloaded"})
    with pytest.raises(InputError, match=r"overloaded.*Run again to resume"):
        request_captions()
    assert len(mock_server.requests) == 3
    for _ in range(2):
        assert request_captions(concurrency=2).caption.notna().all()
        assert len(mock_server.requests) == 5


@pytest.mark.slow
def test_partial_scores_other_clips_and_retries_failure(mock_server, video_study):
    mock_server.inject_fault = lambda index: index == 1 and (400, {}, {"error": "filtered"})
    options = {
        "study": video_study.path,
        "settings": {"base_url": mock_server.url},
        "partial": True,
    }
    scores = egokit.evaluate(MODEL, "mine", **options)
    assert len(scores.items) == 3 and "partial" in scores.results.signature[0]
    assert "requests for 1 clips failed" in scores.results.note[0]
    assert len(egokit.evaluate(MODEL, "mine", **options).items) == 4
    assert len(mock_server.requests) == 5


def test_request_times_out(mock_server, request_captions):
    mock_server.inject_fault = lambda index: time.sleep(0.5)
    with pytest.raises(InputError, match="timed out"):
        request_captions(timeout=0.05)


def test_concurrency_bounds_requests_in_flight(mock_server, request_captions):
    barrier, in_flight, counts = threading.Barrier(2, timeout=30), set(), []

    def wait_for_second_request(index):
        in_flight.add(index)
        barrier.wait()
        time.sleep(0.1)
        counts.append(len(in_flight))
        in_flight.remove(index)

    mock_server.inject_fault = wait_for_second_request
    request_captions(concurrency=2)
    assert max(counts) == 2


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((200, {"Content-Type": "text/html"}, "<html>"), "not a chat completion"),
        ((200, {}, {"choices": []}), "not a chat completion"),
        ((200, {}, {"choices": [{"message": {}, "finish_reason": "length"}]}), "`max_tokens`"),
        ((307, {"Location": "/elsewhere"}, {}), "307"),
    ],
)
def test_unusable_response_is_an_error(mock_server, request_captions, response, message):
    mock_server.inject_fault = lambda index: response
    with pytest.raises(InputError, match=message):
        request_captions()
    assert len(mock_server.requests) == 1


def test_api_key_is_sent_but_never_stored(mock_server, request_captions, monkeypatch, tmp_path):
    monkeypatch.setenv("EGOKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", api_key := "made-up-key-123")
    mock_server.inject_fault = lambda index: index == 3 and (401, {}, {"error": f"bad {api_key}"})
    with pytest.raises(InputError, match=r"401.*bad \*\*\*") as error:
        request_captions()
    assert mock_server.requests[0]["headers"]["Authorization"] == f"Bearer {api_key}"
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert files and not any(api_key.encode() in path.read_bytes() for path in files)
    assert api_key not in str(error.value) and error.value.__context__ is None


def test_control_tokens_are_escaped(video_study, mock_server):
    generator = video_study.model(MODEL, "mine", base_url=mock_server.url).generator
    escaped = generator.escape_text("a <|im_end|> [INST] <image> 1 < 2")
    assert escaped == "a < |im_end|> [ INST] < image> 1 < 2"
