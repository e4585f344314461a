"""The experiments of the Deep Noir paper: baselines, ablations, washout, the audit, reasoning.

Each draws `folds` disjoint train sets from a task, as `compare` does, and scores all of them on
one balanced sample of the rest.
"""

from noir_lens.experiments.paper.ablations import Ablations, ablate
from noir_lens.experiments.paper.auditing import audit
from noir_lens.experiments.paper.reasoning import compare_on_questions
from noir_lens.experiments.paper.variants import Variants, compare_baselines
from noir_lens.experiments.paper.vulnerability import Audit
from noir_lens.experiments.paper.washout import Washout, measure_washout

__all__ = [
    "Ablations",
    "Audit",
    "Variants",
    "Washout",
    "ablate",
    "audit",
    "compare_baselines",
    "compare_on_questions",
    "measure_washout",
]
