import contextlib
import functools
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine.packed import record_packed
from noir_lens.engine.passes import choose_engine
from noir_lens.model import as_network
from noir_lens.model.network import AttentionRule

METHODS = ["deep-noir", "relay"]
every_case = pytest.mark.parametrize(
    ("name", "method"), [(name, method) for name in tiny.SOME_MODELS for method in METHODS]
)
SHORT, LONG = "the dull film", " ".join(["a great plot and"] * 15)
PAIR = nl.Task([SHORT, LONG], ["bad", "good"], template=tiny.TEMPLATE)


@functools.cache
def steering_for(name, method):
    found = nl.discover(tiny.model(name), tiny.task(40), method=method)
    assert found.helps
    return found.steering


def padded(rows, side):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    tokens = [torch.tensor(row) for row in rows]
    return pad(tokens), pad([torch.ones_like(row) for row in tokens])


def last_real(logits, mask):
    return logits[torch.arange(len(mask)), (mask * torch.arange(mask.shape[1])).amax(1)]


def state_of(model):
    modules = as_network(model).modules()
    hooks = [(list(m._forward_hooks), m.training, sorted(vars(m))) for m in modules]
    weights = [(w.sum().item(), w.requires_grad, w.grad, w.dtype) for w in model.parameters()]
    seeds = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
    tokenizer = model.tokenizer
    settings = (tokenizer.padding_side, tokenizer.pad_token, tokenizer("<s>a")["input_ids"])
    pre_hooks = [list(m._forward_pre_hooks) for m in modules]
    return hooks, pre_hooks, weights, seeds, settings, torch.is_grad_enabled()


@every_case
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_scores_as_each_prompt_does_alone(name, method, side):
    model, steering = tiny.model(name), steering_for(name, method)
    tokens, mask = padded(PAIR.tokens(model), side)
    ids = steering.label_ids(model.tokenizer)
    with steering.apply(model):
        alone = tiny.label_logits(model, PAIR)
        together = last_real(model(tokens, attention_mask=mask), mask)[:, ids]
    assert not torch.allclose(alone, tiny.label_logits(model, PAIR), atol=1e-3)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(nl.evaluate(model, PAIR, steering).logits, alone, atol=1e-4)


@every_case
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("call", ["__call__", "run_with_hooks", "run_with_cache"])
def test_a_list_of_strings_is_steered_at_each_ones_last_token(name, method, side, call):
    model, steering = tiny.model(name), steering_for(name, method)
    model.tokenizer.padding_side = side
    prompts = [tiny.TEMPLATE.format(text=text) for text in PAIR.texts]
    _, mask = padded([model.to_tokens(prompt)[0].tolist() for prompt in prompts], side)
    with steering.apply(model):
        alone = torch.stack([model(prompt)[0, -1] for prompt in prompts])
        output = getattr(model, call)(prompts)
    together = last_real(output[0] if call == "run_with_cache" else output, mask)
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


@every_case
def test_generate_edits_the_answer_position_only_with_and_without_the_cache(name, method):
    model, steering = tiny.model(name), steering_for(name, method)
    options = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
    outputs, edited = {}, []
    with steering.apply(model):
        for cache in (True, False):
            for row, tokens in enumerate(PAIR.tokens(model)):
                outputs[row, cache] = model.generate(
                    torch.tensor([tokens]), use_past_kv_cache=cache, output_logits=True, **options
                )
    for (row, _), output in outputs.items():
        answer = len(PAIR.tokens(model)[row]) - 1
        assert torch.equal(output.sequences, outputs[row, True].sequences)
        with steering.apply(model, answer_positions=answer):
            logits, cache = model.run_with_cache(output.sequences.clone())
        torch.testing.assert_close(
            torch.stack(output.logits, 1), logits[:, answer:-1], atol=1e-4, rtol=0
        )
        plain = model.run_with_cache(output.sequences.clone())[1][steering.hook_name]
        edited.append(
            (cache[steering.hook_name] != plain).any(-1)[0].nonzero().tolist() == [[answer]]
        )
    assert all(edited)


