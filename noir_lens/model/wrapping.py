"""From a checkpoint to a TransformerLens model that is known to give the same logits."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noir_lens.core.messages import first_line
from noir_lens.model.checkpoints import Checkpoint, explained
from noir_lens.model.kernels import widened_products

_SENTENCE = "When Mary and John went to the store on a cold day in May, John gave 3 apples to Mary."
_MOST_TOKENS = 16
# How far rounding alone may move a position's logits on average, as a share of their length.
_TOLERANCES = {torch.float32: 5e-5, torch.float16: 0.015, torch.bfloat16: 0.075}


class Unfit(Exception):
    """One of TransformerLens's two classes cannot stand in for this model. The message says why."""


def hooked_knows(source: str) -> bool:
    try:
        from transformer_lens import HookedTransformer  # noqa: F401
        from transformer_lens import loading_from_pretrained as known
    except ImportError:
        return False
    # For some it would switch on remote code without being asked.
    unsafe = source.startswith(known.NEED_REMOTE_CODE_MODELS)
    return source in known.OFFICIAL_MODEL_NAMES and not unsafe


def hooked(checkpoint: Checkpoint, place: str, dtype: torch.dtype) -> Any:
    """As `from_pretrained_no_processing`, which prints, and holds every weight in float32 too."""
    from transformer_lens import HookedTransformer
    from transformer_lens import loading_from_pretrained as known

    tokenizer, plain = checkpoint.tokenizer(), checkpoint.model("cpu", dtype, in_4bit=False)
    tokens, expected = _reference(checkpoint.source, plain, tokenizer)
    try:
        given = {"hf_cfg": plain.config.to_dict(), "device": "cpu", "dtype": dtype}
        cfg = known.get_pretrained_model_config(checkpoint.source, **given, **checkpoint.options)
        if cfg.original_architecture != type(plain).__name__:  # it might fetch pickled weights
            raise Unfit(f"it takes the model for a {cfg.original_architecture}")
        weights = known.get_pretrained_state_dict(
            checkpoint.source, cfg, plain.requires_grad_(False), dtype
        )
        del plain  # each of its weights is now freed as soon as it has been copied
        model = HookedTransformer(cfg, tokenizer)
        for name, weight in model.state_dict().items():
            weight.copy_(weights.pop(name, weight))
        _check_logits(model, tokens, expected, dtype)
    except Exception as error:
        raise Unfit(first_line(error)) from error
    return model if place == "cpu" else model.to(place, print_details=False)


def bridged(checkpoint: Checkpoint, place: str, dtype: torch.dtype, in_4bit: bool) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    tokenizer, plain = checkpoint.tokenizer(), checkpoint.model(place, dtype, in_4bit)
    tokens, expected = _reference(checkpoint.source, plain, tokenizer)  # wrapping changes `plain`
    plain.config.architectures = [type(plain).__name__]
    given = {"hf_model": plain, "tokenizer": tokenizer, "dtype": plain.dtype, **checkpoint.options}
    given["device"] = None if place == "auto" else place
    try:
        with _NoRandomWeights():
            model = TransformerBridge.boot_transformers(checkpoint.source, **given)
        _check_logits(model, tokens, expected, dtype)
    except Exception as error:
        raise Unfit(first_line(error)) from error
    return model


def _reference(
    source: str, plain: Any, tokenizer: Any
) -> tuple[Int[Tensor, "1 pos"], Float[Tensor, "pos vocab"]]:
    """A few tokens, and the logits that the checkpoint's own forward pass gives them."""
    context = getattr(plain.config, "max_position_embeddings", None) or _MOST_TOKENS
    ids = tokenizer.encode(_SENTENCE, add_special_tokens=False)[: min(context, _MOST_TOKENS)]
    with explained(source), torch.no_grad(), widened_products():
        tokens = torch.tensor([ids], device=plain.device)
        logits = plain(tokens, use_cache=False).logits[0].float()
        if logits.isnan().any():  # in float16 plain attention can overflow where this kind does not
            plain.set_attn_implementation("sdpa")
            logits = plain(tokens, use_cache=False).logits[0].float()
            plain.set_attn_implementation("eager")
    return tokens, logits


def _check_logits(
    model: Any,
    tokens: Int[Tensor, "1 pos"],
    expected: Float[Tensor, "pos vocab"],
    dtype: torch.dtype,
) -> None:
    with torch.no_grad(), widened_products():
        gaps = model.eval()(tokens)[0].to(expected) - expected
    if not gaps.isfinite().all():
        raise Unfit(f"its logits are not finite numbers in {dtype}")
    error = float((gaps.norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).mean())
    # A GPU may be set to multiply float32 with the precision of float16.
    rounding = torch.float16 if dtype == torch.float32 and not tokens.is_cpu else dtype
    if error > _TOLERANCES[rounding]:
        raise Unfit(f"its logits differ from Hugging Face's by {100 * error:.2g}%")


class _NoRandomWeights(TorchFunctionMode):
    """The bridge makes layers only to overwrite them, which would use up the user's random numbers.

    Putting the generator back afterwards would replay numbers to other threads.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if {"tensor", "generator"} <= kwargs.keys():  # how `torch.nn.init` calls
            return kwargs["tensor"]
        return func(*args, **kwargs)
