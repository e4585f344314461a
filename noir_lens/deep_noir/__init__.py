"""Deep Noir (Bobe et al., arXiv 2609.20722): one constant vector, found in five phases."""

from noir_lens.deep_noir.method import DeepNoirDiscovery, Settings, deep_noir

__all__ = ["DeepNoirDiscovery", "Settings", "deep_noir"]
