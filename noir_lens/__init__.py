"""See where a language model's decision crystallizes, steer it, and prove the gain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from noir_lens.core.messages import NoirLensError as NoirLensError
    from noir_lens.core.storage import load as load
    from noir_lens.engine.recording import record as record
    from noir_lens.experiments.comparison import compare as compare
    from noir_lens.experiments.comparison import cross_validate as cross_validate
    from noir_lens.experiments.fingerprints import compare_fingerprints as compare_fingerprints
    from noir_lens.experiments.fingerprints import fingerprint as fingerprint
    from noir_lens.experiments.paper import audit as audit
    from noir_lens.experiments.study import run_study as run_study
    from noir_lens.experiments.sweeps import sweep as sweep
    from noir_lens.instruments.differences import diff as diff
    from noir_lens.instruments.heads import head_scores as head_scores
    from noir_lens.instruments.lens import chronometry as chronometry
    from noir_lens.instruments.patching import patch as patch
    from noir_lens.instruments.patterns import attention as attention
    from noir_lens.instruments.tuned import fit_lens as fit_lens
    from noir_lens.methods.contrasts import contrast as contrast
    from noir_lens.methods.fitting import discover as discover
    from noir_lens.model.loading import load_model as load_model
    from noir_lens.readers import load_task as load_task
    from noir_lens.steering.evaluation import evaluate as evaluate
    from noir_lens.steering.export import export_gguf as export_gguf
    from noir_lens.steering.prediction import predict as predict
    from noir_lens.tasks.completions import Completions as Completions
    from noir_lens.tasks.task import Task as Task

__version__ = "0.1.0"

# Names are imported on first use: torch and TransformerLens take seconds to load.
_HOMES = {
    "Completions": "tasks.completions",
    "NoirLensError": "core.messages",
    "Task": "tasks.task",
    "attention": "instruments.patterns",
    "audit": "experiments.paper",
    "chronometry": "instruments.lens",
    "compare": "experiments.comparison",
    "compare_fingerprints": "experiments.fingerprints",
    "contrast": "methods.contrasts",
    "cross_validate": "experiments.comparison",
    "diff": "instruments.differences",
    "discover": "methods.fitting",
    "evaluate": "steering.evaluation",
    "export_gguf": "steering.export",
    "fingerprint": "experiments.fingerprints",
    "fit_lens": "instruments.tuned",
    "head_scores": "instruments.heads",
    "load": "core.storage",
    "load_model": "model.loading",
    "load_task": "readers",
    "patch": "instruments.patching",
    "predict": "steering.prediction",
    "record": "engine.recording",
    "run_study": "experiments.study",
    "sweep": "experiments.sweeps",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'noir_lens' has no attribute {name!r}")
    return getattr(import_module(f"noir_lens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
