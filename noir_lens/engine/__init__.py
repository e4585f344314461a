"""One pass that records, and cheap what-if passes from that record."""

from noir_lens.engine.passes import traces
from noir_lens.engine.trace import VIEWS, Edit, Keep, Trace, view_weights

__all__ = ["VIEWS", "Edit", "Keep", "Trace", "traces", "view_weights"]
