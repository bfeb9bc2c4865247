"""Resumable downloads of a manifest's files, with verification and unpacking."""

import json
import re
import shutil
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import requests
from urllib3.util import Retry

from egokit.datasets.manifests import File, get_download_hint, load_manifests, resolve_manifests
from egokit.io.data_root import DataRoot
from egokit.io.text import check_version, read_json
from egokit.utils import storage
from egokit.utils.errors import InputError, MissingDataError, log
from egokit.utils.progress import make_progress_bar

RECEIPT_VERSION, RECEIPT_SUFFIX = 1, ".receipt.json"
MAX_RETRIES, BACKOFF_SECONDS, TIMEOUT_SECONDS = 5, 1, 60
CHUNK_BYTES = 1 << 16
HTML_START = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)*<(!doctype html|html|head)", re.I | re.S
)

type Headers = Mapping[str, str]


def _get_receipt_path(path: Path) -> Path:
    return path.with_name(path.name + RECEIPT_SUFFIX)


def _is_html_error_page(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix not in (".html", ".md") and bool(HTML_START.match(file.read(1024)))


def _get_response(url: str, headers: Headers) -> requests.Response:
    """Send a GET request. Connection errors, 429 and 5xx are retried, honouring `Retry-After`."""
    statuses = [408, 429, 500, 502, 503, 504]
    retry = Retry(MAX_RETRIES, backoff_factor=BACKOFF_SECONDS, status_forcelist=statuses)
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    return response


def _resume_transfer(url: str, headers: Headers, partial_path: Path, has_hash: bool) -> None:
    """Append the remaining bytes of `url` to `partial_path`. Restart if it may differ."""
    etag_path = partial_path.with_suffix(".etag")
    etag = etag_path.read_text() if etag_path.exists() else ""
    headers = {**headers, "Accept-Encoding": "identity"}
    # Requesting the last byte again keeps the range satisfiable if the file is complete.
    offset = partial_path.stat().st_size - 1
    if offset > 0 and (etag or has_hash):
        headers |= {"Range": f"bytes={offset}-"} | ({"If-Range": etag} if etag else {})
    with _get_response(url, headers) as response, partial_path.open("r+b") as file:
        offset = offset if response.status_code == 206 else 0
        etag_path.write_text(response.headers.get("ETag", ""))
        file.truncate(file.seek(offset))
        size = offset + int(response.headers.get("Content-Length", 0))
        with make_progress_bar(url.rpartition("/")[2], size, offset) as bar:
            for chunk in response.iter_content(CHUNK_BYTES):
                bar.update(file.write(chunk))
    etag_path.unlink()


def _download_url(url: str, path: Path, sha256: str | None, headers: Headers) -> None:
    """Download `url` to `path` and write its receipt. A partial download is kept for resuming."""
    if path.exists() and _get_receipt_path(path).exists():
        return
    partial_path = path.with_name(f".partial-{storage.hash_values(url)}{path.suffix}")
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path.touch()
    stall_count = 0  # Transfers that added no bytes.
    while True:
        previous_size = partial_path.stat().st_size
        try:
            _resume_transfer(url, headers, partial_path, bool(sha256))
            break
        except (requests.exceptions.ChunkedEncodingError, requests.ConnectionError) as error:
            stall_count += partial_path.stat().st_size <= previous_size
            if stall_count >= MAX_RETRIES or error.request:  # A failed request was retried already.
                raise
            time.sleep(BACKOFF_SECONDS * 2**stall_count)
    actual = storage.hash_file(partial_path)
    problem = "is an HTML page, not the file" if _is_html_error_page(partial_path) else ""
    if sha256 not in (None, actual):
        problem = problem or f"has SHA-256 {actual}, not {sha256}"
    if problem:
        partial_path.unlink()
        raise InputError(f"{url} {problem}. Fetch it again later.")
    receipt = {"version": RECEIPT_VERSION, "source": url, "sha256": actual}
    storage.write_text(_get_receipt_path(path), json.dumps(receipt, indent=1))
    partial_path.replace(path)


def _download_from_hub(file: File, directory: Path) -> None:
    """Use the Hub's HTTP API, since `hf_hub_download` discards a partial file when it stops."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers

    repo, headers = str(file.repo), build_hf_headers()
    url = f"{constants.ENDPOINT}/api/{file.repo_type}s/{repo}/revision/{file.revision or 'main'}"
    repo_info = _get_response(f"{url}?blobs=true", headers).json()
    entries = {entry["rfilename"]: entry for entry in repo_info["siblings"]}
    names = [name for name in entries if file.whole_repo or Path(name).name == file.name]
    if not names or any(Path(n).is_absolute() or ".." in Path(n).parts for n in names):
        raise InputError(f"The Hugging Face {file.repo_type} {repo} has no valid {file.name}.")
    staging_directory = directory / f".{file.name}"  # Hidden from readers until it is complete.
    for name in names:
        path = staging_directory / name if file.whole_repo else directory / file.name
        url = f"{constants.ENDPOINT}/{file.repo_path}/resolve/{repo_info['sha']}/{quote(name)}"
        sha256 = file.sha256 or (entries[name].get("lfs") or {}).get("sha256")
        _download_url(url, path, sha256, headers)
        unpack(path)
    if file.whole_repo:
        staging_directory.rename(directory / file.name)


def unpack(archive: Path) -> None:
    """Unpack a `.tar.gz` file atomically into a directory of its name, and never outside that."""
    directory = archive.with_name(archive.name.removesuffix(".tar.gz"))

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if member.size > shutil.disk_usage(archive.parent).free:
            raise tarfile.TarError(f"{member.name} is larger than the free space")
        return tarfile.data_filter(member, destination)

    if directory.exists():  # Also true of a file with another suffix.
        return
    try:
        with storage.write_atomically(directory) as temporary_path, tarfile.open(archive) as tar:
            tar.extractall(temporary_path, filter=filter_member)
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"Cannot unpack {archive}: {error}. Delete it and fetch again.") from None


def _fetch_file(file: File, path: Path) -> None:
    log.warning("Fetching %s", file.path)
    try:
        with storage.lock_path(path):
            if file.url:
                _download_url(file.url, path, file.sha256, {})
                unpack(path)
            else:
                _download_from_hub(file, path.parent)
    except OSError as error:  # The base class of the errors of `requests`, too.
        hint = "Run the same command again to resume."
        status = getattr(getattr(error, "response", None), "status_code", None)
        if file.repo and status in (401, 403):
            hint = (
                f"The repository is gated or private. Accept its terms at "
                f"https://huggingface.co/{file.repo_path}, log in with `hf auth login` or set "
                "HF_TOKEN, and run the same command again."
            )
        raise InputError(f"Could not fetch {file.path}: {error}\n{hint}") from error


def list_files(name: str, annotations_only: bool = False) -> list[tuple[str, File]]:
    """Return the files of a dataset and its dependencies, each with the name of its manifest."""
    files = [
        (manifest_name, file)
        for manifest_name, manifest in resolve_manifests(name).items()
        for file in manifest.files
        if file.content == "annotations" or not annotations_only
    ]
    if annotations_only and not files:
        raise InputError(f"{name} has no annotation files. Omit --annotations-only.")
    return files


def fetch(name: str, root: DataRoot, annotations_only: bool = False) -> None:
    """Download the missing files of a dataset. Failures are collected into one error at the end."""
    files, failures = list_files(name, annotations_only), []
    for manifest_name, manifest in resolve_manifests(name).items():
        if manifest_name in dict(files):
            log.warning("%s. Licence: %s", manifest.title, manifest.licence)
        if manifest.also_needs:
            log.warning(manifest.also_needs)
    for manifest_name, file in files:
        if not (file.manual or root.find_all(file.unpacked)):
            try:
                _fetch_file(file, root.path / manifest_name / file.path)
            except InputError as error:
                failures.append(str(error))
    root = DataRoot(root.path)  # A download may be the alternative to a manual file.
    manual_steps = [
        f"{file.path} is not under {root.path}. {file.manual}"
        for _, file in files
        if file.manual and not any(map(root.find_all, [file.unpacked, *file.alternatives]))
    ]
    if failures or manual_steps:
        raise (InputError if failures else MissingDataError)("\n".join(failures + manual_steps))


def _check_file(file: File, root: DataRoot) -> tuple[bool, str]:
    if not root.find_all(file.unpacked):
        if alternative := next(filter(root.find_all, file.alternatives), None):
            return True, f"absent, and replaced by {alternative}"
        hint = file.manual or get_download_hint(file.unpacked, root.path) or "Fetch it."
        return False, f"missing. {hint}"
    path = root.find(file.path if root.find_all(file.path) else file.unpacked)
    if path.is_file() and _is_html_error_page(path):
        return False, f"invalid: {path} is an HTML page. Delete it and fetch again."
    expected = {path: file.sha256} if file.sha256 and path.is_file() else {}
    receipts = path.rglob(f"*{RECEIPT_SUFFIX}") if path.is_dir() else [_get_receipt_path(path)]
    for receipt_path in filter(Path.exists, receipts):
        receipt = read_json(receipt_path)
        check_version(receipt.get("version"), RECEIPT_VERSION, receipt_path)
        expected.setdefault(Path(str(receipt_path).removesuffix(RECEIPT_SUFFIX)), receipt["sha256"])
    for path, sha256 in expected.items():
        if not path.exists() or storage.hash_file(path) != sha256:
            return (
                False,
                f"changed: {path} does not have SHA-256 {sha256}. Delete it and fetch again.",
            )
    return True, "verified" if expected else "present, with no hash to compare"


def check(name: str, root: DataRoot, annotations_only: bool = False) -> pd.DataFrame:
    """Return for each file whether it is present and has its published or recorded hash."""
    rows = [(file.path, *_check_file(file, root)) for _, file in list_files(name, annotations_only)]
    return pd.DataFrame(rows, columns=["file", "ok", "state"])


def list_datasets(root: DataRoot) -> pd.DataFrame:
    """Return every dataset, with its download size and the number of its files under `root`."""
    rows = []
    for name, manifest in load_manifests().items():
        files = [file for _, file in list_files(name)]
        present_count = sum(bool(root.find_all(file.unpacked)) for file in files)
        megabytes = sum(file.megabytes or 0 for file in files)
        prefix = "" if all(file.megabytes for file in files) else "over "
        size = f"{prefix}{megabytes:,.1f} MB" if megabytes else "unknown"
        rows.append((name, f"{present_count}/{len(files)}", size, manifest.title))
    return pd.DataFrame(rows, columns=["name", "on disk", "size", "what"])
