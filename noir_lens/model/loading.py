"""From a name or a folder to a TransformerLens model."""

import gc
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from noir_lens.core.messages import NoirLensError, check_choice, first_line, import_extra, notify
from noir_lens.core.storage import StrPath
from noir_lens.model.checkpoints import Checkpoint
from noir_lens.model.memory import check_room, free_bytes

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
    """A model from the Hugging Face hub or a local folder, with its weights unprocessed.

    It is a `HookedTransformer` if the installed TransformerLens has one and knows the name, and
    otherwise a `TransformerBridge`. By default it goes on a GPU if there is one, in the
    checkpoint's own precision, and else on the CPU in float32. `device="auto"` spreads the layers
    over all GPUs. `"name@revision"` is short for `revision=`. Only safetensors weights are read,
    and no code from the hub is run unless asked.
    """
    place = _checked_device(device)
    if dtype is not None:
        check_choice("dtype", dtype := str(dtype).removeprefix("torch."), _DTYPES)
    with _quietly():
        if load_in_4bit:
            import_extra("bitsandbytes", "4bit")
        source, revision = locate(name, revision)
        checkpoint = Checkpoint.find(source, revision=revision, trust_remote_code=trust_remote_code)
        own = torch.float32 if place == "cpu" else checkpoint.config.dtype or torch.float32
        precision = _DTYPES[dtype] if dtype else own
        size = checkpoint.size(precision, load_in_4bit)
        _check_fits(size, place, precision, load_in_4bit)

        special = load_in_4bit or checkpoint.is_quantised or trust_remote_code or place == "auto"
        hookable = not special and _hooked_knows(source)
        # A HookedTransformer is copied from the Hugging Face model, in main memory.
        hooked = hookable and 2 * size < free_bytes(torch.device("cpu"))
        tokenizer = checkpoint.tokenizer()
        plain = checkpoint.model("cpu" if hooked else place, precision, load_in_4bit)
        model = (_hooked if hooked else _bridged)(checkpoint, plain, tokenizer, place)
    if hookable and not hooked:
        notify(f"Loaded {source} as a TransformerBridge, which takes half the memory to load.")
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


def _check_fits(size: float, place: str, dtype: torch.dtype, in_4bit: bool) -> None:
    ways = ["dtype bfloat16"] * (dtype.itemsize > 2) + ["4-bit weights"] * (not in_4bit)
    way_out = f"use {' or '.join([*ways, 'a smaller model'])}"
    device = torch.device("cuda" if place == "auto" else place)
    if place == "auto":
        others = range(1, torch.cuda.device_count())
        size -= sum(free_bytes(torch.device("cuda", index)) for index in others)
    check_room(size, device, way_out)


def _hooked_knows(source: str) -> bool:
    try:
        from transformer_lens import HookedTransformer  # noqa: F401
        from transformer_lens import loading_from_pretrained as known
    except ImportError:
        return False
    # For some it would switch on remote code without being asked.
    unsafe = source.startswith(known.NEED_REMOTE_CODE_MODELS)
    return source in known.OFFICIAL_MODEL_NAMES and not unsafe


def _hooked(checkpoint: Checkpoint, plain: Any, tokenizer: Any, place: str) -> Any:
    from transformer_lens import HookedTransformer

    given = {"hf_model": plain, "tokenizer": tokenizer, "dtype": plain.dtype, "device": place}
    load = HookedTransformer.from_pretrained_no_processing
    return load(checkpoint.source, **given, **checkpoint.options)


def _bridged(checkpoint: Checkpoint, plain: Any, tokenizer: Any, place: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    plain.config.architectures = [type(plain).__name__]
    given = {"hf_model": plain, "tokenizer": tokenizer, "dtype": plain.dtype}
    given["device"] = None if place == "auto" else place
    try:
        return TransformerBridge.boot_transformers(checkpoint.source, **given, **checkpoint.options)
    except ValueError as error:
        raise NoirLensError(
            f"TransformerLens cannot run {checkpoint.source} ({first_line(error)}); "
            "upgrade it or choose another model."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' notes on options that the user did not choose, and leave no trace."""
    with ExitStack() as stack:
        if gc.isenabled():  # the imports make millions of objects and next to no garbage
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        # Without a handler of its own, `logging.warning` would give the root logger one for good.
        logging.root.addHandler(placeholder := logging.NullHandler())
        stack.callback(logging.root.removeHandler, placeholder)

        from transformers.utils.logging import set_tqdm_hook

        stack.callback(set_tqdm_hook, set_tqdm_hook(_patient_bar))
        yield


def _patient_bar(make: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Shows only in a terminal or notebook, and only when reading the weights takes a while."""
    return make(*args, **kwargs | {"delay": 3, "leave": False, "disable": None})
