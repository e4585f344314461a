"""steering-vectors: the difference of the class means, and a sweep of layers and multipliers."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from steering_vectors import SteeringVector, train_steering_vector
from transformers import BatchEncoding

from benchmarks import baselines
from benchmarks.peers.protocol import Entry, Problem, serve, timed

_DEPTHS = (0.35, 0.5, 0.65, 0.8, 0.95)
_COARSE = (-4, -1, -0.25, 0.25, 1, 4)
_FINE = np.geomspace(1 / 3, 3, 10)  # times the best coarse multiplier


class _AlreadyTokens:
    """In the tokenizer's place, so that the library sees exactly the prompts that we do."""

    pad_token_id = 0

    def __call__(self, prompts, **_) -> BatchEncoding:
        tokens, mask = baselines.padded(prompts)
        return BatchEncoding({"input_ids": tokens, "attention_mask": mask})


def solve(problem: Problem) -> Iterator[Entry]:
    model = baselines.load_plain(problem.model)
    layers = sorted({int(depth * model.config.num_hidden_layers) for depth in _DEPTHS})
    merits: dict[tuple[int, float], tuple] = {}

    def steered(vectors: SteeringVector, layer: int, multiplier: float, prompts):
        one = SteeringVector({layer: vectors.layer_activations[layer]})
        with one.apply(model, multiplier=multiplier):
            return baselines.plain_pass(model, prompts)

    def best_after(vectors: SteeringVector, candidates) -> tuple[int, float]:
        merits.update({c: problem.merit(steered(vectors, *c, problem.train)) for c in candidates})
        return max(merits, key=merits.get)

    def sweep() -> tuple[SteeringVector, int, float]:
        vectors = train_steering_vector(  # on the base model, which unembeds nothing
            model.base_model, _AlreadyTokens(), problem.pairs(), layers, batch_size=8
        )
        layer, coarse = best_after(vectors, product(layers, _COARSE))
        return vectors, *best_after(vectors, product([layer], (coarse * _FINE).tolist()))

    baselines.plain_pass(model, problem.train[:1])  # a warm-up
    taken, (vectors, layer, multiplier) = timed(sweep)
    chosen = f"layer {layer}, multiplier {multiplier:.2g}, of {len(merits)} candidates"
    answers = problem.answers(steered(vectors, layer, multiplier, problem.held_out))
    yield Entry("sweep", taken, chosen, answers)


if __name__ == "__main__":
    serve(solve)
