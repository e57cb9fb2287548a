import errno
import importlib.util
import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from freezeframe.backends.devices import DEVICES
from freezeframe.cli import main
from freezeframe.core.console import logging_to_terminal, warn_once
from tests import videos

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=1000)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
DOUBLES = Path(__file__).with_name("doubles")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # Each of xdist's workers has one core.
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("ipu") and importlib.util.find_spec("poptorch") is None:
        pytest.skip("needs PopTorch, from the Poplar SDK; see docs/ipu.md")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FREEZEFRAME_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()
    if "rack" not in request.fixturenames and not request.node.get_closest_marker("ipu"):
        monkeypatch.setitem(sys.modules, "poptorch", None)  # On a pod, `auto` would compile for every test.
        if torch.cuda.is_available():  # Tests take a GPU by name, and expect all else on the CPU.
            monkeypatch.setattr("freezeframe.backends.choosing._best_torch_device", lambda: "cpu")
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with logging_to_terminal():  # Tests read messages as the command line prints them.
        yield


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Runs a test on each of torch's devices. Whatever `tiny` configures then runs there, in plain float32."""
    from tests import tiny

    monkeypatch.setattr(tiny, "backend", request.param)
    with DEVICES[request.param]().float32_matmuls(tf32=False):
        yield request.param


@pytest.fixture
def two_devices(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def rack(monkeypatch, tmp_path):
    """Puts the doubles in PopTorch's and popdist's place for one test, and gives their hardware."""

    def ours():
        return [name for name in sys.modules if name.partition(".")[0] in ("poptorch", "popdist")]

    for name in ours():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setenv("HOME", str(tmp_path))  # The executable cache is there by default.
    yield importlib.import_module("poptorch._rack").Rack
    for name in ours():
        del sys.modules[name]


@pytest.fixture
def close_folder(monkeypatch):
    """Makes a folder impossible to list. Permissions would not, for root."""
    real, closed = os.scandir, set()

    def scandir(path="."):
        if not isinstance(path, int) and Path(path).resolve() in closed:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    return lambda folder: closed.add(Path(folder).resolve())


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A caption table of 24 small clips with two captions each. Tests must not change it."""
    return videos.library(tmp_path_factory.mktemp("clips"), 24)


@pytest.fixture
def table(clips, tmp_path):
    """A copy of `clips` that a test may change."""
    return shutil.copytree(clips.parent, tmp_path / "clips") / "captions.csv"


@pytest.fixture
def run(capsys):
    """Runs a command in this process, and gives its status, output and messages."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The folder of a tiny random SigLIP."""
    from tests import pretrained

    folder = tmp_path_factory.mktemp("siglip")
    pretrained.save("siglip", folder)
    return str(folder)


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """The folder of a tiny random wav2vec 2.0."""
    from tests import pretrained

    folder = tmp_path_factory.mktemp("speech")
    pretrained.save("wav2vec2", folder)
    return str(folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, clips):
    """A finished run. Tests must not change it."""
    from tests.tiny import train

    folder = tmp_path_factory.mktemp("trained") / "run"
    train(clips, folder, {"train.epochs": 2})
    return folder


@pytest.fixture(scope="session")
def block_settings(tmp_path_factory):
    """Those that make `finetune` train a tiny SigLIP on the clips of `tests.blocks`."""
    from tests import blocks

    return blocks.make(tmp_path_factory.mktemp("blocks"))


@pytest.fixture(scope="session")
def finetuned(tmp_path_factory, block_settings):
    """The folder and the results of that run. Tests must not change them."""
    import freezeframe

    folder = tmp_path_factory.mktemp("finetuned") / "run"
    return folder, freezeframe.train("finetune", {**block_settings, "eval.time_order": True, "output": str(folder)})


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def _s3(tmp_path_factory):
    from tests import buckets

    shutil.which("weed") or pytest.skip("needs SeaweedFS's weed on the PATH")
    with buckets.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server, buckets.Proxy(server.port)


@pytest.fixture
def s3(_s3, monkeypatch, tmp_path):
    """The server, with a `url` of this test's own and the `proxy` through which the product reaches it."""
    from freezeframe.core.remote import objects, urls
    from tests import buckets

    server, server.proxy = _s3
    server.proxy.reset()
    server.url = f"s3://{buckets.BUCKET}/{uuid.uuid4().hex[:8]}"
    for name, value in buckets.environment(server.proxy.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FREEZEFRAME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(urls, "_named", set())
    objects.forget()
    return server
