"""Edits to a model's residual stream: applying, scoring and exporting them."""
