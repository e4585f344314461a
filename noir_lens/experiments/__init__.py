"""Experiments on steering: the comparison with controls, and those of the Deep Noir paper."""
