"""Studies: a grid of models, tasks, seeds and experiments, run cell by cell and resumable."""

from noir_lens.experiments.study.running import run_study
from noir_lens.experiments.study.table import Study

__all__ = ["Study", "run_study"]
