"""What can be asked of a store: an object's status, a folder's listing, a range of bytes, and changes.

Statuses and listings are remembered until `forget`. A range is read from the remembered version, or not at all.
"""

from __future__ import annotations

import errno
import os
import uuid
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from freezeframe.core.errors import RemoteError
from freezeframe.core.remote import urls
from freezeframe.core.remote.requests import ChangedError, is_s3, request

_REMEMBERED_STATUSES = 200_000
_MOST_BYTES_WITHOUT_RANGES = 8 << 20
# What the libraries for S3, the web, Google Cloud, Azure and the Hugging Face hub call them.
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "Content-MD5", "Last-Modified", "mtime")
_TIME_KEYS = ("LastModified", "mtime", "last_modified")
_NO_VERSION = f"W/{uuid.uuid4().hex}"  # What has none is never taken for what an earlier command read.


class Status(NamedTuple):
    size: int
    version: str  # Its ETag, or whatever else changes with its content.
    modified: int = 0  # In whole seconds, since a listing may be more exact than a single object's answer.
    is_folder: bool = False

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> Status:
        if info["type"] == "directory":
            return _FOLDER
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), _NO_VERSION)
        moment = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
        seconds = moment.timestamp() if isinstance(moment, datetime) else moment
        return cls(int(info["size"]), version, int(seconds) if isinstance(seconds, (int, float)) else 0)


_FOLDER = Status(0, "", is_folder=True)
_statuses: dict[str, Status | None] = {}  # None for what does not exist.
_listings: dict[str, dict[str, Status]] = {}


def forget() -> None:
    """Each command begins with this, so that it sees a store as it is then."""
    _statuses.clear()
    _listings.clear()


def forget_about(url: str) -> None:
    """And about the folders above it, which exist only while they hold something."""
    while url.count("/") >= 2:
        _statuses.pop(url, None)
        _listings.pop(url, None)
        url = url.rpartition("/")[0]


def status(url: str) -> Status:
    """Raises FileNotFoundError if there is neither an object nor a folder."""
    folder, _, name = url.rpartition("/")
    siblings = _listings.get(folder)
    try:
        found = _statuses[url] if siblings is None else siblings.get(name)
    except KeyError:
        if len(_statuses) >= _REMEMBERED_STATUSES:
            _statuses.clear()
        found = _statuses[url] = _ask_status(url)
    if found is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    return found


def _ask_status(url: str) -> Status | None:
    try:
        info = request(url, "read", lambda client: client.info(url))
    except FileNotFoundError:
        return None
    if info["type"] != "directory" and info.get("size") is None:
        raise RemoteError(f"Cannot read {url}: its server does not say how large it is.")
    return Status.of(info)


def listing(url: str) -> Mapping[str, Status]:
    """A folder's objects and folders, by name. It is empty if there is no such folder."""
    if (known := _listings.get(url)) is not None:
        return known
    with suppress(FileNotFoundError):
        if not urls.is_web(url) and status(url).is_folder:
            entries = request(url, "list", lambda client: _named_below(client, url, client.ls(url, detail=True)))
            # A name may be both an object's and a folder's, and sorting lets the folder win.
            _listings[url] = found = dict(sorted(entries, key=lambda entry: (entry[0], entry[1].is_folder)))
            return found
    return {}


