"""Readings of a model that change nothing: the logit lens and the heads' effects."""
