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
    direct: Float[np.ndarray, "layer head"],
    opposing: Float[np.ndarray, "layer head"],
    donor: str,
    chosen: Sequence[tuple[int, int]] = (),
) -> go.Figure:
    """Three scores in logits, positive where a head helps. The `chosen` heads are outlined."""
    drawn = theme.figure(
        "How much each head helps the right answer",
        f"Attribution compares the head's output with that from {donor}."
        + " The chosen heads are outlined." * bool(chosen),
        reading="Each cell is one attention head. Blue heads help the right answer, and orange "
        "ones work against it. The first map counts a head's effect through all later layers, the "
        "second only what it writes straight to the output, and the third only its harmful part.",
        panels=["By every path: attribution", "By the direct path", "Its part against the answer"],
        height=theme.map_height(len(attribution)),
        horizontal_spacing=0.17,
        shared_yaxes=True,
    )
    for col, values in enumerate((attribution, direct, opposing), 1):
        theme.add_head_map(drawn, values, "Helps the answer (logits)", signed=True, col=col)
        theme.outline_heads(drawn, chosen, col=col)
    for trace in drawn.data[:-1]:
        trace.colorbar.title = None
    return drawn.update_yaxes(title=None).update_yaxes(title="Layer", col=1)


def relay_reads(reads: pd.DataFrame, n_layers: int, n_heads: int) -> go.Figure:
    """A map for each view, from a table of `layer`, `head`, `view` and `weight`."""
    drawn = theme.figure(
        "The heads that the relay reads",
        "The label is decodable from these heads, which does not show that the model uses them.",
        reading="Each cell is one attention head, read at the part of the prompt that its panel "
        "names. The darker it is, the more the steering relies on it.",
        panels=list(_VIEW_TITLES.values()),
        height=theme.map_height(n_layers),
        horizontal_spacing=0.03,
        shared_yaxes=True,
    )
    for col, view in enumerate(_VIEW_TITLES, 1):
        shares, seen = np.zeros((n_layers, n_heads)), reads[reads["view"] == view]
        shares[seen["layer"], seen["head"]] = 100 * seen["weight"]
        scale = {"zmax": 100 * reads["weight"].max(), "showscale": col == len(_VIEW_TITLES)}
        theme.add_head_map(drawn, shares, "% of the weight", col=col, **scale)
    return drawn.update_yaxes(title=None).update_yaxes(title="Layer", col=1)
