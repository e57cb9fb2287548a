"""The project is on no package index, so a hint that names it there would install a stranger's package or none."""

import re
from pathlib import Path

import pytest

from freezeframe.core.errors import ConfigError
from freezeframe.core.plugins import require

ROOT = Path(__file__).parents[1]
BY_NAME = re.compile(r"""freezeframe\[\w|install\s+(-\S+\s+)*["']?freezeframe(?![\w/-])""")


def test_no_hint_installs_the_project_by_its_name():
    assert BY_NAME.search("pip install -U 'freezeframe'")
    folders = ("freezeframe", "docs", "benchmarks", "scripts", "configs")
    files = [*ROOT.glob("*.md"), *(path for folder in folders for path in (ROOT / folder).rglob("*.*"))]
    texts = [path for path in files if path.suffix in (".py", ".md", ".jinja", ".yaml", ".html")]
    assert ROOT / "docs/exporting.md" in texts
    assert [path for path in texts if BY_NAME.search(path.read_text(encoding="utf-8"))] == []


def test_a_missing_extra_is_installed_from_the_checkout():
    with pytest.raises(ConfigError, match=r'checkout, run: pip install "\.\[onnx\]"'):
        require("no_such_package", "Exporting", extra="onnx")


def test_an_extra_that_needs_a_current_python_says_so(monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 8))
    with pytest.raises(ConfigError, match=r"package and Python 3\.10 or later"):
        require("no_such_package", "Transcribing", extra="speech")
