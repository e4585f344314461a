"""Making sure that a checkpoint's weights are safe to read, and that all of them were used."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from noir_lens.core.messages import NoirLensError

# What real checkpoints carry that plays no part in predicting the next token of a text.
_HARMLESS = re.compile(
    r"""
    \.(attn|attention)\.(bias|masked_bias|causal_mask)$       # causal masks
    | (^|\.)(inv_freq|cos_cached|sin_cached|position_ids)$    # tables of positions
    | (^|\.)(mtp(_\w+)?|v_head|multiple_choice_head)\.        # heads for other jobs
    | (^|\.)(vision_\w+|visual|audio_tower|multi_modal_projector)\.
    """,
    re.VERBOSE,
)


def check_files(source: str, config: Any, revision: str | None) -> None:
    """Raise unless transformers will find safetensors files, and nothing else.

    Left to itself it would unpickle what an index or a config names, and for a hub model without
    safetensors it would ask a service to convert it, or load an unmerged pull request.
    """
    from transformers.utils import cached_file

    def fetch(name: str) -> str | None:
        return cached_file(
            source, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )

    if fetch("adapter_config.json"):  # ignored or unpickled, depending on what is installed
        raise NoirLensError(
            f"{source} has an adapter_config.json; merge the adapter into the model, and save "
            "that to a new folder."
        )
    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        if name.endswith(".safetensors") and fetch(name):
            return
        if name.endswith(".safetensors.index.json") and (index := fetch(name)):
            shards = json.loads(Path(index).read_bytes())["weight_map"].values()
            if all(shard.endswith(".safetensors") for shard in shards):
                return
    raise SafetensorError("the weights are missing or pickled")


def check_loaded(source: str, config: Any, report: dict[str, Any]) -> None:
    """Refuse a model in which transformers made up a weight, or left one out."""
    if made_up := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        raise NoirLensError(
            f"{source} lacks the weight {min(made_up)} in the shape that its config.json "
            "asks for; download or save the whole model again."
        )
    if dropped := [key for key in report["unexpected_keys"] if not _is_harmless(key, config)]:
        raise NoirLensError(
            f"{source} has the weight {min(dropped)}, which the model in its config.json would "
            "drop; correct config.json, or save the model without that weight."
        )


def _is_harmless(key: str, config: Any) -> bool:
    # A head that predicts several tokens may be stored as further layers.
    text = config.get_text_config()
    further = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    in_head = any(f"layers.{text.num_hidden_layers + index}." in key for index in further)
    return in_head or bool(_HARMLESS.search(key))
