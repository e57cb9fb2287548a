"""The search page, in a real browser."""

import json
import math
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from freezeframe import make_index, open_index
from tests import videos
from tests.serving import Server

MARKUP = "<img src=x onerror=alert(1)>"
SAID = [(1, 3, "Welcome"), (5, 7, "The senate votes on 1 &lt; 2"), (12, 14, "Questions"), (16, 18, "The senate votes")]
# The number that a frame of `videos.numbered` encodes, in a video or an img element; -1 while it has none.
NUMBER_SHOWN = """(selector) => {
  const element = document.querySelector(selector);
  if (!element || !(element.naturalWidth || (element.readyState >= 2 && !element.seeking))) return -1;
  const canvas = new OffscreenCanvas(96, 48).getContext("2d");
  canvas.drawImage(element, 0, 0, 96, 48);
  if (canvas.getImageData(48, 40, 1, 1).data[1] < 10) return -1; // Its lower half is never black once it is painted.
  const isSet = (bit) => canvas.getImageData(8 * bit + 4, 12, 1, 1).data[1] > 128;
  return [...Array(12).keys()].reduce((sum, bit) => sum + (isSet(bit) << bit), 0);
}"""
pytestmark = pytest.mark.xdist_group("page")  # Its server takes long to start, so one worker runs them all.
expect.set_options(timeout=20_000)


def open_page(browser, server):
    page = browser.new_page(base_url=server.address, viewport={"width": 900, "height": 600})
    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")  # It stays on the frame that it seeks to.
    return page


@pytest.fixture(scope="module")
def served(tmp_path_factory, trained):
    """A server whose library no test changes."""
    library = tmp_path_factory.mktemp("served") / "library"
    for folder, shortest in (("cats", 10), ("cars", 2)):
        (library / folder).mkdir(parents=True)
        for number in range(8):
            videos.write(library / f"{folder}/{number}.mp4", shortest + number)
    videos.write(library / f"{MARKUP}.mp4", 200)
    videos.write(library / "old.avi", 200, "mpeg4")  # No browser plays it.
    videos.write_with_tones(library / "late.mp4", 200, video_starts=8, audio_starts=8)
    videos.write_with_tones(library / "late.mkv", 201, video_starts=8, audio_starts=8)
    videos.write_with_tones(library / "audio first.mp4", 202, video_starts=3)
    for name in (MARKUP, "old"):
        videos.write_subtitles(library / f"{name}.vtt", SAID)
        videos.write_subtitles(library / f"{name}.de.srt", [(5, 7, "Der Rat stimmt ab")])
    make_index(trained, library, library.with_name("index"), {"backend": "cpu"})
    with Server(library.with_name("index")) as server:
        yield server, open_index(library.with_name("index"))


@pytest.fixture
def page(browser, served):
    page = open_page(browser, served[0])
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
    assert all(url.startswith((served[0].address, "data:", "blob:")) for url in requests)


def search(page, text):
    page.locator("input[name=q]").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text(f"“{text}”")


def number_shown(page, selector="video"):
    for _ in range(400):
        if (number := page.evaluate(NUMBER_SHOWN, selector)) >= 0:
            return number
        page.wait_for_timeout(50)
    raise TimeoutError(page.locator("#note").text_content())


def paths_listed(page):
    folders, names = (page.locator(f"#hits .{part}").all_text_contents() for part in ("folder", "name"))
    return [folder + name for folder, name in zip(folders, names)]


def paths_found(index, text, **filters):
    return [str(Path(hit["path"]).relative_to(index.library)) for hit in index.search(text, 24, **filters)]


