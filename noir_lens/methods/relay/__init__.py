"""The relay, this project's own method: an edit that depends on the input."""

from noir_lens.methods.relay.method import Relay, RelayDiscovery
from noir_lens.methods.relay.reader import Reader, cross_validated_reader
from noir_lens.methods.relay.wiring import RelaySteering

__all__ = ["Reader", "Relay", "RelayDiscovery", "RelaySteering", "cross_validated_reader"]
