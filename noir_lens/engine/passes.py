"""Running prompts through whichever engine is right for the model as it now stands."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from noir_lens.core.messages import NoirLensError, first_line, notify, progress
from noir_lens.engine.packed import record_packed
from noir_lens.engine.packing import batches
from noir_lens.engine.plain import record_plain
from noir_lens.engine.trace import Edit, Keep, Trace
from noir_lens.model import Network
from noir_lens.model.notes import notes_on
from noir_lens.model.precision import full_precision, in_full_precision
from noir_lens.tasks.prompts import Prompts

Engine = Callable[[Network, Prompts, Keep, Edit], Trace]

_FLOAT32_GAP = 5e-4  # what rounding explains, as a share of the norm


def traces(
    net: Network,
    prompts: Prompts,
    keep: Keep,
    *,
    together: Sequence[int] = (),
    edit: Edit | None = None,
) -> Iterator[tuple[list[int], Trace]]:
    """Row numbers and their trace, batch by batch. Call it inside `net.evaluating()`.

    If rows are named in `together`, they come first as one trace, and only it can be replayed.
    """
    engine = choose_engine(net, prompts)
    rest = sorted(set(range(len(prompts.tokens))) - set(together))
    jobs = [(list(together), keep)] if together else []
    if rest:
        groups = batches(prompts.take(rest).tokens, net.device)
        kept = Keep(keep.heads) if together else keep
        jobs += [([rest[i] for i in group], kept) for group in groups]
    with progress("Reading", len(prompts.tokens), "example") as bar:
        for rows, kept in jobs:
            trace = engine(net, prompts.take(rows), kept, (edit or Edit()).take(rows))
            check_finite(net, trace.resid)
            yield rows, trace
            del trace  # or two batches would be in memory at once
            bar.update(len(rows))


def choose_engine(net: Network, prompts: Prompts) -> Engine:
    """The packed engine, once it has matched a plain pass of a prompt as long as any here."""
    lengths = [len(tokens) for tokens in prompts.tokens]
    longest = prompts.take([lengths.index(max(lengths))])
    if net.user_hooks():  # they may index by position, so they get whole prompts
        _checked_plain_pass(net, longest, Edit())
        return record_plain
    notes = notes_on(net)
    if notes.get("packs", True) and notes.get("checked_length", 0) < max(lengths):
        mismatch = _replay_mismatch(net, longest)
        notes |= {"packs": mismatch is None, "checked_length": max(lengths)}
        if mismatch:
            notify(f"Using full passes, which are slower: on {net.name}, replay {mismatch}.")
    return record_packed if notes["packs"] else record_plain


def _replay_mismatch(net: Network, prompt: Prompts) -> str | None:
    edit = Edit({0: torch.linspace(-0.1, 0.1, net.d_model)})
    expected = _checked_plain_pass(net, prompt, edit)
    if not all(map(net.has_heads, range(net.n_layers))):
        return "cannot follow the blocks that have no attention"

    def replay() -> Tensor:
        return record_packed(net, prompt, Keep(replay_from=0), Edit()).what_if([edit])[0]

    try:
        replayed = replay()
        # Rounding to 16 bits can move the stream as far as a wrong attention rule does.
        if replayed.isfinite().all() and not in_full_precision(net):
            with full_precision(net):
                replayed, expected = replay(), record_plain(net, prompt, Keep(), edit).resid[:, -1]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"failed ({first_line(error)})"
    return None if _agree(replayed, expected, _FLOAT32_GAP) else "does not match a plain pass"


def _checked_plain_pass(net: Network, prompt: Prompts, edit: Edit) -> Tensor:
    """One prompt's final stream, having checked that the hooks and the lens fit the model."""
    streams: list[Tensor] = []
    widths: list[int] = []

    def add(stream: Tensor) -> Tensor:
        edited = stream.clone()
        edited[:, -1] += edit.stream.get(0, torch.zeros(())).to(stream)
        return edited

    with ExitStack() as hooks:
        hooks.enter_context(net.on_stream(0, add))
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_z(layer, lambda z: widths.append(z[0, -1].numel())))
            hooks.enter_context(
                net.on_resid_post(layer, lambda x: streams.append(x[:, -1].clone()))
            )
        logits = net.forward(torch.tensor(prompt.tokens, device=net.device))[:, -1].float().cpu()
    if [x.shape for x in streams] != [(1, net.d_model)] * net.n_layers:
        raise net.unsupported("does not pass one residual stream through each block once")
    if widths != [net.n_heads * net.d_head] * net.n_layers:
        raise net.unsupported(
            f"does not show {net.n_heads} heads of size {net.d_head} in each layer"
        )
    check_finite(net, logits[:, list(prompt.objective.candidates)])
    # Settings such as TF32 make a float32 model round as float16 does.
    rounding = [net.embedding.dtype, torch.float32 if in_full_precision(net) else torch.float16]
    tolerance = max(_FLOAT32_GAP, *(16 * torch.finfo(dtype).eps for dtype in rounding))
    if not _agree(net.logits(final := streams[-1].float().cpu()), logits, tolerance):
        raise NoirLensError(
            f"{net.name} changes its logits after the last block in a way that the lens cannot "
            "follow; remove any hook that edits the final norm or logits, or use another model."
        )
    return final


def check_finite(net: Network, values: Tensor) -> None:
    if not values.isfinite().all():
        overflows = net.embedding.dtype == torch.float16
        way_out = "load it in bfloat16 or float32" if overflows else "check its weights and hooks"
        raise NoirLensError(f"{net.name} computes infinities or NaNs on these prompts; {way_out}.")


def _agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())
