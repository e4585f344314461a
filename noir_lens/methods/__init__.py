"""The ways to find a steering from train examples. Importing a method is what lists it."""

from noir_lens.methods import deep_noir, relay, gradient, baselines  # noqa: F401, I001
from noir_lens.methods.discoveries import Discovery
from noir_lens.methods.interface import METHODS, Method, MethodChoice, choose_methods

__all__ = ["METHODS", "Discovery", "Method", "MethodChoice", "choose_methods"]
