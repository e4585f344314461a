"""Commands that draw saved results."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import Overwrite, command
from noir_lens.cli.places import RunFolder, check_file
from noir_lens.core.messages import NoirLensError, listing


@command
def plot(
    files: Annotated[
        list[Path], Argument(help="A saved result, or several chronometries or fingerprints.")
    ],
    out: Annotated[
        Path | None,
        Option(help="A .html, .png, .svg or .pdf file.  [default: a page in noir-lens-out/]"),
    ] = None,
    size: Annotated[
        str | None, Option(help="For a paper: column (3.25 inches wide) or page (6.75).")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw saved results. Needs no model."""
    from noir_lens.plots.files import checked_suffix, save_figure

    def draw(path: Path) -> Path:
        return save_figure(_figure([nl.load(file) for file in files], size), path)

    if out:
        checked_suffix(out)
        check_file(out, overwrite, files)
        written = draw(out)
    else:
        folder = RunFolder(None, "plot", {"figure": f"{files[0].stem}.html"})
        written = folder.write({"figure": draw})["figure"]
    print(f"Wrote {written}")


def _figure(results: list[Any], size: str | None) -> Any:
    first, *others = results
    kinds = sorted({type(result).__name__ for result in results})
    if not hasattr(first, "plot"):
        raise NoirLensError(f"A {type(first).__name__} has no figure; give a saved result.")
    if not others or set(kinds) <= {"Chronometry", "CompletionChronometry"}:
        return first.plot(*others, size=size)
    if kinds == ["Fingerprint"]:
        from noir_lens.experiments.fingerprints import compare_fingerprints

        return compare_fingerprints(results).plot(size=size)
    raise NoirLensError(
        f"These files hold {listing(kinds)}, and only chronometries, or fingerprints, can share "
        "a figure; plot them one at a time."
    )
