"""Downloads from a loopback server, which also implements the Hugging Face Hub's routes."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

import egokit
from egokit.api.data import check_data, list_data
from egokit.benchmarks.paper import OWNER_READERS, READERS
from egokit.datasets import downloads
from egokit.datasets.manifests import get_download_hint, load_manifests
from egokit.utils.errors import InputError

COMMIT = "c" * 40
LARGE_FILE = bytes(range(256)) * 2048
HTML_PAGE = b"\n<!DOCTYPE html><html>Quota exceeded</html>"


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


def make_archive(name):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        member = tarfile.TarInfo(name)
        member.size = 4
        tar.addfile(member, io.BytesIO(b"rows"))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request for a file first consumes one of `server.faults`."""

    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        if self.path.startswith("/api/"):
            siblings = [
                {"rfilename": n, "lfs": {"sha256": hash_bytes(c)}} for n, c in server.files.items()
            ]
            return self.send(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.send(401, b"Access is restricted")
        content, fault = server.files[name], server.faults.pop(0) if server.faults else None
        etag = f'"{hash_bytes(content)}"'
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.headers.get("If-Range", etag) != etag or not server.supports_ranges:
            offset = 0
        server.requests.append((name, offset))
        if isinstance(fault, int):
            return self.send(fault, b"", {"Retry-After": "7"} if fault == 429 else {})
        limit = {"truncate": 3 * downloads.CHUNK_BYTES, "disconnect": 0}.get(fault)
        return self.send(206 if offset else 200, content[offset:], {"ETag": etag}, limit)

    def send(self, status, body, headers=(), limit=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:limit])

    def log_message(self, *_): ...


