"""From a hub name or a folder to a Hugging Face model, or to the reason why not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.model.weights import check_files, check_loaded

_BYTES_IN_4BIT = 4.5 / 8  # with a float32 scale for every 64 weights
_HEADROOM = 1.1  # for buffers, the tokenizer and one short pass
# Layers that hold several matrices in one. The bridge splits a copy, so they cannot be packed.
_FUSED = ("c_attn", "query_key_value", "qkv_proj", "gate_up_proj", "Wqkv", "wqkv", "W_pack")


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
        with explained(source):
            config = AutoConfig.from_pretrained(source, **options)
        _check_kind(source, config)
        return cls(source, options, config)

    def bridge_bytes(self, dtype: torch.dtype, in_4bit: bool) -> float:
        """The most memory that the weights take while they are loaded into a bridge."""
        packable, total = self._linear_layers(), 0.0
        for name, weight in self._outline.named_parameters():
            owner = name.removesuffix(".weight")
            # bitsandbytes leaves the stacked matrices of experts alone; other formats pack them.
            packed = self.is_quantised and weight.ndim > 2
            packed |= (in_4bit or self.is_quantised) and packable.get(owner, False)
            copies = 2 if owner.endswith(_FUSED) else 1
            total += weight.numel() * (_BYTES_IN_4BIT if packed else copies * dtype.itemsize)
        return _HEADROOM * total

    def hooked_bytes(self, dtype: torch.dtype) -> float:
        """The same for a HookedTransformer, which is a copy in which nothing is tied."""
        sizes = [w.numel() for _, w in self._outline.named_parameters(remove_duplicate=False)]
        widest = max(dtype, self.config.dtype or torch.float32, key=lambda kind: kind.itemsize)
        # The unembedding is copied once more whenever it is used.
        return self.bridge_bytes(widest, False) + (sum(sizes) + max(sizes)) * dtype.itemsize

    @cached_property
    def _outline(self) -> Any:
        """The model with no memory behind its weights."""
        from transformers import AutoModelForCausalLM

        trust = self.options["trust_remote_code"]
        with explained(self.source), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=trust)

    def _linear_layers(self) -> dict[str, bool]:
        """Each linear layer's name, and whether it may be packed into 4 bits."""
        from transformers.pytorch_utils import Conv1D

        unembedding = self._outline.get_output_embeddings()
        return {
            name: not name.endswith(_FUSED) and layer is not unembedding
            for name, layer in self._outline.named_modules()
            if isinstance(layer, nn.Linear | Conv1D)
        }

    @property
    def is_quantised(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with explained(self.source, "tokenizer"):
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
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=[
                    n for n, packs in self._linear_layers().items() if not packs
                ],
            )
        with explained(self.source):
            check_files(self.source, self.config, options["revision"])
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
        check_loaded(self.source, self.config, report)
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


@contextmanager
def explained(source: str, part: str = "model") -> Iterator[None]:
    """Turn whatever a library raises into one line with a way out."""
    try:
        yield
    except NoirLensError:
        raise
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