def test_search_click_and_play_from_the_moment(page, served):
    page.goto("/")
    expect(page.locator("#status")).to_contain_text("Search 21 files")
    search(page, f"clip n3 {MARKUP}")
    hits = served[1].search(f"clip n3 {MARKUP}", 24)
    assert paths_listed(page) == paths_found(served[1], f"clip n3 {MARKUP}")
    assert page.locator("img[src=x]").count() == 0

    number = next(n for n, hit in enumerate(hits) if hit["start"] > 0 and MARKUP in hit["path"])
    page.locator(".hit").nth(number).click()
    for _ in range(2):  # The second time, from the URL alone.
        page.wait_for_function(
            f"() => Math.abs(document.querySelector('video').currentTime - {hits[number]['start']}) < 0.01"
        )
        expect(page.locator("#title")).to_have_text(f"{MARKUP}.mp4")
        page.reload()
    expect(page.locator("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    page.wait_for_url(lambda url: "play=" not in url)

    page.keyboard.press("/")
    expect(page.locator(".hit")).to_have_count(len(hits))
    page.keyboard.press("ArrowDown")
    number = next(n for n, hit in enumerate(hits) if hit["path"].endswith(".avi"))
    for _ in range(number):
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator("#note")).to_contain_text("a preview")
    assert number_shown(page) == pytest.approx(10 * hits[number]["start"] - 0.5, abs=0.6)
    page.locator("#like").click()
    expect(page.locator("#status")).to_contain_text("like the one you chose: old.avi at 0:")
    assert number_shown(page, "#chosen") == 10 * hits[number]["best"]
    page.goto("/?like=nothing")
    expect(page.locator("#status.error")).to_contain_text("No indexed file")


@pytest.mark.parametrize("name", ["late.mp4", "late.mkv", "audio first.mp4"])
def test_a_late_first_pts_plays_the_hits_own_scene(page, served, name):
    hit = next(hit for hit in served[1].search("clip n5", 99) if hit["path"].endswith(name) and hit["start"] > 0)
    page.goto(f"/?q=clip+n5&k=99&play={hit['id']}&at={hit['best']}")
    assert number_shown(page) == pytest.approx(10 * hit["start"] - 0.5, abs=0.6)


def test_back_closes_the_player_and_keeps_the_search(page):
    page.goto("/")
    search(page, "clip n1")
    listed = paths_listed(page)
    page.locator(".hit").first.click()
    expect(page.locator("dialog")).to_be_visible()
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    assert paths_listed(page) == listed
    assert page.url.endswith("?q=clip+n1")
    page.go_forward()
    page.locator("#close").click()
    page.wait_for_url("**/?q=clip+n1")
    page.go_back()
    expect(page.locator("#status")).to_contain_text("Search 21 files")


def test_back_during_a_search_shows_the_hits_of_the_url(page, served):
    page.goto("/")
    search(page, "clip n1")
    held = []
    page.route("**/api/search?q=clip+n2*", lambda route: held.append(route))
    page.locator("input[name=q]").fill("clip n2")
    with page.expect_request("**/api/search?q=clip+n2*"):
        page.keyboard.press("Enter")
    page.go_back()
    expect(page.locator("input[name=q]")).to_have_value("clip n1")
    held[0].continue_()
    page.wait_for_timeout(500)
    expect(page.locator("#hits")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#status")).to_contain_text("“clip n1”")
    assert paths_listed(page) == paths_found(served[1], "clip n1") != paths_found(served[1], "clip n2")


def test_a_new_search_starts_at_its_best_hits_and_back_returns_to_the_same_place(page):
    page.goto("/")
    search(page, "clip n1")
    page.evaluate("scrollTo(0, 700)")
    search(page, "clip n2")
    assert page.evaluate("scrollY") == 0
    expect(page.locator(".hit").first).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#status")).to_contain_text("“clip n1”")
    assert page.evaluate("scrollY") > 500


@pytest.mark.parametrize("number", [0, 4], ids=["beside the player", "under the player"])
def test_a_double_click_leaves_the_player_open(page, number):
    page.goto("/?q=clip")
    page.locator(".hit").nth(number).dblclick(position={"x": 3, "y": 60}, delay=30)
    page.wait_for_timeout(300)
    expect(page.locator("dialog")).to_be_visible()
    page.mouse.click(2, 2)
    expect(page.locator("dialog")).to_be_hidden()


def test_filters_are_part_of_the_url(page, served):
    page.goto("/?q=clip&since=2001-02")
    expect(page.locator("[name=since]")).to_have_value("2001-02-01")
    page.locator("[name=folder]").fill("cats")
    page.keyboard.press("Tab")
    for _ in range(2):
        expect(page.locator(".hit")).to_have_count(8)
        assert paths_listed(page) == paths_found(served[1], "clip", folder="cats")
        page.reload()
    page.locator("[name=until]").fill("2002-01-01")
    expect(page.locator("#status")).to_contain_text("Nothing matches these filters")
    page.locator("#clear").click()
    expect(page.locator(".hit")).to_have_count(24)


def test_a_hit_is_saved_from_the_player(page, served):
    hit = next(hit for hit in served[1].search("clip", 99) if hit["path"].endswith("late.mkv"))
    page.goto(f"/?q=clip&k=99&play={hit['id']}&at={hit['best']}")
    with page.expect_download() as download:
        page.locator("#save").click()
    download.value.save_as("saved.mp4")
    assert download.value.suggested_filename.startswith("late_")
    assert videos.pitches_in("saved.mp4")
    numbers, first = videos.numbers_in(videos.decode_all("saved.mp4")), math.floor(round(10 * hit["start"], 6))
    assert numbers == list(range(first, first + len(numbers)))
    assert abs(len(numbers) - 10 * (hit["end"] - hit["start"])) < 1


def open_hit(page, name):
    page.goto('/?q="senate votes"')
    page.get_by_role("button", name=f"Play {name}, 0:05").click()
    expect(page.locator("#transcript li")).to_have_count(len(SAID))


def wait_for_frame(page, number):
    page.wait_for_function(f"() => ({NUMBER_SHOWN})('video') === {number}")


@pytest.mark.parametrize("name", [f"{MARKUP}.mp4", "old.avi"], ids=["original", "preview"])
def test_the_transcript_and_the_strip_keep_the_files_own_time(page, name):
    open_hit(page, name)
    expect(page.locator(".words").first).to_contain_text("Subtitles The senate votes")
    expect(page.locator("#transcript .matched")).to_have_text("0:05The senate votes on 1 < 2")
    wait_for_frame(page, 50)
    page.get_by_role("button", name="Questions").click()
    wait_for_frame(page, 120)
    page.locator("#strip input").fill("2")
    wait_for_frame(page, 20)
    page.get_by_title("Go to the hit at 0:16").click()
    wait_for_frame(page, 160)
    expect(page.locator("#transcript [aria-current]")).to_contain_text("0:16")
    expect(page.locator("#clock")).to_have_text("0:16 / 0:20")
    page.get_by_label("Which transcript").select_option(index=0)
    expect(page.locator("#transcript")).to_have_text("0:05Der Rat stimmt ab")


def test_a_search_is_narrowed_to_a_signal(page):
    page.goto("/?q=senate")
    page.locator("#filters summary").click()
    page.locator("[name=signals]").select_option("Subtitles")
    expect(page.locator(".hit")).to_have_count(4)


def test_moved_ends_stay_in_the_address_and_the_clip_arrives_after_closing(page):
    open_hit(page, f"{MARKUP}.mp4")
    page.locator("#start").fill("4.2")
    page.get_by_role("button", name="Questions").click()
    page.locator("#end-here").click()
    page.reload()
    expect(page.locator("#end")).to_have_value("12")
    page.route("**/api/clip/*", lambda route: route.fulfill(status=400, json={"detail": "No room."}), times=1)
    page.locator("#save").click()
    expect(page.locator("#note.error")).to_have_text("No room.")
    held = []
    page.route("**/api/clip/*", lambda route: held.append(route))
    page.locator("#save").click()
    expect(page.locator("#note.error")).to_have_count(0)
    page.locator("#close").click()
    expect(page.locator("#notice")).to_contain_text("Saving")
    with page.expect_download() as download:
        held[0].continue_()
    assert videos.numbers_in(videos.decode_all(download.value.path())) == list(range(42, 120))


@pytest.mark.skipif(not find_spec("opentimelineio"), reason="needs the extra timeline")
def test_collected_moments_become_a_timeline(page, served):
    for name, end in (("old.avi", "9"), ("old.avi", "8"), (f"{MARKUP}.mp4", "6")):
        open_hit(page, name)
        page.locator("#end").fill(end)
        page.locator("#collect").click()
    page.locator("#close").click()
    page.locator("#collection summary").click()
    page.get_by_role("button", name="Remove old.avi").first.click()
    with page.expect_download() as download:
        page.get_by_role("button", name="OTIO").click()
    clips = json.loads(download.value.path().read_text())["tracks"]["children"][0]["children"]
    assert [clip["source_range"]["duration"]["value"] for clip in clips] == [30, 10]
    assert clips[0]["media_references"]["DEFAULT_MEDIA"]["target_url"] == (served[1].library / "old.avi").as_uri()
    page.get_by_role("button", name="EDL").click()
    expect(page.locator("#notice.error")).to_contain_text("Use otio or fcpxml")


def test_more_hits_come_on_request_and_a_reload_keeps_the_place(page):
    page.goto("/?q=clip&k=8")
    page.locator("#more").click()
    page.wait_for_function("() => document.querySelectorAll('.hit').length > 24")
    page.evaluate("scrollTo(0, 900)")
    page.wait_for_function("() => history.state.scrolled === 900")
    page.reload()
    page.wait_for_function("() => scrollY === 900")
    page.locator(".like").nth(12).click()
    expect(page.locator("#status")).to_contain_text("like the one you chose")
    page.locator("input[name=q]").blur()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".hit").first).to_be_focused()


