import pytest
import tiny
import torch

from noir_lens.engine import Edit, Keep, packing
from noir_lens.engine.packed import record_packed
from noir_lens.engine.passes import choose_engine
from noir_lens.engine.plain import record_plain
from noir_lens.engine.subsets import subset
from noir_lens.model import as_network

EVERYTHING = Keep(heads=True, replay_from=0, everywhere=True)


def adding(addition, positions):
    def hook(activation, hook):
        activation = activation.clone()
        activation[:, positions] += addition
        return activation

    return hook


@pytest.mark.parametrize("engine", [record_packed, record_plain])
@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_a_replay_equals_a_plain_hooked_pass(name, engine, monkeypatch):
    budget = 8 if engine is record_packed else 64  # several batches, and chunks of edits
    monkeypatch.setattr(packing, "_TOKENS_PER_BATCH", {"cpu": budget, "accelerator": budget})
    model, task = tiny.model(name), tiny.task(6)
    net, prompts = as_network(model), task.tokenized(model)
    assert min(map(len, prompts.tokens)) > tiny.WINDOW
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, net.d_model, generator=generator)
    dz = torch.randn(net.n_heads, net.d_head, generator=generator)
    pre, last, every = "blocks.{}.hook_resid_pre".format, -1, slice(None)
    cases = [
        (Edit({3: a}), [("blocks.2.hook_resid_post", adding(a, last))]),
        (Edit({1: a}, everywhere=True), [(pre(1), adding(a, every))]),
        (Edit(), []),
        (Edit({0: a, 2: b}), [(pre(0), adding(a, last)), (pre(2), adding(b, last))]),
        (Edit(z={1: dz}), [("blocks.1.attn.hook_z", adding(dz, last))]),
        (Edit({3: b}, everywhere=True), [("blocks.2.hook_resid_post", adding(b, every))]),
        (Edit({1: b}), [(pre(1), adding(b, last))]),
    ]
    with net.evaluating():
        assert choose_engine(net, prompts) is record_packed
        trace = engine(net, prompts, EVERYTHING, Edit())
        replayed = net.logits(
            trace.what_if([edit for edit, _ in cases]), prompts.objective.candidates
        )
    for logits, (_, hooks) in zip(replayed, cases, strict=True):
        expected = tiny.label_logits(model, task, fwd_hooks=hooks)
        torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_the_record_holds_what_transformer_lens_caches(name):
    model, task = tiny.model(name), tiny.task(5)
    net, prompts = as_network(model), task.tokenized(model)
    before, after = prompts.frame
    with net.evaluating():
        trace = record_packed(net, prompts, Keep(heads=True), Edit())
    for row, tokens in enumerate(prompts.tokens):
        assert model.tokenizer.decode(tokens[before:-after]).strip() == task.texts[row]
        _, cache = model.run_with_cache(torch.tensor([tokens]))
        for layer in range(net.n_layers):
            z = cache[f"blocks.{layer}.attn.hook_z"][0]
            views = torch.stack([z[-1], z[before:-after].mean(0), z[-after:].mean(0), z[-after]])
            resid = cache[f"blocks.{layer}.hook_resid_post"][0, -1]
            torch.testing.assert_close(trace.views[row, :, layer], views, atol=2e-5, rtol=1e-4)
            torch.testing.assert_close(trace.resid[row, layer], resid, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("engine", "budget", "everywhere"),
    [
        (record_packed, 1024, True),
        (record_packed, 8, True),
        (record_packed, 8, False),
        (record_plain, 64, True),
    ],
)
def test_a_joint_gradient_on_some_rows_equals_that_of_hooked_passes(
    engine, budget, everywhere, monkeypatch
):
    monkeypatch.setattr(packing, "_TOKENS_PER_BATCH", {"cpu": budget, "accelerator": budget})
    model, task = tiny.model("bridge-llama"), tiny.task(8)
    net, prompts = as_network(model), task.tokenized(model)
    vector, ids = torch.linspace(-0.5, 0.5, net.d_model), list(prompts.objective.candidates)
    with net.evaluating():
        trace = subset(subset(engine(net, prompts, EVERYTHING, Edit()), [7, 5, 4, 2, 0]), [3, 0, 2])
        edit = Edit({1: vector.clone()}, everywhere=everywhere)
        final, (slope,) = trace.joint_gradients(edit, lambda x: net.logits(x, ids).var(0).sum())
    where = slice(None) if everywhere else -1
    hooks = [("blocks.1.hook_resid_pre", adding(vector.requires_grad_(), where))]
    rows = [torch.tensor([prompts.tokens[row]], device=net.device) for row in (2, 7, 4)]
    logits = torch.stack([model.run_with_hooks(x, fwd_hooks=hooks)[0, -1, ids] for x in rows])
    torch.testing.assert_close(net.logits(final, ids), logits, atol=2e-5, rtol=1e-4)
    (expected,) = torch.autograd.grad(logits.var(0).sum(), vector)
    torch.testing.assert_close(slope, expected, atol=2e-5, rtol=1e-3)


def test_each_example_of_a_subset_gets_its_own_gradient_from_plain_passes():
    model = tiny.model("bridge-gpt2")
    net, prompts = as_network(model), tiny.task(4).tokenized(model)

    def slopes(trace):
        nudges = Edit({1: torch.zeros(len(trace.resid), net.d_model)})
        return trace.gradients(nudges, lambda _, final: final.square().sum())[0]

    with net.evaluating():
        trace = record_plain(net, prompts, EVERYTHING, Edit())
        torch.testing.assert_close(slopes(subset(trace, [3, 1])), slopes(trace)[[3, 1]])
