"""Commands that steer what a model writes."""

from typing import Annotated

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import AsJson, ModelOptions, OutputOptions, Seed, command
from noir_lens.cli.output import show
from noir_lens.cli.steering import SavedSteering
from noir_lens.core.messages import check_choice, notify


@command
def contrast(
    toward: Annotated[str, Argument(help="A file of texts to write like, or a label of --data.")],
    away: Annotated[str, Argument(help="The same, of texts not to write like.")],
    model: ModelOptions,
    output: OutputOptions,
    data: Annotated[str | None, Option(help="Labelled texts, as `discover` reads them.")] = None,
    max_texts: Annotated[int, Option(min=2, help="Draw at most this many of each side.")] = 50,
    prompts: Annotated[str | None, Option(help="A file of prompts to set the strength on.")] = None,
    max_perplexity: Annotated[float, Option(help="As a multiple of the unsteered one.")] = 1.25,
    chat: Annotated[bool | None, Option(help="Write in the model's chat format.")] = None,
    seed: Seed = 0,
) -> None:
    """Find a steering of what the model writes, with its layers and strength."""
    from noir_lens.core.sampling import seeded
    from noir_lens.readers import load_task, load_texts

    if data:
        table = load_task(data).to_frame()
        for label in (toward, away):
            check_choice("label", label, sorted(set(table["label"])))
        sides = [table["text"][table["label"] == label].tolist() for label in (toward, away)]
    else:
        sides = [load_texts(toward), load_texts(away)]
    if max(map(len, sides)) > max_texts:
        notify(f"Drawing at most {max_texts} texts of each side; --max-texts changes that.")
    drawn = [
        [x[row] for row in sorted(seeded(seed).permutation(len(x))[:max_texts])] for x in sides
    ]
    probes = load_texts(prompts) if prompts else None
    files = {"contrast": "contrast.safetensors"}
    folder = output.folder("contrast", files, toward, away, data, prompts)
    found = nl.contrast(
        model.load(), *drawn, prompts=probes, max_perplexity=max_perplexity, chat=chat, seed=seed
    )
    facts = {"layers": found.layers, "kl": found.kl, "perplexity_ratio": found.perplexity_ratio}
    written = folder.write({"contrast": found.save})
    show(output.as_json, found.summary(), found.overview(), written, **facts)


@command
def generate(
    steering: SavedSteering,
    prompts: Annotated[list[str], Argument(help="Texts to continue, or messages to reply to.")],
    model: ModelOptions,
    scale: Annotated[
        list[float] | None, Option(help="Multiplies the steering; repeat it.  [default: 0 and 1]")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="End a text here at the latest.")] = 32,
    top_k: Annotated[int, Option(min=0, help="Draw from so many tokens; 0 is all.")] = 50,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Write text with a saved steering, and without it."""
    import pandas as pd

    from noir_lens.steering import writing
    from noir_lens.steering.base import steering_of

    saved = steering_of(nl.load(steering))
    loaded = model.load(saved.origin.model)
    rows: list[tuple[str, float, str]] = []
    options = {"max_new_tokens": max_new_tokens, "top_k": top_k, "seed": seed}
    for one in scale or (0.0, 1.0):
        texts = writing.generate(loaded, saved, prompts, scale=one, **options)
        rows += zip(prompts, [one] * len(texts), texts, strict=True)
    table = pd.DataFrame(rows, columns=["prompt", "scale", "text"])
    if as_json:
        show(as_json, f"Wrote {len(table)} texts.", table, {})
        return
    for prompt, written in table.groupby("prompt", sort=False):
        print(prompt, *(f"{x.scale:6g}  {x.text!r}" for x in written.itertuples()), sep="\n")
