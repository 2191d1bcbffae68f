"""HTTP downloads that retry after a failure and resume from the last byte received."""

import logging
import re
import time
from http import HTTPStatus
from pathlib import Path

import requests
from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from wikikg_scale.storage.checksums import compute_sha256
from wikikg_scale.storage.disk import PARTIAL_PREFIX, commit_path, remove_path

log = logging.getLogger("wikikg_scale")

TIMEOUT_SECONDS = 30
RETRY_DELAYS = (1, 2, 4, 8)
"""The delay in seconds before each retry. The sequence restarts whenever an attempt makes progress."""
MAX_RETRY_AFTER_SECONDS = 600
"""If a Retry-After header asks for a longer delay, the download fails instead of waiting."""
CHUNK_BYTES = 1 << 16
RETRYABLE_STATUS_CODES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))


def download_file(url: str, target: Path, sha256: str | None) -> None:
    """Download `url` to `target`, which is created only when complete. The caller must be its only writer.

    Raises:
        OSError: The download failed. The partial file is kept, so that the next call resumes it.
        ValueError: The file's digest differs from `sha256`.
    """
    partial = target.with_name(f"{PARTIAL_PREFIX}{target.name}")
    version_path = partial.with_name(f"{partial.name}.edition")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    _fetch_with_retries(url, partial, version_path, sha256)
    remove_path(version_path)
    if sha256 and (actual_sha256 := compute_sha256(partial)) != sha256:
        remove_path(partial)
        raise ValueError(f"{url} has SHA256 {actual_sha256}; expected {sha256}.")
    commit_path(partial, target)


def _fetch_with_retries(url: str, partial: Path, version_path: Path, sha256: str | None) -> None:
    failure_count = 0
    max_size = partial.stat().st_size
    while True:
        try:
            if _fetch_remainder(url, partial, version_path) or (sha256 and compute_sha256(partial) == sha256):
                return
            raise requests.ConnectionError(
                f"The response from {url} ended at byte {partial.stat().st_size:,}, and the server does not confirm "
                "that this is the file's length."
            )
        except requests.RequestException as error:
            if partial.stat().st_size > max_size:
                max_size = partial.stat().st_size
                failure_count = 0
            is_permanent = error.response is not None and error.response.status_code not in RETRYABLE_STATUS_CODES
            if is_permanent or failure_count == len(RETRY_DELAYS):
                raise
            delay = max(RETRY_DELAYS[failure_count], _parse_retry_after(error.response))
            if delay > MAX_RETRY_AFTER_SECONDS:
                raise OSError(f"{error}. The server's Retry-After header asks to wait {delay:,.0f} s.") from None
            log.warning("The download failed (%s). Retrying in %.0f s.", type(error).__name__, delay)
            time.sleep(delay)
            failure_count += 1


def _parse_retry_after(response: requests.Response | None) -> float:
    """Return the delay in seconds that `response` asks for, or 0 if it has no valid Retry-After header."""
    try:
        return 0 if response is None else Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0


def _fetch_remainder(url: str, partial: Path, version_path: Path) -> bool:
    """Append the remaining bytes to `partial`, and return whether the response proves that it is complete.

    `version_path` stores the version of the bytes in `partial`, so that two versions of a file are never spliced.
    """
    offset = partial.stat().st_size
    version = version_path.read_text("latin-1") if version_path.exists() else ""
    headers = {"Accept-Encoding": "identity"}  # byte ranges refer to the encoded body
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if _is_strong_etag(version):  # a server must answer a weak one with the whole file
            headers["If-Range"] = version
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        start, file_size = _parse_byte_range(response)
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if file_size == offset:
                return True
        elif response.status_code != HTTPStatus.PARTIAL_CONTENT or not offset:
            response.raise_for_status()
            partial.write_bytes(b"")
            version_path.write_text(_get_version(response, file_size), "latin-1")
            return _append_body(response, partial)
        elif start == offset and version and version in (_get_version(response, x) for x in (file_size, None)):
            return _append_body(response, partial)
    partial.write_bytes(b"")
    return _fetch_remainder(url, partial, version_path)


def _append_body(response: requests.Response, partial: Path) -> bool:
    """Append the body of `response` to `partial`, and return whether that is known to complete the file."""
    _, file_size = _parse_byte_range(response)
    with (
        open(partial, "ab") as file,
        tqdm(initial=file.tell(), total=file_size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
    ):
        for chunk in response.iter_content(CHUNK_BYTES):
            bar.update(file.write(chunk))
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        return partial.stat().st_size == file_size
    # urllib3 detects the truncation of these bodies. Any other ends when the connection closes, for whatever reason.
    return file_size is not None or response.raw.chunked


def _parse_byte_range(response: requests.Response) -> tuple[int, int | None]:
    """Return the offset of the body in the file, and the size of the whole file if the headers state it."""
    if response.status_code == HTTPStatus.OK:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)", response.headers.get("Content-Range", ""))
    start, file_size = match.groups() if match else (None, None)
    return int(start or 0), int(file_size) if file_size else None


def _get_version(response: requests.Response, file_size: int | None) -> str:
    """Return the strong ETag, else the weak validators with `file_size`, else "" if there is no validator."""
    etag, modified = (response.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    if _is_strong_etag(etag):
        return etag
    return f"{file_size}; {etag}; {modified}" if etag or modified else ""


def _is_strong_etag(value: str) -> bool:
    return value.startswith('"') and value.isprintable()
