"""Deep Noir (Bobe et al., arXiv 2609.20722): one constant vector, found in five phases."""

from noir_lens.methods.deep_noir.findings import DeepNoirDiscovery
from noir_lens.methods.deep_noir.method import DeepNoir

__all__ = ["DeepNoir", "DeepNoirDiscovery"]
