"""Deep Noir (Bobe et al., arXiv 2609.20722): one constant vector, found in five phases."""

from noir_lens.methods.deep_noir.method import DeepNoirDiscovery, Settings, find_vector

__all__ = ["DeepNoirDiscovery", "Settings", "find_vector"]
