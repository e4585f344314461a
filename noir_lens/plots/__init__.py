"""Figures: arrays and tables in, a plotly figure out."""