def walk(url: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Like `os.walk`. All that lies below is listed at once, which saves a request for each subfolder."""
    if not urls.is_web(url):
        found = request(url, "list", lambda client: _named_below(client, url, client.find(url, detail=True).values()))
        tree: dict[str, dict[str, Status]] = {url: {}}
        for key, entry in found:
            folder = url
            *parents, name = key.split("/")
            for parent in parents:
                tree[folder][parent] = _FOLDER
                folder = f"{folder}/{parent}"
                tree.setdefault(folder, {})
            tree[folder].setdefault(name, entry)
        _listings.update(tree)
    waiting = [url]
    while waiting:
        folder = waiting.pop()
        entries = sorted(listing(folder).items())
        subfolders = [name for name, entry in entries if entry.is_folder]
        yield folder, subfolders, [name for name, entry in entries if not entry.is_folder]
        waiting += [f"{folder}/{name}" for name in reversed(subfolders)]


def _named_below(client: Any, url: str, infos: Any) -> list[tuple[str, Status]]:
    """By their keys within the folder. Keys that are no paths, such as the `a/` that marks a folder, are left out."""
    start = len(client._strip_protocol(url).rstrip("/")) + 1  # It is part of fsspec's interface, despite its name.
    named = ((info["name"][start:], info) for info in infos)
    return [(key, Status.of(info)) for key, info in named if {"", ".", ".."}.isdisjoint(key.split("/"))]


def read(url: str, expected: Status, start: int, end: int) -> bytes:
    """Exactly those bytes, of the `expected` version. Raises ChangedError if the object has another now."""

    def send(client: Any) -> bytes:
        data = _get(client, url, expected, start, end)
        if len(data) != end - start:
            raise ConnectionError(f"it sent {len(data):,} bytes in place of {end - start:,}")
        return data

    try:
        return request(url, "read", send) if end > start else b""
    except (ChangedError, FileNotFoundError):
        forget_about(url)
        raise


def _get(client: Any, url: str, expected: Status, start: int, end: int) -> bytes:
    if is_s3(url):
        return _get_from_s3(client, url, expected, start, end)
    if urls.is_web(url):
        return _run(client, _get_from_web, client, url, expected, start, end)
    data = client.cat_file(url, start=start, end=end)
    if Status.of(client.info(url)).version != expected.version:  # fsspec has no conditions for other stores.
        raise ChangedError(f"{url} changed while it was being read. Run the command again.")
    return data


def _run(client: Any, coroutine: Any, *arguments: Any) -> bytes:
    from fsspec.asyn import sync

    return sync(client.loop, coroutine, *arguments)


def _get_from_s3(client: Any, url: str, expected: Status, start: int, end: int) -> bytes:
    bucket, key, _ = client.split_path(url)
    options = {"Range": f"bytes={start}-{end - 1}", "IfMatch": expected.version, **client.req_kw}
    body = client.call_s3("get_object", Bucket=bucket, Key=key, **options)["Body"]
    try:
        return _run(client, body.read)
    finally:
        client.loop.call_soon_threadsafe(body.close)


async def _get_from_web(client: Any, url: str, expected: Status, start: int, end: int) -> bytes:
    """A server that knows no ranges sends everything, which must not be read if that is large."""
    headers = {**client.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    headers.update({"If-Match": expected.version} if expected.version.startswith('"') else {})
    session = await client.set_session()
    async with session.get(client.encode_url(url), **{**client.kwargs, "headers": headers}) as response:
        response.raise_for_status()
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            return await response.read()
        if expected.size > _MOST_BYTES_WITHOUT_RANGES:
            raise RemoteError(f"Cannot read {url}: its server does not answer requests for a range of bytes.")
        return (await response.read())[start:end]


def upload(path: Path, url: str) -> None:
    """An object appears whole or not at all."""
    _change(url, "write", lambda client: client.put_file(str(path), url))


def copy(source: str, url: str) -> None:
    """Within one store, without the bytes passing through this machine."""
    _change(url, "write", lambda client: client.cp_file(source, url))


def delete(url: str) -> None:
    with suppress(FileNotFoundError):
        _change(url, "delete", lambda client: client.rm_file(url))


def _change(url: str, verb: str, send: Any) -> None:
    if urls.is_web(url):
        raise RemoteError(f"Cannot {verb} {url}: a web server is only read from. Give a bucket, or a local path.")
    try:
        request(url, verb, send)
    except FileNotFoundError:
        if verb == "delete":
            raise
        raise RemoteError(f"Cannot {verb} {url}: its bucket does not exist.") from None
    finally:
        forget_about(url)
