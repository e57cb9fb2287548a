"""`freezeframe serve`: a REST API over an index, and a search page. It serves indexed files only, by id."""

# ruff: noqa: FA100 - FastAPI reads annotations at run time, on Python 3.8 too.
import asyncio
import mimetypes
import os
import re
import signal
import socket
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, AsyncIterator, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple
from urllib.parse import quote

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, StreamingResponse

from freezeframe.core import limits
from freezeframe.core.archives import open_file
from freezeframe.core.console import logger, printable
from freezeframe.core.errors import ConfigError, FreezeframeError, MediaError
from freezeframe.core.host import cores
from freezeframe.core.remote.paths import as_path
from freezeframe.media.frames import encode_jpeg
from freezeframe.media.reading import Reader
from freezeframe.search.access import Access, Guard, refusal
from freezeframe.search.files import UnknownFileError
from freezeframe.search.index import Index, whole_file
from freezeframe.search.segments import Segment
from freezeframe.search.timelines import timeline_text

_WEB = Path(__file__).with_name("web")
_PREVIEW_SECONDS = 20
_MAX_FOLDERS = 500
_SHUTDOWN_SECONDS = 1
_CACHED_THUMBNAILS = 1024
_CACHED_TRANSCODES = 32
_POLL_SECONDS = 0.05
_BLOCK_BYTES = 1 << 18
# A browser may cache a response only if the URL identifies the content, by a hit's version.
_CACHEABLE = {"Cache-Control": "private, max-age=3600"}
_TIME = Query(0.0, ge=0, le=1e7)
_END = Query(None, gt=0, le=1e7)
_CLIPS = Query([])


@dataclass
class Transcode:
    """An MP4 that is being written, or has been. It is cancelled when its last waiting client disconnects."""

    path: Path
    job: "Future[None]"
    clients: int = 0
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        self.job.cancel()
        self.path.unlink(missing_ok=True)  # The decoder stops when its output file is gone.

    async def wait(self, request: Request, complete: bool) -> None:
        """Waits for the `complete` file, or else for its first bytes. It raises any error of the decoder."""
        self.clients += 1
        try:
            while not (self.job.done() or self.cancelled or (not complete and self.path.stat().st_size)):
                if await request.is_disconnected():
                    if self.clients == 1:
                        self.cancel()
                    return
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.clients -= 1
        if self.job.done() and not self.cancelled:
            self.job.result()

    async def stream(self) -> AsyncIterator[bytes]:
        """Its bytes, as they are written."""
        self.clients += 1
        try:
            with self.path.open("rb") as file:
                while True:
                    was_done = self.job.done()
                    if block := file.read(_BLOCK_BYTES):
                        yield block
                    elif was_done:
                        return
                    else:
                        await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.clients -= 1
            if self.clients == 0 and not self.job.done():
                self.cancel()


class MediaPool:
    """Runs the server's decoding. Each thread uses one decoder process at a time. Call it from the event loop."""

    def __init__(self) -> None:
        self._reader = Reader()
        self._thumbnail_pool = ThreadPoolExecutor(min(max(2, cores()), 4))
        self._probe_pool = ThreadPoolExecutor(1)  # A click on a hit must not wait behind a page of thumbnails.
        self._preview_pool = ThreadPoolExecutor(2)
        self._clip_pool = ThreadPoolExecutor(1)
        self._scratch: Optional[tempfile.TemporaryDirectory[str]] = None
        self._transcodes: Dict[Tuple[Segment, bool], Transcode] = {}  # The least recently used comes first.
        self._cached_thumbnail = lru_cache(maxsize=_CACHED_THUMBNAILS)(self._thumbnail)

    def close(self) -> None:
        for transcode in self._transcodes.values():
            transcode.cancel()
        self._reader.close()
        for pool in (self._thumbnail_pool, self._probe_pool, self._preview_pool, self._clip_pool):
            pool.shutdown()
        if self._scratch is not None:
            self._scratch.cleanup()

    async def thumbnail(self, file: Segment, position: float, side: int) -> bytes:
        return await asyncio.wrap_future(self._thumbnail_pool.submit(self._cached_thumbnail, file, position, side))

    def _thumbnail(self, file: Segment, position: float, side: int) -> bytes:
        """The file's version is part of the cache key, so that other content under the same path is read again."""
        return encode_jpeg(self._reader.read(str(file.path), [position], side)[0], quality=85)

    async def plays_in_browsers(self, path: Path) -> bool:
        facts = await asyncio.wrap_future(self._probe_pool.submit(self._reader.stream_facts, str(path)))
        return facts is not None and facts.plays_in_browsers

    async def timeline(self, segments: List[Segment], form: str, relative_to: Optional[Path]) -> str:
        return await asyncio.wrap_future(
            self._clip_pool.submit(timeline_text, segments, form, self._reader, relative_to)
        )

    def transcode(self, segment: Segment, preview: bool) -> Transcode:
        """Reuses one that is finished or running, or else starts one."""
        segment.require_transcodable()
        transcode = self._transcodes.pop((segment, preview), None)
        if transcode is not None and transcode.job.done() and not transcode.cancelled and transcode.job.exception():
            transcode.cancel()
        if transcode is None or transcode.cancelled:
            self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="freezeframe-")
            path = Path(self._scratch.name, f"{os.urandom(8).hex()}.mp4")
            path.touch()
            pool = self._preview_pool if preview else self._clip_pool
            job = pool.submit(self._reader.transcode, str(segment.path), segment.start, segment.end, path, preview)
            transcode = Transcode(path, job)
        self._transcodes[segment, preview] = transcode
        for key in list(self._transcodes)[:-_CACHED_TRANSCODES]:
            if not self._transcodes[key].clients:
                self._transcodes.pop(key).cancel()
        return transcode


