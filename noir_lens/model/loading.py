"""From a name or a folder to a TransformerLens model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from noir_lens.messages import NoirLensError, check_choice, first_line, import_extra
from noir_lens.storage import StrPath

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
    over all GPUs. Only safetensors weights are read, and no code from the hub is run unless asked.
    """
    place = _checked_device(device)
    if isinstance(dtype, str):
        check_choice("dtype", dtype, _DTYPES)
    precision = _DTYPES[dtype] if isinstance(dtype, str) else dtype
    precision = precision or (torch.float32 if place == "cpu" else None)
    if load_in_4bit:
        import_extra("bitsandbytes", "4bit")

    folder = Path(name).expanduser()
    hooked_name = None if folder.is_dir() else _hooked_name(str(name))
    source = str(folder) if folder.is_dir() else hooked_name or str(name)
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    # Building a model draws from the global generator, which is the user's.
    with _quietly(), torch.random.fork_rng(devices=[]):
        hooked = hooked_name is not None and not load_in_4bit and place != "auto"
        model, tokenizer = _fetch(
            source, "cpu" if hooked else place, precision, load_in_4bit, options
        )
        shared = {"hf_model": model, "tokenizer": tokenizer, "dtype": model.dtype}
        if hooked:
            from transformer_lens import HookedTransformer

            load = HookedTransformer.from_pretrained_no_processing
            return load(source, device=place, **shared).eval()
        from transformer_lens.model_bridge import TransformerBridge

        try:
            boot = TransformerBridge.boot_transformers
            return boot(source, device=model.device, **shared, **options).eval()
        except ValueError as error:
            raise NoirLensError(
                f"TransformerLens cannot run {source} ({first_line(error)}); "
                "upgrade it or choose another model."
            ) from error


def _checked_device(device: str | torch.device | None) -> str:
    if device is None or (device == "auto" and not torch.cuda.is_available()):
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return "auto" if device == "auto" else str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise NoirLensError(
            f"The device {str(device)!r} is not available here; use 'cpu', or leave it out."
        ) from error


def _hooked_name(name: str) -> str | None:
    """The hub name that HookedTransformer has for a model, if it can load it safely."""
    try:
        from transformer_lens import HookedTransformer  # noqa: F401
        from transformer_lens import loading_from_pretrained as known

        official = str(known.get_official_model_name(name))
    except (ImportError, ValueError):
        return None
    # For these it would switch on remote code without being asked.
    return None if official.startswith(known.NEED_REMOTE_CODE_MODELS) else official


def _fetch(
    source: str, device: str, dtype: torch.dtype | None, in_4bit: bool, options: dict[str, Any]
) -> tuple[Any, Any]:
    import transformers
    from safetensors import SafetensorError

    try:
        config = transformers.AutoConfig.from_pretrained(source, **options)
        _check_decoder_only(source, config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        if in_4bit:
            quantization = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype or config.dtype,
            )
            options = options | {"quantization_config": quantization}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype or "auto",
            device_map=device,
            use_safetensors=True,
            attn_implementation="eager",
            output_loading_info=True,
            **options,
        )
    except NoirLensError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise NoirLensError(_why_not_loaded(source, error)) from error
    if report["missing_keys"]:  # they would be filled with random numbers
        raise NoirLensError(
            f"{source} lacks the weight {min(report['missing_keys'])}; "
            "choose a complete causal language model."
        )
    return model, tokenizer


def _check_decoder_only(source: str, config: Any) -> None:
    kinds = config.architectures or ["ForCausalLM"]
    causal = kinds[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if config.is_encoder_decoder or not causal:
        raise NoirLensError(
            f"{source} is a {kinds[0]}, and encoder models and classifiers do not continue text; "
            "choose a decoder-only language model, such as gpt2."
        )


def _why_not_loaded(source: str, error: Exception) -> str:
    text = str(error).lower()
    if "gated" in text:
        return (
            f"{source} is gated; accept its terms at https://huggingface.co/{source} "
            "and run `hf auth login`."
        )
    if "trust_remote_code" in text:
        return f"{source} needs code from its authors; read it, then allow trust_remote_code."
    if "safetensors" in text:
        return f"{source} has no readable safetensors weights; convert or download them again."
    return (
        f"Cannot load the model {source!r} ({first_line(error)}); check the name and the "
        "connection, run `hf auth login` if it is private, or give a local folder."
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' notes on a load whose options the user did not choose."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
