import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow  # pip fetches the build backend
def test_the_wheel_holds_the_whole_package_and_the_command(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(command, check=True)
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        held = set(wheel.namelist())
        (entry_points,) = (name for name in held if name.endswith("entry_points.txt"))
        assert b"noir-lens = noir_lens.cli:main" in wheel.read(entry_points)
    files = (f for f in ROOT.glob("noir_lens/**/*") if f.is_file() and f.suffix != ".pyc")
    package = {file.relative_to(ROOT).as_posix() for file in files}
    assert {"noir_lens/py.typed", "noir_lens/data/sentiment.csv"} <= package
    assert {name for name in held if ".dist-info/" not in name} == package


@pytest.mark.slow  # pip fetches some twenty packages
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="some floors have no newer wheels")
def test_the_lowest_versions_that_are_allowed_work(tmp_path):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.match(r"([\w-]+)>=([\d.]+)", need).groups() for need in needs)
    del floors["torch"]  # another would take gigabytes, so it is borrowed from this environment
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, pins = tmp_path / "venv/bin/python", map("==".join, floors.items())
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *pins], check=True)
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))}
    script = Path(__file__).with_name("first_run.py")
    subprocess.run([python, script], cwd=tmp_path, env=os.environ | paths, check=True)