def make_app(index: Index, hosts: Sequence[str] = (), token: Optional[str] = None) -> FastAPI:
    """`hosts` and `token` are those of `Access`."""
    media = MediaPool()
    search_pool = ThreadPoolExecutor(1)
    reload_lock = threading.Lock()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        media.close()

    app = FastAPI(docs_url=None, redoc_url=None, title="freezeframe", lifespan=lifespan)
    app.add_middleware(Guard, access=Access(hosts, token))
    app.exception_handler(FreezeframeError)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)

    def latest_index() -> Index:
        nonlocal index
        with reload_lock:
            index = index.latest()
            return index

    latest = Depends(latest_index)

    def indexed_file(file_id: str, v: Optional[str] = None, current: Index = latest) -> Segment:
        return whole_file(current, file_id, v)

    checked = Depends(indexed_file)

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_WEB / "index.html")

    @app.get("/web/{name}", include_in_schema=False)
    def asset(name: str) -> Response:
        if name not in {path.name for path in _WEB.iterdir()}:
            raise HTTPException(404)
        return FileResponse(_WEB / name)

    @app.get("/api/info")
    def info(folder: str = "", current: Index = latest) -> Dict[str, Any]:
        """`folders` are those whose names have `folder` in them."""
        named = (one for one in current.facets.folders if folder.casefold() in printable(one).casefold())
        folders = sorted(named, key=lambda one: one.count("/"))[:_MAX_FOLDERS]
        return {
            "library": printable(current.library.name),
            "files": current.files,
            "windows": current.windows,
            "signals": current.signals,
            "folders": sorted(map(printable, folders)),
        }

    @app.get("/api/search")
    async def search(
        q: str = "",
        like: Optional[str] = None,
        t: float = _TIME,
        k: int = Query(24, ge=1, le=limits.HITS_SERVED),
        folder: Optional[str] = None,
        since: Optional[str] = None,
        until: Optional[str] = None,
        min_score: Optional[float] = None,
        signals: Optional[str] = None,
        current: Index = latest,
    ) -> List[Dict[str, Any]]:
        """Searches by the text `q`, or for moments `like` an indexed file at `t` seconds."""
        if folder:  # A client may name a folder of the library, but not ask about this machine's paths.
            folder = next((one for one in current.facets.folders if printable(one) == folder), folder)
            current.facets.require_subfolder(folder)
        find = partial(current.search, q, signals=signals) if like is None else partial(current.more_like, like, t)
        job = search_pool.submit(find, k, folder=folder, since=since, until=until, min_score=min_score)
        return [
            {**hit, "path": _name_for_client(as_path(hit["path"]), current.library), "picture": hit["end"] == 0}
            for hit in await asyncio.wrap_future(job)
        ]

    @app.get("/api/file/{file_id}")
    async def describe(file_id: str, file: Segment = checked, current: Index = latest) -> Dict[str, Any]:
        """`plain` says that a browser's timeline for the file matches the index's, with sound. If not, preview it."""
        return {
            "id": current.indexed_files.id_of(current.indexed_files.number_of(file_id)),
            "path": _name_for_client(file.path, current.library),
            "version": file.version,
            "duration": file.end,
            "picture": file.is_picture,
            "plain": not file.is_picture and file.is_local_file and await media.plays_in_browsers(file.path),
        }

    @app.get("/api/transcript/{file_id}", dependencies=[checked])
    def transcript(file_id: str, current: Index = latest) -> List[Dict[str, Any]]:
        return current.transcript(file_id)

    @app.get("/api/timeline/{form}")
    async def timeline(form: str, clip: List[str] = _CLIPS, current: Index = latest) -> Response:
        """Each `clip` is a file's id or version, a start and an end, with commas between."""
        segments = await run_in_threadpool(lambda: [_segment_named(current, one) for one in clip])
        # Only a client on this machine is told where the library is.
        text = await media.timeline(segments, form, current.library if token else None)
        disposition = {"Content-Disposition": f"attachment; filename=freezeframe.{form}"}
        return Response(text, media_type="application/octet-stream", headers=disposition)

    @app.get("/api/thumbnail/{file_id}")
    async def thumbnail(
        file: Segment = checked, v: Optional[str] = None, t: float = _TIME, side: int = Query(240, ge=16, le=1080)
    ) -> Response:
        jpeg = await media.thumbnail(file, min(t / (file.end or 1), 0.9999), side)
        return Response(jpeg, media_type="image/jpeg", headers=_CACHEABLE if v else None)

    @app.get("/api/media/{file_id}")
    def original(file: Segment = checked, v: Optional[str] = None) -> Response:
        guessed = mimetypes.guess_type(file.path.name)[0] or ""
        media_type = guessed if guessed.startswith(("video/", "image/")) else "application/octet-stream"
        return _send_whole(file, media_type, _CACHEABLE if v else None)

    @app.get("/api/preview/{file_id}")
    async def preview(
        request: Request, file: Segment = checked, t: float = _TIME, end: Optional[float] = _END
    ) -> Response:
        """A small MP4 from `t`, for a file that a browser cannot play. It streams while it is being transcoded."""
        start = max(0.0, min(t, file.end - 0.1))
        segment = file.cut(start, end or start + _PREVIEW_SECONDS)
        if segment.is_picture:
            raise ConfigError("A picture has no preview. Ask for its thumbnail.")
        # Safari asks for ranges, and those need the whole file.
        wants_range = request.headers.get("range", "bytes=0-") != "bytes=0-"
        return await _send_mp4(media.transcode(segment, preview=True), request, complete=wants_range)

    @app.get("/api/clip/{file_id}")
    async def clip(
        request: Request, file: Segment = checked, t: float = _TIME, end: Optional[float] = _END
    ) -> Response:
        """From `t` to `end` as an MP4 to save, at full size and with its audio. A picture is sent unchanged."""
        segment = file.cut(t, end or t + _PREVIEW_SECONDS)
        name = printable(segment.file_name)
        if segment.is_picture:
            disposition = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name)}"}
            return _send_whole(file, "application/octet-stream", disposition)
        return await _send_mp4(media.transcode(segment, preview=False), request, complete=True, name=name)

    return app


