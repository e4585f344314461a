"""From a name or a folder to a TransformerLens model."""

import gc
from pathlib import Path
from typing import Any

import torch

from noir_lens.core.messages import NoirLensError, check_choice, import_extra, notify
from noir_lens.core.storage import StrPath
from noir_lens.model.checkpoints import Checkpoint
from noir_lens.model.memory import check_room, free_bytes
from noir_lens.model.quiet import quietly
from noir_lens.model.wrapping import Unfit, bridged, hooked, hooked_knows

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: StrPath,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    load_in_4bit: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Load a model for TransformerLens, with its weights unprocessed.

    It is a `HookedTransformer` if the installed TransformerLens has one and knows the name, and
    otherwise a `TransformerBridge`. Only safetensors weights are read. A model is refused if
    TransformerLens does not reproduce the logits of its Hugging Face forward pass.

    Args:
        name: A name on the Hugging Face hub, perhaps followed by `@revision`, or a folder.
        device: By default a GPU if there is one. "auto" spreads the layers over all GPUs.
        dtype: By default float32 on a CPU, and the checkpoint's own on a GPU.
        revision: A branch, tag or commit on the hub.
        load_in_4bit: Whether to quantise the weights with bitsandbytes.
        trust_remote_code: Whether the model's own code from the hub may run.
    """
    place = _checked_device(device)
    if dtype is not None:
        check_choice("dtype", dtype := str(dtype).removeprefix("torch."), _DTYPES)
    with quietly():
        if load_in_4bit:
            import_extra("bitsandbytes", "4bit")
        source, revision = locate(name, revision)
        checkpoint = Checkpoint.find(source, revision=revision, trust_remote_code=trust_remote_code)
        own = torch.float32 if place == "cpu" else checkpoint.config.dtype or torch.float32
        precision = _DTYPES[dtype] if dtype else own
        _check_fits(checkpoint, place, precision, load_in_4bit)
        model = _wrapped(checkpoint, place, precision, load_in_4bit)
    if revision:  # a saved steering keeps this name, and is evaluated on it by default
        model.cfg.model_name += f"@{revision}"
    return model.eval()


def _checked_device(device: str | torch.device | None) -> str:
    if device is None or (device == "auto" and not torch.cuda.is_available()):
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return "auto" if device == "auto" else str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise NoirLensError(
            f"The device {str(device)!r} is not available here; use 'cpu', or leave it out."
        ) from error


def locate(name: StrPath, revision: str | None) -> tuple[str, str | None]:
    """A folder's absolute path, or a model's full name on the hub; and the revision."""
    from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES

    if not str(name).strip():
        raise NoirLensError("The model's name is empty; give a hub name or a folder, such as gpt2.")
    path = Path(name).expanduser()
    # A folder of results that happens to be called gpt2 must not hide the model.
    if (path / "config.json").is_file() or path.is_absolute() or str(name).startswith("."):
        if revision:
            raise NoirLensError(f"The folder {name} has no revisions; leave the revision out.")
        return str(path.resolve()), None
    short, _, named_revision = str(name).partition("@")
    # A HookedTransformer calls itself by the last part of its name.
    names = {full.rpartition("/")[2].lower(): full for full in OFFICIAL_MODEL_NAMES}
    names |= {a.lower(): full for full, aliases in MODEL_ALIASES.items() for a in (*aliases, full)}
    return names.get(short.lower(), short), revision or named_revision or None


def _check_fits(checkpoint: Checkpoint, place: str, dtype: torch.dtype, in_4bit: bool) -> None:
    device = torch.device("cuda" if place == "auto" else place)
    others = range(1, torch.cuda.device_count() if place == "auto" else 0)
    elsewhere = sum(free_bytes(torch.device("cuda", index)) for index in others)
    half = torch.bfloat16
    smaller = {"dtype bfloat16": checkpoint.bridge_bytes(half, in_4bit)}
    smaller["4-bit weights"] = checkpoint.bridge_bytes(dtype, in_4bit=True)
    fitting = [way for way, size in smaller.items() if size - elsewhere <= free_bytes(device)]
    if not fitting and checkpoint.bridge_bytes(half, True) - elsewhere <= free_bytes(device):
        fitting = ["dtype bfloat16 with 4-bit weights"]
    way_out = f"use {' or '.join([*fitting, 'a smaller model'])}"
    check_room(checkpoint.bridge_bytes(dtype, in_4bit) - elsewhere, device, way_out)


def _wrapped(checkpoint: Checkpoint, place: str, dtype: torch.dtype, in_4bit: bool) -> Any:
    """A HookedTransformer where one is known, fits and is right, and otherwise a bridge."""
    source, packed, reason = checkpoint.source, in_4bit or checkpoint.is_quantised, None
    special = packed or checkpoint.options["trust_remote_code"] or place == "auto"
    if not special and hooked_knows(source):
        try:
            # It is copied from the Hugging Face model, in main memory.
            room = min(free_bytes(torch.device("cpu")), 2 * free_bytes(torch.device(place)))
            if checkpoint.hooked_bytes(dtype) > room:
                raise Unfit("it takes more memory to load than is free")
            return hooked(checkpoint, place, dtype)
        except Unfit as error:
            reason = str(error)
        gc.collect()  # a discarded model refers to itself
    try:
        model = bridged(checkpoint, place, dtype, in_4bit)
    except Unfit as error:
        way_out = "use unquantised weights, " * packed + "use float32, " * (dtype.itemsize < 4)
        raise NoirLensError(
            f"TransformerLens cannot run {source} ({error}); {way_out}upgrade transformer-lens "
            "or choose another model."
        ) from error
    if reason:
        notify(f"Loaded {source} as a TransformerBridge, not a HookedTransformer: {reason}.")
    return model
