"""A virtual environment for each peer, since their requirements clash with ours."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIREMENTS = {
    "steering-vectors": ["steering-vectors==0.12.2", "torch"],
    # steerkit imports HookedTransformer, which TransformerLens 4 removed.
    "steerkit": ["steerkit==0.3.0", "transformer-lens>=3.9,<4", "transformers<5.24"],
}


def python_of(peer: str) -> Path:
    """The interpreter that has this peer and our version of torch, installed on first use."""
    folder, wanted = ROOT / f".venv-{peer}", REQUIREMENTS[peer]
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != wanted:
        print(f"Installing {peer} in {folder.name}.", file=sys.stderr)
        install = ["-m", "pip", "install", "-q", "--no-compile", f"torch=={version('torch')}"]
        for command in ([sys.executable, "-m", "venv", folder], [python, *install, *wanted]):
            subprocess.run(command, check=True, stdout=sys.stderr)
        receipt.write_text("\n".join(wanted))
    return python