def _segment_named(index: Index, text: str) -> Segment:
    parts = re.fullmatch(r"(\w+),(\d+\.?\d*),(\d+\.?\d*)", text)
    if parts is None:
        raise ConfigError(f"A clip is ID,START,END, not {text!r:.60}.")
    return whole_file(index, parts[1], None).cut(float(parts[2]), float(parts[3]))


def _send_whole(file: Segment, media_type: str, headers: Optional[Mapping[str, str]]) -> Response:
    """Only a local file can be asked for by ranges. The page plays the others through previews."""
    if file.is_local_file:
        return FileResponse(file.path, media_type=media_type, headers=headers)

    def blocks() -> Iterator[bytes]:
        with open_file(file.path) as content:
            yield from iter(lambda: content.read(1 << 20), b"")

    return StreamingResponse(blocks(), media_type=media_type, headers=headers)


async def _send_mp4(transcode: Transcode, request: Request, complete: bool, name: Optional[str] = None) -> Response:
    """Streams from the first bytes, unless it must be `complete`. With a `name`, it is sent as a download."""
    await transcode.wait(request, complete)
    if transcode.cancelled:
        return Response(status_code=204)
    if transcode.job.done():
        return FileResponse(transcode.path, media_type="video/mp4", filename=name)
    headers = {"Cache-Control": "no-store"}  # The transcode may still fail midway.
    return StreamingResponse(transcode.stream(), media_type="video/mp4", headers=headers)


def _name_for_client(path: Path, library: Path) -> str:
    """Makes the path relative, so that it does not reveal where the library is."""
    return printable(path.relative_to(library).as_posix())


def _refused(request: Request, error: FreezeframeError) -> Response:
    status = 404 if isinstance(error, (MediaError, UnknownFileError)) else 400
    if isinstance(error, MediaError):  # The message must not reveal the file's path on this machine.
        detail = f"That file cannot be read: {error.reason.replace(error.path, 'it')}."
    elif isinstance(error, UnknownFileError):
        detail = "No indexed file has that id. It may have been renamed or removed."
    else:
        detail = str(error)
    return refusal(status, printable(detail))


def _invalid(request: Request, error: RequestValidationError) -> Response:
    return refusal(400, "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()))


def serve(index: Index, host: str, port: int, other_names: Sequence[str] = ()) -> None:
    """Serves until Ctrl-C. Port 0 takes a free port. Clients may also reach it by the `other_names`."""
    host = host.strip("[]")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    with listener:
        address, port = listener.getsockname()[:2]
        access = Access.for_listener(host, address, other_names)
        index.search("warm up", 1)  # This loads the model, so that the first request does not wait for it.
        app = make_app(index, *access)
        # A browser keeps a video's connection open for as long as it likes, so stopping cannot wait for that.
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS))
        # uvicorn handles Ctrl-C and SIGTERM, and a closed terminal must clean up in the same way.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, server.handle_exit)
        logger.info(f"Open {access.url(port)}  (Ctrl-C stops it)")
        server.run([listener])
