"""Arrays and tables in, an ordinary plotly figure out."""

from noir_lens.plots.files import save_figure
from noir_lens.plots.heads import head_maps, relay_reads
from noir_lens.plots.scores import comparison, confusion, margin_spread, margins, move_margins
from noir_lens.plots.search import layer_ranking, magnitude_search, vectors
from noir_lens.plots.tokens import prompt_lens

__all__ = [
    "comparison",
    "confusion",
    "head_maps",
    "layer_ranking",
    "magnitude_search",
    "margin_spread",
    "margins",
    "move_margins",
    "prompt_lens",
    "relay_reads",
    "save_figure",
    "vectors",
]
