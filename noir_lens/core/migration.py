"""Reading files of format 1, which named each kind by its Python class."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]

_TAGS = {
    "Ablations": "ablations",
    "Attack": "audit-attack",
    "Audit": "audit",
    "Chronometry": "chronometry",
    "Comparison": "comparison",
    "ConstantSteering": "constant-steering",
    "DeepNoirDiscovery": "deep-noir-discovery",
    "Direction": "direction",
    "Evaluation": "evaluation",
    "Fingerprint": "fingerprint",
    "FingerprintComparison": "fingerprint-comparison",
    "HeadScores": "head-scores",
    "LayerRanking": "layer-ranking",
    "Origin": "origin",
    "Outcome": "study-outcome",
    "Place": "study-place",
    "Point": "audit-point",
    "PromptFormat": "prompt-format",
    "PromptLens": "prompt-lens",
    "Reader": "relay-reader",
    "RelayDiscovery": "relay-discovery",
    "RelaySteering": "relay-steering",
    "Run": "fingerprint-run",
    "Signature": "signature",
    "Study": "study",
    "Topology": "topology",
    "Variants": "variants",
    "Washout": "washout",
}


def _origin(fields: Fields) -> Fields:
    """Only exact repeats of the train texts can be known."""
    return fields | dict.fromkeys(("train_cores", "train_prompts"), np.empty(0, np.int64))


def _comparison(fields: Fields) -> Fields:
    """The recommendation was not saved, but followed from the train accuracies by this rule."""
    for method in ("relay", "deep-noir"):
        found = fields["discoveries"][method][0]
        to_beat = max(found.unsteered_train_accuracy, 1 / len(found.steering.classes))
        if found.helps and found.train_accuracy > to_beat:
            return fields | {"recommended": method}
    return fields | {"recommended": "unsteered"}


def _relay_steering(fields: Fields) -> Fields:
    """Its strength, in logits, was called a magnitude."""
    return {"strength" if name == "magnitude" else name: value for name, value in fields.items()}


def _prompt_format(fields: Fields) -> Fields:
    """Its one field was {text}, so braces round any other name are doubled to stay literal."""

    def literal(match: re.Match[str]) -> str:
        more = min(len(match[1]), len(match[3])) - (match[2] == "text")
        return "{" * more + match[0] + "}" * more

    template = fields["template"]
    template = template and re.sub(r"(\{+)([^\W\d](?:[\w .-]*\w)?)(\}+)", literal, template)
    return fields | {"template": template, "keeps_end": False, "finds_answer": False}


_UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "origin": _origin,
    "prompt-format": _prompt_format,
    "comparison": _comparison,
    "relay-steering": _relay_steering,
}


def from_format_1(name: str, fields: Fields) -> tuple[str, Fields]:
    """The tag and fields that an object of format 1 has today. Its parts are upgraded already."""
    tag = _TAGS[name]
    return tag, _UPGRADES.get(tag, dict)(fields)
