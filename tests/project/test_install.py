import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow  # pip fetches the build backend
@pytest.mark.vital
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