@pytest.fixture
def origin(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {"a.csv": b"id\n1\n", "rows.tar.gz": make_archive("inner/v.npy")}
    server.requests, server.faults, server.sleeps = [], [], []
    server.token, server.supports_ranges = None, True
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr("time.sleep", server.sleeps.append)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield server
    server.shutdown()
    server.server_close()


def write_manifest(directory, files):
    manifest = {"title": "Toy", "source": "a test", "licence": "MIT", "files": files}
    (directory / "toy.yaml").write_text(yaml.safe_dump(manifest))
    return str(directory / "toy.yaml"), directory / "data"


def list_urls(server, with_hashes=True):
    return [
        {"name": n, "url": f"{server.url}/{n}", "sha256": hash_bytes(c) if with_hashes else None}
        for n, c in server.files.items()
    ]


def test_fetch_verifies_unpacks_and_downloads_once(origin, tmp_path):
    name, data = write_manifest(tmp_path, list_urls(origin))
    for _ in range(2):
        egokit.fetch_data(name, data)
    assert origin.requests == [("a.csv", 0), ("rows.tar.gz", 0)]
    assert (data / "toy/rows/inner/v.npy").read_bytes() == b"rows"
    assert check_data(name, data).state.tolist() == ["verified"] * 2
    (data / "toy/a.csv").write_text("edited")
    assert check_data(name, data).state[0].startswith("changed")


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_fetch_retries_and_resumes_a_truncated_transfer(origin, tmp_path, supports_ranges):
    origin.files, origin.supports_ranges = {"large.bin": LARGE_FILE}, supports_ranges
    origin.faults = ["truncate", 503, "truncate"]
    name, data = write_manifest(tmp_path, list_urls(origin, with_hashes=False))
    egokit.fetch_data(name, data)
    assert (data / "toy/large.bin").read_bytes() == LARGE_FILE
    assert (origin.requests[-1][1] > len(LARGE_FILE) / 2) == supports_ranges


@pytest.mark.parametrize("has_changed", [False, True])
def test_second_fetch_resumes_only_an_unchanged_file(origin, tmp_path, has_changed):
    origin.files, origin.faults = {"large.bin": LARGE_FILE}, ["truncate", *["disconnect"] * 5]
    name, data = write_manifest(tmp_path, list_urls(origin, with_hashes=False))
    with pytest.raises(InputError, match="Run the same command again"):
        egokit.fetch_data(name, data)
    assert not check_data(name, data).ok[0]
    origin.files["large.bin"] = LARGE_FILE[::-1] if has_changed else LARGE_FILE
    egokit.fetch_data(name, data)
    assert (data / "toy/large.bin").read_bytes() == origin.files["large.bin"]
    assert (origin.requests[-1][1] == 0) == has_changed


def test_fetch_honours_retry_after(origin, tmp_path):
    origin.faults = [429, 429]
    name, data = write_manifest(tmp_path, list_urls(origin))
    egokit.fetch_data(name, data)
    assert origin.sleeps == [7, 7] and check_data(name, data).ok.all()


@pytest.mark.parametrize(
    ("content", "with_hashes", "message"),
    [(b"other", True, "has SHA-256"), (HTML_PAGE, False, "is an HTML page")],
)
def test_fetch_rejects_wrong_content(origin, tmp_path, content, with_hashes, message):
    name, data = write_manifest(tmp_path, list_urls(origin, with_hashes))
    original, origin.files["a.csv"] = origin.files["a.csv"], content
    with pytest.raises(InputError, match=message):
        egokit.fetch_data(name, data)
    assert check_data(name, data).ok.tolist() == [False, True]
    origin.files["a.csv"] = original
    egokit.fetch_data(name, data)
    assert check_data(name, data).ok.all()


def test_check_rejects_a_manually_saved_html_page(tmp_path):
    name, _ = write_manifest(tmp_path, [{"name": "a.json", "manual": "Sign the form."}])
    (tmp_path / "a.json").write_bytes(HTML_PAGE)
    assert "HTML page" in check_data(name, tmp_path).query("not ok").state[0]


def test_gated_repository_error_explains_the_login(origin, tmp_path, monkeypatch):
    origin.token = "test-token"
    name, data = write_manifest(
        tmp_path, [{"name": "a.csv", "repo": "us/repo", "repo_type": "model"}]
    )
    with pytest.raises(InputError, match=r"terms at https://huggingface.co/us/repo.*HF_TOKEN"):
        egokit.fetch_data(name, data)
    monkeypatch.setenv("HF_TOKEN", origin.token)
    egokit.fetch_data(name, data)
    assert check_data(name, data).ok.all()


def test_unpack_rejects_a_member_outside_its_directory(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/x.tar.gz").write_bytes(make_archive("../escaped"))
    with pytest.raises(InputError, match="Cannot unpack"):
        downloads.unpack(tmp_path / "in/x.tar.gz")
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "x.tar.gz"]


def test_fetch_downloads_hub_files_and_reports_manual_ones(origin, tmp_path):
    files = [
        {"name": "manual.json", "manual": "Sign the form."},
        {"name": "a.csv", "repo": "us/repo"},
        {"name": "everything", "repo": "us/repo", "whole_repo": True},
        {"name": "a.csv", "folder": "copy", "repo": "us/repo", "revision": COMMIT},
    ]
    name, data = write_manifest(tmp_path, files)
    with pytest.raises(InputError, match="Sign the form"):
        egokit.fetch_data(name, data)
    assert (data / "toy/everything/rows/inner/v.npy").exists() and (
        data / "toy/copy/a.csv"
    ).exists()
    receipt = json.loads((data / "toy/a.csv.receipt.json").read_text())
    assert COMMIT in receipt["source"] and receipt["sha256"] == hash_bytes(origin.files["a.csv"])
    (data / "manual.json").write_text("{}")
    assert check_data(name, data).state.tolist()[1:] == ["verified"] * 3


@pytest.mark.slow
def test_annotations_only_option_skips_features(cli, origin, tmp_path):
    table, archive = list_urls(origin)
    name, data = write_manifest(tmp_path, [table, archive | {"content": "features"}])
    cli("data", "fetch", name, "--data", data, "--annotations-only")
    assert origin.requests == [("a.csv", 0)]
    assert "verified" in cli("data", "check", name, "--data", data, "--annotations-only").stdout
    assert "not ready" in cli("data", "check", name, "--data", data, fails=True)


def test_annotations_only_selects_no_features_of_any_benchmark():
    for name in READERS:
        paths = [file.path for _, file in downloads.list_files(name, annotations_only=True)]
        assert READERS[name].filename in paths and not any("feature" in path for path in paths)
    with pytest.raises(InputError, match="Omit --annotations-only"):
        downloads.list_files("retriever", annotations_only=True)


def test_manifests_cover_every_benchmark_and_give_each_file_one_source(tmp_path):
    manifests = load_manifests()
    assert all(manifests[name].items for name in READERS)
    for manifest in manifests.values():
        assert all(sum(map(bool, (f.url, f.repo, f.manual))) == 1 for f in manifest.files)
    for name, reader in OWNER_READERS.items():
        assert reader.filename in get_download_hint(READERS[name].filename, tmp_path)
        assert get_download_hint(reader.filename, tmp_path)
    assert set(list_data(tmp_path).name) == set(manifests)


@pytest.mark.parametrize(
    ("name", "directory"),
    [
        ("ek100_annotations", "ek100"),
        ("taxonomy", "taxonomy"),
        ("youcook2_annotations", "youcook2"),
    ],
)
def test_pinned_hashes_match_the_real_files(shared, name, directory):
    assert set(check_data(name, shared / directory).state) == {"verified"}