def test_a_typed_date_makes_one_entry_in_the_history(page):
    page.goto("/?q=clip&folder=cats")
    before = page.evaluate("history.length")
    for day in ("2001-01-01", "2001-01-02", "2001-01-25"):
        page.locator("[name=since]").fill(day)
        page.wait_for_url(f"**since={day}")
    assert page.evaluate("history.length") == before + 1


def test_an_address_follows_its_content_wherever_it_ranks(browser, trained):
    folder = Path(os.fsdecode(b"library/back\\slash \xff"))
    folder.mkdir(parents=True)
    for name, first in (("a", 100), ("b", 200)):
        videos.write(Path(f"library/{name}.mp4"), map(videos.numbered, range(first, first + 30)))
    videos.write_with_tones(Path("dolby.mp4"), 30, codecs=("libx264", "ac3"))
    Path("dolby.mp4").rename(folder / "dolby.mp4")
    make_index(trained, "library", "index", {"backend": "cpu"})
    with Server("index") as server:
        page = open_page(browser, server)
        page.goto("/?q=clip")
        page.get_by_role("button", name="Play a.mp4").click()
        assert number_shown(page) == 100
        link = page.url
        for source, target in (("a", "held"), ("b", "a"), ("held", "b")):
            Path(f"library/{source}.mp4").rename(f"library/{target}.mp4")
        make_index(trained, "library", "index", {"backend": "cpu"})
        page.goto(f"{link}&min_score=9")
        expect(page.locator("#title")).to_have_text("b.mp4")
        assert number_shown(page) == 100
        page.locator("#close").click()
        page.locator("#clear").click()
        page.locator("[name=folder]").fill(page.locator("#folders option").get_attribute("value"))
        page.keyboard.press("Tab")
        expect(page.locator(".hit")).to_have_count(1)
        page.locator(".hit").click()
        expect(page.locator("#note")).to_contain_text("a preview")  # No browser has AC-3's sound.
        page.close()


