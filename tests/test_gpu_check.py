"""`scripts.gpu_check`, without its long steps."""

import os
import subprocess
import sys
import time
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import gpu_check
from scripts.gpu_check import Step


def write_wheel(folder, name, version="1.0", requires=()):
    about = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "FROM_A_WHEEL = True")
        wheel.writestr(f"{about}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {one}" for one in requires)]))
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.fixture
def check(monkeypatch, tmp_path):
    def call(steps, packages=(), wheels=None, seconds=60):
        monkeypatch.setattr(gpu_check, "PACKAGES", packages)
        monkeypatch.setattr(gpu_check, "steps_for", lambda *_: steps)
        return gpu_check.check("cpu", "fp32", wheels, tmp_path / "site", time.monotonic() + seconds)

    return call


def test_only_missing_packages_come_from_wheels(check, tmp_path):
    write_wheel(tmp_path, "absent_here", requires=["absent_too", "numpy"])
    write_wheel(tmp_path, "absent_too")
    write_wheel(tmp_path, "numpy", "999")
    step = Step("import", ["-c", "import absent_here, absent_too, numpy; numpy.zeros(1)"])
    with pytest.raises(SystemExit, match=r"lacks absent_here\..*pip download --dest wheels absent_here`"):
        check([step], ["numpy", "absent_here"])
    assert check([step], ["numpy", "absent_here"], wheels=tmp_path)
    assert gpu_check.missing(["absent_here"], tmp_path / "elsewhere") == ["absent_here"]


def test_a_step_that_fails_or_cannot_run_does_not_hide_the_others(check, capfd):
    steps = [
        Step("first", ["-c", "raise SystemExit(3)"]),
        Step("second", ["-c", ""], needs=["absent_here"]),
        Step("third", ["-c", "print('a figure')"]),
        Step("fourth", ["-c", "import time; time.sleep(600)"]),
        Step("fifth", ["-c", ""]),
    ]
    assert not check(steps, seconds=5)
    out = capfd.readouterr().out
    assert out.index("a figure") < out.index("== fourth")
    outcomes = [
        "first: failed with status 3",
        "second: not run: this",
        "third: passed",
        "fourth: stopped",
        "fifth: not",
    ]
    assert all(line.startswith(outcome) for line, outcome in zip(out.splitlines()[-5:], outcomes))


def test_a_step_does_not_outlive_a_check_that_is_terminated():
    step = Step("long", ["-c", "import os, time; print('pid', os.getpid()); time.sleep(600)"])
    program = f"from scripts import gpu_check as g; Step = g.Step; g.steps_for = lambda *_: [{step}]; g.main()"
    command = [sys.executable, "-c", program, "--device", "cpu"]
    with subprocess.Popen(command, cwd=gpu_check.CHECKOUT, stdout=subprocess.PIPE, text=True) as process:
        child = next(int(line.split()[1]) for line in process.stdout if line.startswith("pid"))
        process.terminate()
        assert process.wait(30) == 143
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_it_collects_the_tests_of_devices_and_not_those_that_need_a_browser_or_a_server():
    names = {Path(file).name for file in gpu_check.device_test_files()}
    assert {"test_devices.py", "test_learning.py", "test_torchrun.py"} <= names
    assert not names & {"test_page.py", "test_server.py", "test_gpu_check.py"}


def test_those_tests_are_collected_without_the_packages_that_it_does_not_ask_for():
    required = [Requirement(line).name for line in metadata.requires("freezeframe") if "extra ==" not in line]
    present = map(canonicalize_name, [*gpu_check.PACKAGES, "fsspec", "eval_type_backport"])
    absent = [name.replace("-", "_") for name in set(map(canonicalize_name, required)).difference(present)]
    assert "pysubs2" in absent
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(sys.argv[1:]))"
    command = [
        sys.executable,
        "-c",
        program,
        "--collect-only",
        "-q",
        "-o",
        "addopts=",
        "-m",
        "cuda",
        *gpu_check.device_test_files(),
    ]
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # Plugins look at every module.
    collected = subprocess.run(command, cwd=gpu_check.CHECKOUT, env=variables, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout + collected.stderr