@every_case
def test_generate_on_a_batch_of_strings_matches_each_alone(name, method):
    model, steering = tiny.model(name), steering_for(name, method)
    prompts = [tiny.TEMPLATE.format(text=text) for text in PAIR.texts]
    options = {"max_new_tokens": 3, "do_sample": False, "verbose": False, "output_logits": True}
    with steering.apply(model):
        together = torch.stack(model.generate(prompts, stop_at_eos=False, **options).logits)
        alone = [torch.cat(model.generate(p, stop_at_eos=False, **options).logits) for p in prompts]
    torch.testing.assert_close(together, torch.stack(alone, 1), atol=1e-4, rtol=0)


def test_answer_positions_that_do_not_fit_are_refused():
    model, steering = tiny.model(), steering_for("bridge-gpt2", "deep-noir")
    with pytest.raises(nl.NoirLensError, match="does not fit"):  # noqa: SIM117
        with steering.apply(model, answer_positions=9):
            model(torch.tensor([[5, 6, 7]]))


@every_case
@pytest.mark.parametrize("ending", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was_however_a_call_ends(name, method, ending):
    model, steering, task = tiny.model(name), steering_for(name, method), tiny.task(4)
    calls = []

    def users_hook(activation, hook):
        calls.append(activation.shape)
        if ending and len(calls) % 3 == 0:
            raise ending

    nl.evaluate(model, task)  # the bridge sets itself up on the first call
    model.train()
    model.add_hook("blocks.1.hook_resid_post", users_hook)
    before = state_of(model)
    options = {"top_layers": 1, "head_counts": [1]} if method == "deep-noir" else {}
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        nl.discover(model, task, method=method, **options)
    assert state_of(model) == before
    assert {shape[:2] for shape in calls} <= {(1, len(tokens)) for tokens in task.tokens(model)}
    with pytest.raises(ending) if ending else contextlib.nullcontext(), steering.apply(model):
        for _ in range(3):
            model(torch.tensor([[5, 6, 7]]))
    after = state_of(model)
    assert after[:3] == before[:3]


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_an_interrupted_replay_leaves_nothing_on_the_model(name, monkeypatch):
    model, task = tiny.model(name).train(), tiny.task(8)
    nl.evaluate(model, task)
    before = state_of(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    nl.discover(model, task)
    monkeypatch.setattr("noir_lens.engine.attention.Cache.attend", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nl.discover(model, task)
    assert state_of(model) == before


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_a_hook_that_indexes_by_position_sees_each_prompt_alone(name):
    model, task = tiny.model(name), tiny.task(6)

    def zero_a_head(z, hook):
        z = z.clone()
        z[:, 7, 2] = 0
        return z

    hooks = [("blocks.0.attn.hook_z", zero_a_head)]
    expected = tiny.label_logits(model, task, fwd_hooks=hooks)
    assert not np.allclose(nl.chronometry(model, task).logits[:, -1], expected, atol=1e-4)
    with model.hooks(fwd_hooks=hooks):
        np.testing.assert_allclose(nl.chronometry(model, task).logits[:, -1], expected, atol=2e-5)


def test_a_hook_on_the_logits_is_refused_and_not_ignored():
    model = tiny.model()
    model.add_hook("ln_final.hook_normalized", lambda x, hook: -x)
    with pytest.raises(nl.NoirLensError, match="after the last block"):
        nl.evaluate(model, tiny.task(4))


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_replay_gets_wrong_takes_full_passes_and_says_so(method, monkeypatch, caplog):
    task, options = tiny.task(8), {"top_layers": 1, "head_counts": [1]} if method != "relay" else {}
    expected = nl.discover(tiny.model("bridge-mistral"), task, method=method, **options)
    model = tiny.model("bridge-mistral")
    no_window = AttentionRule(12**-0.5, None, None)
    monkeypatch.setattr(type(as_network(model)), "attention_rule", lambda *_: no_window)
    found = nl.discover(model, task, method=method, **options)
    assert caplog.text.count("Using full passes") == 1
    np.testing.assert_allclose(found.trials.log_loss, expected.trials.log_loss, atol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_discovery_works_where_the_user_has_switched_gradients_off(mode):
    model, task = tiny.model(), tiny.task(40)
    with mode():
        found = {method: nl.discover(model, task, method=method) for method in METHODS}
    assert torch.equal(
        found["deep-noir"].steering.vector, steering_for("bridge-gpt2", "deep-noir").vector
    )
    assert found["relay"].heads == steering_for("bridge-gpt2", "relay").heads


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_work_and_stay_as_they_are(name, method, dtype):
    model, task = tiny.model(name, dtype=dtype), tiny.task(24)
    net = as_network(model)
    with net.evaluating():
        assert choose_engine(net, task.tokenized(model)) is record_packed
    found, curve = nl.discover(model, task, method=method), nl.chronometry(model, task)
    with found.steering.apply(model):
        logits = tiny.label_logits(model, task)
    scored = nl.evaluate(model, task, found.steering)
    np.testing.assert_allclose(scored.logits, logits, atol=40 * torch.finfo(dtype).eps)
    assert curve.logits.dtype == np.float32 and net.embedding.dtype == dtype


def test_a_steering_loaded_in_a_new_process_gives_the_same_predictions(tmp_path):
    paths = [steering_for("bridge-gpt2", m).save(tmp_path / f"{m}.safetensors") for m in METHODS]
    script = (
        "import sys, noir_lens as nl; loaded = [nl.load(path) for path in sys.argv[1:]];"
        "assert 'transformer_lens' not in sys.modules; import tiny;"
        "print([nl.evaluate(tiny.model(), tiny.task(20, seed=1), s).predictions for s in loaded])"
    )
    folder = tiny.__file__.removesuffix("tiny.py")
    ran = subprocess.run(
        [sys.executable, "-c", script, *paths], cwd=folder, capture_output=True, text=True
    )
    scores = [
        nl.evaluate(tiny.model(), tiny.task(20, seed=1), steering_for("bridge-gpt2", m))
        for m in METHODS
    ]
    assert ran.stdout.strip() == str([score.predictions for score in scores]), ran.stderr


@pytest.mark.parametrize("method", METHODS)
def test_another_model_is_refused_by_name_unless_the_transfer_is_deliberate(method):
    steering, other = steering_for("bridge-gpt2", method), tiny.model(seed=1)
    with pytest.raises(nl.NoirLensError, match=r"bridge-gpt2-0.*bridge-gpt2-1.*strict=False"):
        nl.evaluate(other, PAIR, steering)
    with steering.apply(other, strict=False):
        assert not torch.equal(
            other(torch.tensor([[5, 6]])), tiny.model(seed=1)(torch.tensor([[5, 6]]))
        )
    with pytest.raises(nl.NoirLensError, match="another shape"):
        nl.evaluate(tiny.model(n_layer=2), PAIR, steering, strict=False)


@pytest.mark.skipif("hooked" not in tiny.KINDS, reason="needs HookedTransformer's start_at_layer")
def test_a_call_that_starts_at_a_later_layer_is_steered_or_refused():
    model, tokens = tiny.model("hooked-gpt2"), torch.tensor([[5, 6, 7]])
    stream = model(tokens, stop_at_layer=1)
    with steering_for("hooked-gpt2", "deep-noir").apply(model):
        model.generate(tokens, max_new_tokens=2, verbose=False)
        torch.testing.assert_close(model(stream, start_at_layer=1), model(tokens))
    with steering_for("hooked-gpt2", "relay").apply(model):
        model(tokens)
        with pytest.raises(nl.NoirLensError, match="from the first layer"):
            model(stream, start_at_layer=1)


def test_a_steering_scaled_by_a_negative_number_points_the_other_way():
    steering = steering_for("bridge-gpt2", "deep-noir")
    opposite = steering.scaled(-2)
    torch.testing.assert_close(opposite.vector, -2 * steering.vector)
    assert opposite.relative_norm == 2 * steering.relative_norm > 0
    with pytest.raises(nl.NoirLensError, match="finite"):
        steering.scaled(float("nan"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [0, -1.5])
def test_scaling_multiplies_the_whole_edit(method, scale):
    model, steering = tiny.model(), steering_for("bridge-gpt2", method)

    def stream(context):
        with context:
            return model.run_with_cache(torch.tensor(PAIR.tokens(model)[:1]))[1][steering.hook_name]

    plain, once = stream(contextlib.nullcontext()), stream(steering.apply(model))
    scaled = steering.scaled(scale)
    torch.testing.assert_close(stream(scaled.apply(model)) - plain, scale * (once - plain))
    assert scaled.summary().startswith("no change") == (scale == 0)
