"""The `noir-lens` command. Heavy imports stay inside the commands, so that --help is instant."""

from noir_lens.cli import discovery, instruments, steering, figures  # noqa: F401, I001
from noir_lens.cli import fingerprints, experiments, writing, runtimes  # noqa: F401
from noir_lens.cli.entry import app, main

__all__ = ["app", "main"]
