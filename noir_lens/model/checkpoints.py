"""From a hub name or a folder to a Hugging Face model, or to the reason why not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from torch import nn

from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.model.steerable import shadowed

_BYTES_IN_4BIT = 4.5 / 8  # with a float32 scale for every 64 weights


@dataclass(frozen=True)
class Checkpoint:
    """A decoder-only model that has been found, and whose weights are yet to be read."""

    source: str
    options: dict[str, Any]
    config: Any

    @classmethod
    def find(cls, source: str, **options: Any) -> "Checkpoint":
        from transformers import AutoConfig

        if Path(source).is_absolute() and not Path(source, "config.json").is_file():
            raise NoirLensError(
                f"{source} is not a folder with a config.json; give the folder that "
                "save_pretrained wrote, with any adapter merged in."
            )
        with _explained(source):
            config = AutoConfig.from_pretrained(source, **options)
        _check_kind(source, config)
        return cls(source, options, config)

    def size(self, dtype: torch.dtype, in_4bit: bool) -> float:
        """The bytes that the weights will take."""
        from transformers import AutoModelForCausalLM

        trust = self.options["trust_remote_code"]
        with _explained(self.source), torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(self.config, trust_remote_code=trust)
        whole = {id(m.weight) for m in outline.modules() if isinstance(m, nn.Embedding)}
        whole.add(id(outline.get_output_embeddings().weight))
        packed = in_4bit or self.is_quantised
        return sum(
            w.numel() * (_BYTES_IN_4BIT if packed and id(w) not in whole else dtype.itemsize)
            for w in outline.parameters()
        )

    @property
    def is_quantised(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with _explained(self.source, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.source, **self.options)
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise ValueError("it has no vocabulary")
        if tokenizer.bos_token is not None and not getattr(tokenizer, "add_bos_token", True):
            # TransformerLens would load it again to set this, and from the main revision.
            tokenizer.add_bos_token = tokenizer.init_kwargs["add_bos_token"] = True
        return tokenizer

    def model(self, device: str, dtype: torch.dtype, in_4bit: bool) -> Any:
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        options = dict(self.options)
        if in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        # Even with `use_safetensors`, an index or a config can name a pickled file.
        with _explained(self.source), shadowed(torch, "load", _refuse_pickle):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.source,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                attn_implementation="eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        # These have been filled with random numbers.
        if bad := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
            raise NoirLensError(
                f"{self.source} lacks the weight {min(bad)} in the shape that its config.json "
                "asks for; download or save the whole model again."
            )
        for module in model.modules():
            # On some CPUs bitsandbytes would repack the weights for a kernel with no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model


def _check_kind(source: str, config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    kind = (config.architectures or [MASKED.get(config.model_type, "ForCausalLM")])[0]
    causal = kind.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if config.is_encoder_decoder or not causal:
        kind = kind if config.architectures else f"{config.model_type} model"
        raise NoirLensError(
            f"{source} is a {kind}, not a decoder-only language model; choose one, such as gpt2."
        )
    # TransformerLens would run pip to get it.
    if hasattr(config, "vision_config") and not find_spec("torchvision"):
        raise NoirLensError(f"{source} also reads images; run pip install torchvision to load it.")


def _refuse_pickle(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise SafetensorError("the weights are pickled, not safetensors")


@contextmanager
def _explained(source: str, part: str = "model") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise anything, a bare Exception included
        raise NoirLensError(_reason(source, part, error)) from error


def _reason(source: str, part: str, error: Exception) -> str:
    text = str(error).replace(source, "").lower()
    if "gated repo" in text:
        return (
            f"{source} is gated; accept its terms at https://huggingface.co/{source} "
            "and run `hf auth login`."
        )
    if "trust_remote_code" in text:
        return (
            f"{source} needs code from its authors; read it, then pass trust_remote_code=True "
            "or --trust-remote-code."
        )
    if "not a valid git identifier" in text:
        return f"{source} has no such revision; see https://huggingface.co/{source} for a list."
    if "not a valid model identifier" in text:
        return (
            f"There is no folder or public model {source!r}; check the name, or run "
            "`hf auth login` if the model is private."
        )
    if "couldn't connect" in text:
        return (
            f"{source} is not downloaded and the hub cannot be reached; check the name and the "
            "connection, or give a local folder."
        )
    if isinstance(error, SafetensorError) or "safetensors" in text:
        return (
            f"{source} has no readable safetensors weights, and pickled ones are never opened; "
            "download it again, or save it with save_pretrained."
        )
    if isinstance(error, ImportError):
        way_out = "install what it needs"
    elif "memory" in text or isinstance(error, MemoryError):
        way_out = "free some memory, or choose a smaller model"
    elif Path(source).is_dir():
        way_out = f"save the {part} there again"
    else:
        way_out = "check the name and the connection, or give a local folder"
    return f"Cannot load the {part} of {source} ({first_line(error)}); {way_out}."
