"""The files of ../shared/data/awkward, against the results that come with them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import freezeframe
from freezeframe.datasets import Source
from freezeframe.datasets.errors import check_clips
from freezeframe.datasets.opening import open_whole
from freezeframe.datasets.settings import DataSettings
from freezeframe.media.reading import Reader
from tests.conftest import SHARED

pytestmark = pytest.mark.shared
FOLDER = SHARED / "data/awkward"
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if FOLDER.is_dir() else {}


def cases(key):
    return [pytest.param(name, facts, id=name) for name, facts in EXPECTED.items() if name != "_how" and key in facts]


@pytest.mark.parametrize(("name", "facts"), cases("frame_numbers"))
def test_frames(name, facts):
    frames = freezeframe.read_frames(FOLDER / name, 8).permute(0, 2, 3, 1).numpy().astype(float)
    height, width = frames.shape[1:3]
    assert [height, width] == facts["size"]
    bits = frames[:, height // 4, ((np.arange(10) + 0.5) * width / 10).astype(int)].mean(axis=-1) > 100
    np.testing.assert_allclose(bits @ (1 << np.arange(10))[::-1], facts["frame_numbers"], atol=facts.get("within", 0))
    patches = frames[0, 3 * height // 4, ((np.arange(4) + 0.5) * width / 4).astype(int)]
    if "patches" in facts:
        np.testing.assert_allclose(patches, facts["patches"], atol=14)
    if "saturation" in facts:
        assert (np.ptp(patches, axis=1) / patches.max(axis=1) >= np.array(facts["saturation"]) - 0.1).all()
    if "seconds" in facts:
        assert Reader().duration(str(FOLDER / name)) == pytest.approx(facts["seconds"], abs=0.5)


@pytest.mark.parametrize(("name", "facts"), cases("videos"))
def test_tables(name, facts):
    catalogue = open_whole(Source(path=str(FOLDER / name)), 0)
    assert not check_clips(catalogue, DataSettings())["skipped"]
    # These facts count files, of which a table with times has several segments.
    assert (len(catalogue.files[0]), len(catalogue.captions)) == (facts["videos"], facts["captions"])


@pytest.mark.parametrize(("name", "facts"), cases("indexed"))
def test_libraries(name, facts, trained, close_folder):
    if "closed" in facts:
        close_folder(FOLDER / name / facts["closed"])
    freezeframe.make_index(trained, FOLDER / name, "index")
    index = freezeframe.open_index("index")
    found = {Path(hit["path"]).relative_to(index.library) for hit in index.search("kite", 99)}
    assert sorted(map(str, found)) == facts["indexed"]


@pytest.mark.parametrize(("name", "facts"), cases("same_vector"))
def test_tokenizers(name, facts, siglip):
    shutil.copytree(siglip, "model")
    for path in (FOLDER / name).iterdir():
        shutil.copyfile(path, f"model/{path.name}")
    vectors = freezeframe.load("model").encode_text(facts["same_vector"])
    assert (vectors == vectors[0]).all()
