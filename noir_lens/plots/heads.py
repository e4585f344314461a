"""Maps over every layer and head."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme

_VIEW_TITLES = {
    "answer": "Answer position",
    "text": "Mean over the text",
    "question": "Mean over the question",
    "end": "Just after the text",
}


def head_maps(
    attribution: Float[np.ndarray, "layer head"],
    adversarial_strength: Float[np.ndarray, "layer head"],
    chosen: Sequence[tuple[int, int]] = (),
) -> go.Figure:
    """Both head scores in logits, with the `chosen` (layer, head) pairs outlined."""
    drawn = theme.figure(
        "What each head does to the right answer's margin",
        "The chosen heads are outlined." if chosen else "",
        panels=["Attribution, given the rival class's output", "Adversarial strength"],
        height=_height(attribution.shape[1]),
        horizontal_spacing=0.2,
    )
    theme.add_head_map(drawn, attribution, "logits", signed=True)
    theme.add_head_map(drawn, adversarial_strength, "logits", col=2)
    for col in (1, 2):
        theme.outline_heads(drawn, chosen, col=col)
    return drawn


def relay_reads(reads: pd.DataFrame, n_layers: int, n_heads: int) -> go.Figure:
    """A map for each view, from a table of `layer`, `head`, `view` and `weight`."""
    drawn = theme.figure(
        "The heads that the relay reads",
        "The label is decodable from these heads, which does not show that the model uses them.",
        panels=list(_VIEW_TITLES.values()),
        height=_height(n_heads),
        horizontal_spacing=0.03,
        shared_yaxes=True,
    )
    for col, view in enumerate(_VIEW_TITLES, 1):
        shares, seen = np.zeros((n_layers, n_heads)), reads[reads["view"] == view]
        shares[seen["layer"], seen["head"]] = 100 * seen["weight"]
        scale = {"zmax": 100 * reads["weight"].max(), "showscale": col == len(_VIEW_TITLES)}
        theme.add_head_map(drawn, shares, "% of the weight", col=col, **scale)
    return drawn.update_yaxes(title=None).update_yaxes(title="Head", col=1)


def _height(n_heads: int) -> int:
    return 150 + int(np.clip(18 * n_heads, 170, 320))
