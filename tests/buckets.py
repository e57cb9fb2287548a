"""A real S3 server on loopback, and a proxy before it that counts, delays and spoils requests."""

import asyncio
import json
import os
import random
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, SECRET = "MADEUPKEYID000000000", "made-up-secret-that-opens-nothing"
BUCKET = "clips"
FAULTS = ("503", "500", "reset", "cut short")


def environment(endpoint):
    """Nothing but the endpoint can be reached, and none of this machine's own credentials are read."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


class Server:
    """SeaweedFS. `client` reaches it directly, past any proxy."""

    def __init__(self, port):
        import s3fs

        self.port = port
        endpoint = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
        self.client = s3fs.S3FileSystem(key=KEY, secret=SECRET, client_kwargs=endpoint, use_listings_cache=False)

    def put(self, local, url):
        """A file, or all that a folder holds."""
        local = Path(local)
        files = [local] if local.is_file() else [path for path in local.rglob("*") if path.is_file()]
        keys = [url if path == local else f"{url}/{path.relative_to(local)}" for path in files]
        self.client.pipe({key: path.read_bytes() for key, path in zip(keys, files)})
        return url

    def keys(self, url):
        start = len(url) - len("s3://") + 1
        return sorted(key[start:] for key in self.client.find(url))


@contextmanager
def s3_server(folder, is_public=False):
    parts = ("master", "volume", "filer", "s3")
    ports = iter(free_ports(2 * len(parts)))
    port_of = {f"{part}.port{kind}": next(ports) for part in parts for kind in ("", ".grpc")}
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    anybody = [{"name": "anonymous", "actions": ["Read"]}] if is_public else []
    (folder / "users.json").write_text(json.dumps({"identities": [user, *anybody]}))
    command = ["weed", "server", "-s3", "-s3.config=users.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=100"]
    command += ["-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=500ms"]  # It then starts in seconds.
    command += [f"-{name}={port}" for name, port in port_of.items()]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            yield _when_ready(port_of["s3.port"], process, folder / "log")
        finally:
            process.kill()


def _when_ready(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            server = Server(port)
            with suppress(FileExistsError):
                server.client.mkdir(BUCKET)
            server.client.pipe(f"{BUCKET}/ready", b"It can store." * 1000)
            return server
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


class Proxy:
    """HTTP/1.1 to one port of loopback. `spoil(method, path)` may return one of `FAULTS`, or "403"."""

    def __init__(self, target_port):
        self._target_port = target_port
        self.reset()
        self._loop = asyncio.new_event_loop()
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.endpoint = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._run, daemon=True).start()

    def reset(self):
        self.delay = 0.0
        self.spoil = lambda method, path: None
        self.requests = []  # (method, path) of each.
        self.faults = 0
        self.bytes_sent = 0

    def _run(self):
        asyncio.set_event_loop(self._loop)
        self._loop.run_until_complete(asyncio.start_server(self._serve, sock=self._socket))
        self._loop.run_forever()

    def fail_one_in(self, count, seed=0):
        rng = random.Random(seed)
        self.spoil = lambda method, path: rng.choice(FAULTS) if rng.randrange(count) == 0 else None

    async def _serve(self, from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target_port)
        with suppress(OSError, asyncio.IncompleteReadError):
            while await self._exchange(from_client, to_client, from_server, to_server):
                await to_client.drain()
        to_client.close()
        to_server.close()

    async def _exchange(self, from_client, to_client, from_server, to_server):
        """Whether the connection goes on."""
        head = await from_client.readuntil(b"\r\n\r\n")
        method, path, _ = head.decode("latin-1").split(" ", 2)
        if re.search(rb"(?im)^expect:", head):
            to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            head = re.sub(rb"(?im)^expect:.*\n", b"", head)
        body = await _body_after(head, from_client)
        self.requests.append((method, path))
        fault = self.spoil(method, path)
        self.faults += fault is not None
        await asyncio.sleep(self.delay)
        if fault == "reset":
            return False
        if fault and fault.isdigit():
            to_client.write(f"HTTP/1.1 {fault} Spoilt\r\nContent-Length: 0\r\n\r\n".encode())
            return True
        to_server.write(head + body)
        reply = await from_server.readuntil(b"\r\n\r\n")
        keeps_open = not re.search(rb"(?im)^connection: close|^HTTP/1.0", reply)
        reply += b"" if method == "HEAD" else await _body_after(reply, from_server)
        reply = reply[: len(reply) * 3 // 4] if fault else reply
        self.bytes_sent += len(reply)
        to_client.write(reply)
        return keeps_open and not fault


async def _body_after(head, stream):
    if length := re.search(rb"(?im)^content-length: *(\d+)", head):
        return await stream.readexactly(int(length[1]))
    parts = []
    while re.search(rb"(?im)^transfer-encoding: *chunked", head):
        parts.append(await stream.readline())
        size = int(parts[-1].split(b";")[0] or b"0", 16)
        parts.append(await stream.readexactly(size + 2))
        if not size:
            break
    return b"".join(parts)
