"""Architecture fingerprints: where a model forms a decision, and where it can be corrected."""

from noir_lens.experiments.fingerprints.across_models import (
    FingerprintComparison,
    compare_fingerprints,
)
from noir_lens.experiments.fingerprints.one_model import Fingerprint, fingerprint
from noir_lens.experiments.fingerprints.one_run import Run
from noir_lens.experiments.fingerprints.topology import Topology, correction_topology

__all__ = [
    "Fingerprint",
    "FingerprintComparison",
    "Run",
    "Topology",
    "compare_fingerprints",
    "correction_topology",
    "fingerprint",
]
