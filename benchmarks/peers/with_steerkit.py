"""steerkit: probes at every layer, its choice of layer, and its calibration of the strength."""

import json
from collections.abc import Iterator

import steerkit
import torch
from steerkit.intervention import make_hook
from transformer_lens.loading_from_pretrained import get_official_model_name
from transformer_lens.model_bridge import TransformerBridge

from benchmarks import baselines
from benchmarks.peers.protocol import Entry, Problem, serve, timed

_CALIBRATION_PAIRS = 2  # four prompts, as by default
_GAINS = (2, 4, 8)


class _AlreadyTokens(steerkit.ModelHandle):
    """Takes prompts as JSON token ids, so that the library sees exactly the prompts that we do."""

    def format_chat(self, prompt: str, response: str | None = None) -> torch.Tensor:
        return torch.tensor([json.loads(response or prompt)])


def solve(problem: Problem) -> Iterator[Entry]:
    model = _AlreadyTokens(_load(problem.model), problem.model)
    pairs = [steerkit.ContrastPair("", *map(json.dumps, pair)) for pair in problem.pairs()]

    def steered(probe: steerkit.Probe, edit: dict, prompts):
        hook = make_hook(direction=probe.direction, **edit)
        return baselines.hooked_pass(model.hooked, prompts, [(probe.hook_name, hook)])

    def best_probe() -> steerkit.Probe:
        # Neither the embedding nor the final norm, where a steering is only a bias on the logits.
        activations = steerkit.extract_activations(pairs, model, include_boundaries=False)
        # By default it ranks layers by AUC, which on so few pairs ties and leaves the earliest.
        probes = steerkit.Probe.fit_all(activations, model)
        return steerkit.Probe.best_layer(probes, by="cohens_d_logistic")

    def calibrated(probe: steerkit.Probe) -> dict:
        prompts = [json.dumps(p) for pair in problem.pairs()[:_CALIBRATION_PAIRS] for p in pair]
        alpha, _ = steerkit.calibrate_alpha(probe, model, prompts=prompts, max_new_tokens=1)
        return {"op": "addition", "alpha": alpha}

    def tuned(probe: steerkit.Probe) -> dict:
        unit = probe.metrics["activation_norm_mean"] / 25  # as calibrate_alpha scales them
        alphas = [sign * unit * alpha for alpha in (0.5, 2, 8) for sign in (1, -1)]
        edits = [{"op": "addition", "alpha": alpha} for alpha in alphas]
        edits += [{"op": "multiplicative", "gamma": gain} for gain in _GAINS]
        return max(edits, key=lambda edit: problem.merit(steered(probe, edit, problem.train)))

    baselines.hooked_pass(model.hooked, problem.train[:1], [])  # a warm-up
    probing, probe = timed(best_probe)
    for search, choose in {"automatic": calibrated, "tuned": tuned}.items():
        choosing, edit = timed(lambda choose=choose: choose(probe))
        operation, strength = edit.values()
        chosen = f"layer {probe.layer}, {operation} {strength:.3g}"
        answers = problem.answers(steered(probe, edit, problem.held_out))
        yield Entry(search, probing + choosing, chosen, answers)


def _load(name: str):
    """`steerkit.load` takes only HookedTransformer's models. Its other code runs on a bridge."""
    try:
        get_official_model_name(name)
    except ValueError:
        return TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()
    return steerkit.load(name, device="cpu", dtype=torch.float32).hooked


if __name__ == "__main__":
    serve(solve)
