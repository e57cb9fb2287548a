"""The JSON API, and the page in a real browser."""

import re
import shutil
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from freezeframe import make_index, open_index
from freezeframe.search.server import make_app
from tests import videos

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def index(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("served")
    (root / "library").mkdir()
    videos.write(root / f"library/{MARKUP}.mp4", videos.scenes(12, 50))
    videos.write(root / "library/old.avi", 90, "mpeg4")  # No browser plays it.
    (root / "library/secret.txt").write_text("not indexed")
    make_index(trained, root / "library", root / "index", {"backend": "cpu"})
    return root / "index"


@pytest.fixture(scope="module")
def client(index):
    return TestClient(make_app(open_index(index), ["testserver"]))


def test_search_and_more_like_this(client, index):
    hits = client.get("/api/search", params={"q": "clip n3", "k": 3}).json()
    assert [hit["start"] for hit in hits] == [hit["start"] for hit in open_index(index).search("clip n3", 3)]
    assert not any(hit["path"].startswith("/") for hit in hits)
    middle = (hits[0]["start"] + hits[0]["end"]) / 2
    others = client.get("/api/search", params={"like": hits[0]["id"], "t": middle}).json()
    assert others and not any(h["id"] == hits[0]["id"] and h["start"] < middle < h["end"] for h in others)


def test_ranges_thumbnails_and_previews(client, index, tmp_path):
    old = next(hit for hit in client.get("/api/search?q=clip").json() if hit["path"] == "old.avi")["id"]
    part = client.get(f"/api/media/{old}", headers={"Range": "bytes=5-14"})
    assert (part.status_code, part.content) == (206, (index.parent / "library/old.avi").read_bytes()[5:15])
    for name, route in (("a.jpg", "thumbnail"), ("a.mp4", "preview")):
        (tmp_path / name).write_bytes(client.get(f"/api/{route}/{old}?t=4.2").content)
        assert videos.numbers_in(videos.decode(str(tmp_path / name), [0.0])) == [42]


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("/api/search", 400),
        ("/api/search?q=a&k=201", 400),
        ("/api/search?q=" + "a" * 2001, 400),
        ("/api/search?like=0&t=nan", 400),
        ("/api/search?like=0", 404),
        ("/api/media/secret.txt", 404),
        ("/api/media/..%2Fsecret.txt", 404),
        ("/api/thumbnail/old.avi", 404),
        ("/web/..%2Fserver.py", 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_sentence(client, address, status):
    response = client.get(address)
    assert response.status_code == status and isinstance(response.json()["detail"], str)


def test_another_name_for_this_machine_is_refused(client):
    assert client.get("/api/info", headers={"Host": "another.invalid"}).status_code == 400


@pytest.fixture
def page(index):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    command = [sys.executable, "-m", "freezeframe", "serve", str(index), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            page = playwright.chromium.launch(executable_path=chromium).new_page(base_url=address)
            requests = []
            page.on("request", lambda request: requests.append(request.url))
            yield page
            assert all(url.startswith((address, "data:")) for url in requests)
        finally:
            server.terminate()


def test_search_click_and_play_from_the_moment(page, index):
    from playwright.sync_api import expect

    # Holding the player still shows where it was put.
    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")
    page.goto("/")
    expect(page.locator("#status")).to_contain_text("Search 2 files")
    page.keyboard.type(f"clip n3 {MARKUP}")
    page.keyboard.press("Enter")
    hits = open_index(index).search(f"clip n3 {MARKUP}", 24)
    expect(page.locator(".hit")).to_have_count(len(hits))
    expect(page.locator("#status")).to_contain_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0

    number = next(n for n, hit in enumerate(hits) if hit["start"] > 0 and hit["path"].endswith(".mp4"))
    page.locator(".hit").nth(number).click()
    for _ in range(2):  # The second time, from the address alone.
        expect(page.locator("video")).to_have_js_property("currentTime", hits[number]["start"], timeout=20_000)
        expect(page.locator("#title")).to_have_text(f"{MARKUP}.mp4")
        page.reload()
    expect(page.locator("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()

    page.keyboard.press("/")
    page.keyboard.press("ArrowDown")
    for _ in range(next(n for n, hit in enumerate(hits) if hit["path"].endswith(".avi"))):
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator("#note")).to_contain_text("silent preview", timeout=20_000)
    expect(page.locator("video")).to_have_js_property("videoWidth", 96, timeout=20_000)
    page.locator("#like").click()
    expect(page.locator("#status")).to_contain_text("like the one you chose")
    page.goto("/?like=nothing")
    expect(page.locator("#status.error")).to_contain_text("No indexed file")