@pytest.mark.long
def test_the_page_follows_a_library_that_changes_under_a_warm_cache(browser, trained, tmp_path):
    def write_clip(first):
        videos.write(tmp_path / "library/a.mp4", map(videos.numbered, range(first, first + 30)))

    def play(name):
        page.get_by_role("button", name=f"Play {name}").click()

    def assert_shows(first):
        search(page, f"clip {first}")
        assert number_shown(page, "li:has([aria-label*='a.mp4']) img") == first + 15
        play("a.mp4")
        assert number_shown(page) == first
        page.go_back()

    (tmp_path / "library").mkdir()
    write_clip(100)
    Image.fromarray(videos.numbered(7)).save("library/b.png")
    make_index(trained, "library", "index", {"backend": "cpu"})
    with Server("index") as server:
        page = open_page(browser, server)
        page.goto("/")
        assert_shows(100)
        play("b.png")
        assert number_shown(page, "dialog > img") == 7
        link = page.url
        page.go_back()

        write_clip(200)
        Path("library/b.png").unlink()
        for name, cause in (("a.mp4", "changed since it was indexed"), ("b.png", "moved or deleted")):
            play(name)
            expect(page.locator("#note.error")).to_contain_text(cause)
            expect(page.locator("video")).to_be_hidden()
            page.go_back()

        make_index(trained, "library", "index", {"backend": "cpu"})
        assert_shows(200)
        page.goto(link)
        expect(page.locator("#status")).to_contain_text("no longer in the library")
    play("a.mp4")
    expect(page.locator("#note")).to_contain_text("The server does not answer")

    write_clip(300)  # This stands for another library with the same file names, served on the same port.
    make_index(trained, "library", "other", {"backend": "cpu"})
    with Server("other", port=server.port):
        page.goto("/")
        assert_shows(300)
    page.close()


def test_the_printed_token_opens_the_page_and_its_videos(browser, served):
    with Server(served[1].library.with_name("index"), options=["--allow-host", "videos.invalid"]) as server:
        page = open_page(browser, server)
        assert page.goto("/").status == 403
        page.goto(server.address)
        search(page, "clip n3")
        assert "token" not in page.url
        assert number_shown(page, "#hits img") >= 0
        page.close()
