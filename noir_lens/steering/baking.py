"""Writing a constant steering into a copy of a checkpoint, which then needs no hook.

The last thing that a block adds to the stream is its MLP's output. A vector that enters the next
block at every position is therefore the same as a change to the bias of that MLP's last layer.
"""

import copy
import gc
import json
import secrets
import shutil
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor, nn

import noir_lens
from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.core.storage import StrPath
from noir_lens.model.checkpoints import Checkpoint, explained
from noir_lens.model.huggingface import HuggingFace
from noir_lens.model.loading import locate
from noir_lens.model.memory import check_room
from noir_lens.model.precision import full_precision
from noir_lens.model.quiet import quietly
from noir_lens.model.signature import signature_of
from noir_lens.steering.base import HoldsSteering, Steering
from noir_lens.steering.constant import ConstantSteering, sample_streams
from noir_lens.steering.export import exportable
from noir_lens.tasks.templates import filled

_FLOAT32_GAP = 1e-3  # what rounding explains, as a share of the norm


def export_model(
    steering: Steering | HoldsSteering, folder: StrPath, *, source: StrPath | None = None
) -> Path:
    """Write a Hugging Face model that has the steering in its biases, and return its folder.

    The folder gets the weights, in the dtype that the steering was found in, the tokenizer and a
    model card. It appears only after it has been loaded again and has matched the hooked model.

    Args:
        steering: Constant vectors that are added at every position, from layer 1 on.
        folder: A new or empty folder.
        source: The hub name or folder of the checkpoint, which is only read. It must hold the
            weights that the steering was found on. By default it is the steering's own.
    """
    from transformers import AutoTokenizer

    steering = exportable(steering, "an exported model", first_layer=1)
    name, revision = locate(source or steering.origin.model, None)
    with _whole_or_not_at_all(Path(folder).expanduser().resolve(), Path(name)) as draft, quietly():
        checkpoint = Checkpoint.find(name, revision=revision, trust_remote_code=False)
        net = _steerings_own(checkpoint, steering)
        with steering.apply(net.model):
            expected = _streams(net)
        changes, dtype = _bake(net, steering), net.embedding.dtype
        net.model.save_pretrained(draft)
        del net
        gc.collect()  # or two copies would be in memory at once

        written = Checkpoint.find(str(draft), revision=None, trust_remote_code=False)
        if not _agree(_streams(HuggingFace(written.model("cpu", dtype, False))), expected, dtype):
            raise _no_place(name, "with the changed biases it does not match the hooked model")
        with explained(name, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(name, **checkpoint.options)
        tokenizer.save_pretrained(draft)
        card = _model_card(steering, checkpoint, changes, dtype, tokenizer)
        (draft / "README.md").write_text(card, "utf-8")
        for weights in draft.glob("*.safetensors"):  # which are written for their owner alone
            shutil.copymode(draft / "README.md", weights)
    return Path(folder).expanduser()


@contextmanager
def _whole_or_not_at_all(folder: Path, source: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `folder` unless something goes wrong."""
    if source.is_absolute() and folder.is_relative_to(source):
        raise NoirLensError(f"{folder} is in the source, which stays as it is; choose another.")
    draft = folder.parent / f".noir-lens-{secrets.token_hex(8)}.tmp"
    try:
        if folder.exists() and any(folder.iterdir()):
            raise NoirLensError(f"{folder} is not empty; choose a new folder, or remove this one.")
        draft.mkdir(parents=True)
        yield draft
        draft.rename(folder)
    except (OSError, SafetensorError) as error:
        raise NoirLensError(
            f"Cannot write {folder} ({first_line(error)}); choose another place."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _steerings_own(checkpoint: Checkpoint, steering: Steering) -> HuggingFace:
    """The checkpoint's model as it was evaluated, having checked that it is the steering's."""
    origin, ours = steering.origin, steering.origin.signature
    # An origin without a dtype tells only whether the model had 32 bits.
    half = "float16" if checkpoint.config.dtype == torch.float16 else "bfloat16"
    dtype = getattr(torch, origin.dtype or ("float32" if ours.full_precision else half))
    if checkpoint.is_quantised:
        raise _no_place(checkpoint.source, "its weights are quantised")
    check_room(checkpoint.bridge_bytes(dtype, False), torch.device("cpu"), "free some memory")
    net = HuggingFace(checkpoint.model("cpu", dtype, False))
    if not ours.same_weights(signature_of(net, ours.labels)):
        raise NoirLensError(
            f"{checkpoint.source} has other weights than this steering was found on (a fine-tune, "
            "an edit or a quantisation); save that model, and give its folder as the source."
        )
    return net


def _bake(net: HuggingFace, steering: ConstantSteering) -> list[str]:
    """Add the vectors to the model's biases, and say what was changed."""
    paths = {module: path for path, module in net.model.named_modules()}
    writers = {layer: _last_writer(net, layer - 1) for layer in sorted(steering.vectors)}
    changes = _switch_on_biases(net, [paths[x] for x in writers.values() if x.bias is None])
    gain = _gain(net, *min(writers.items()))
    for layer, writer in writers.items():
        addition = steering.vectors[layer] / gain
        writer.bias = nn.Parameter((writer.bias + addition).to(writer.bias.dtype))
        changes.append(f"`{paths[writer]}.bias` has a vector of norm {addition.norm():.4g} added.")
    return changes


def _last_writer(net: HuggingFace, block: int) -> Any:
    """A block's last linear layer whose output is as wide as the stream."""
    from transformers.pytorch_utils import Conv1D

    width = net.model.config.get_text_config().hidden_size
    for layer in reversed(list(net.blocks[block].modules())):
        if isinstance(layer, nn.Linear | Conv1D) and width == (
            layer.nf if isinstance(layer, Conv1D) else layer.out_features
        ):
            return layer
    raise _no_place(net.name, f"no linear layer of block {block} writes to the stream")


def _switch_on_biases(net: HuggingFace, lacking: list[str]) -> list[str]:
    """Give some layers a bias of zeros, through a setting that `from_pretrained` will follow."""
    if not lacking:
        return []
    model = net.model
    for setting in [k for k, x in model.config.to_dict().items() if "bias" in k and x is False]:
        setattr(config := copy.deepcopy(model.config), setting, True)
        with torch.device("meta"):
            wanted = dict(type(model)(config).named_parameters())
        if all(f"{path}.bias" in wanted for path in lacking):
            setattr(model.config, setting, True)
            for path in wanted.keys() - dict(model.named_parameters()).keys():
                owner, _, name = path.rpartition(".")
                zeros = torch.zeros(wanted[path].shape, dtype=net.embedding.dtype)
                setattr(model.get_submodule(owner), name, nn.Parameter(zeros))
            return [f"`{setting}` is now true in config.json. The biases that it adds start at 0."]
    raise _no_place(net.name, f"{lacking[0]} has no bias, and no setting gives it one")


def _gain(net: HuggingFace, layer: int, writer: Any) -> float:
    """What a block multiplies its writer's bias by, having checked that it does nothing else."""
    before, bias = _streams(net)[layer - 1], writer.bias
    nudge = torch.linspace(-1, 1, len(bias)) * before.std(-1).median()
    writer.bias = nn.Parameter(bias + nudge)
    moved = _streams(net)[layer - 1] - before
    writer.bias = bias
    gain = float((moved @ nudge).mean() / (nudge @ nudge))
    if not (gain and _agree(moved, gain * nudge.expand_as(moved), torch.float32)):
        raise _no_place(net.name, "a norm or another layer comes between its biases and the stream")
    return float(f"{gain:.5g}")  # without the rounding error of the measurement


def _streams(net: HuggingFace) -> Float[Tensor, "layer pos d_model"]:
    """In float32, since the rounding of 16-bit arithmetic could hide a wrong place."""
    with full_precision(net):
        return sample_streams(net)[1:]


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether the streams differ by no more than biases rounded to `dtype` explain."""
    tolerance = max(_FLOAT32_GAP, 2 * torch.finfo(dtype).eps)
    return bool(((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all())


def _no_place(name: str, reason: str) -> NoirLensError:
    return NoirLensError(
        f"{name} has no exact place for a vector: {reason}; use steering.apply, or export_gguf."
    )


def _model_card(
    steering: Steering, found: Checkpoint, changes: list[str], dtype: torch.dtype, tokenizer: Any
) -> str:
    name, fitted, revision = found.source, steering.origin.format, found.options["revision"]
    is_local = Path(name).is_absolute()
    name = Path(name).name if is_local else name
    facts: dict[str, Any] = {"method": steering.method, "source_revision": revision}
    if fitted.classes:
        facts |= {"task": steering.origin.task, "train_size": len(steering.origin.train_digests)}
        facts |= {"prompt": filled(fitted.page, {x: f"{{{x}}}" for x in fitted.fields})}
        facts |= {"first_token": fitted.bos if fitted.prepend_bos else None}
        facts |= {"max_text_tokens": fitted.text_limit}
        facts["label_ids"] = dict(zip(fitted.classes, steering.label_ids(tokenizer), strict=True))
    known = {key: value for key, value in facts.items() if value}
    return (
        (resources.files("noir_lens") / "data/model_card.md")
        .read_text("utf-8")
        .format(
            base_model="" if is_local else f"base_model: {name}\n",
            name=name,
            dtype=str(dtype).removeprefix("torch."),
            version=noir_lens.__version__,
            changes="\n".join(f"- {change}" for change in changes),
            facts=textwrap.indent(json.dumps(known, indent=2), "    "),
        )
    )
