"""A tuned lens: a linear map for each layer, from its stream to the model's final one.

The logit lens takes every layer to write in the last layer's terms, and so can see a decision many
layers late. A tuned lens (Belrose et al. 2023) learns the translation. This one needs no gradients:

1. Run the model over some text, and gather the second moments of its normalised streams.
2. Solve a ridge regression from each layer to the last, shrunk towards a rescaled logit lens.
3. A regression hedges, so stretch each layer's forecast until it is nearest to the model's own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.optimize import minimize_scalar
from torch import Tensor

from noir_lens.core.messages import NoirLensError, progress
from noir_lens.core.result import Result
from noir_lens.core.sampling import seeded
from noir_lens.engine.passes import choose_engine
from noir_lens.instruments.corpus import corpus
from noir_lens.instruments.direct import FrozenNorm
from noir_lens.instruments.readings import Reader, streams_of
from noir_lens.model import Network, as_network
from noir_lens.model.memory import check_room
from noir_lens.model.signature import Signature, signature_of
from noir_lens.plots import sized
from noir_lens.plots.curves import lens_fidelity
from noir_lens.tasks.objectives import AmongLabels
from noir_lens.tasks.prompts import Prompts

_PENALTY = 2.0  # in tokens for each dimension of the stream
_KEPT_APART = 8  # one passage in this many is not fitted on
_TOKENS_TO_SCORE = 192

Streams = Float[Tensor, "layer row d_model"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TunedLens(Result, tag="tuned-lens"):
    """Pass it to `chronometry` as `lens=`. The last layer is always the model's own output."""

    model: str
    signature: Signature
    weights: Float[Tensor, "early d_model d_model"]
    biases: Float[Tensor, "early 1 d_model"]
    n_tokens: int
    """How many tokens it was fitted on."""
    kl: Float[np.ndarray, " layer"]
    """The KL divergence from the model's output, in nats, on passages that it was not fitted on."""
    logit_lens_kl: Float[np.ndarray, " layer"]

    def logits(self, model: Any, tokens: Any) -> Float[Tensor, "layer pos vocab"]:
        """The lens after every block, at each of these token ids. No BOS token is added."""
        net, ids = (
            as_network(model),
            np.array(tokens.tolist() if hasattr(tokens, "tolist") else tokens),
        )
        context, vocabulary = model.cfg.n_ctx, len(net.embedding)
        fits = ids.ndim == 1 and ids.dtype.kind == "i" and 0 < len(ids) <= context
        if not (fits and ids.min() >= 0 and ids.max() < vocabulary):
            raise NoirLensError(
                f"Expected one list of 1 to {context:,} token ids, each below {vocabulary:,}; "
                "encode the text first, and shorten it if need be."
            )
        with net.evaluating():
            return reader_for(net, self)(streams_of(net, ids.tolist()))

    def summary(self) -> str:
        return (
            f"fitted on {self.n_tokens:,} tokens for {self.model}. On other passages, its mean KL "
            f"divergence from the model's output is {self.kl.mean():.2f} nats, and the logit "
            f"lens's is {self.logit_lens_kl.mean():.2f}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per layer."""
        columns = {"tuned_lens_kl": self.kl, "logit_lens_kl": self.logit_lens_kl}
        return pd.DataFrame({"layer": np.arange(len(self.kl)), **columns})

    @sized
    def plot(self) -> Any:
        return lens_fidelity(self.model, {"Tuned lens": self.kl, "Logit lens": self.logit_lens_kl})


def fit_lens(
    model: Any, texts: Iterable[str] | None = None, *, max_tokens: int = 20_000, seed: int = 0
) -> TunedLens:
    """Fit a tuned lens for a model, in about one pass over some text.

    Args:
        model: A TransformerLens model.
        texts: Varied prose, of any length. By default the model writes its own.
        max_tokens: The most tokens to read. Passages are drawn at random from all of `texts`.
        seed: Decides which passages are drawn or written.
    """
    net, rng = as_network(model), seeded(seed)
    size = 4 * 4 * net.n_layers * net.d_model**2
    check_room(size, torch.device("cpu"), "use a smaller model, or the logit lens")
    with net.evaluating():
        every = corpus(net, texts, max_tokens, rng)
        choose_engine(net, Prompts(every[:1], AmongLabels(()), (0, 0)))  # refuses unreadable models
        apart = every[::_KEPT_APART]
        fitted = [tokens for number, tokens in enumerate(every) if number % _KEPT_APART]
        weights, biases, centre = _regression(net, fitted)
        to_stretch, to_score = (_some_streams(net, apart[half::2], rng) for half in (0, 1))
        stretch = _stretches(
            net, _unit(net, to_stretch[:-1]) @ weights + biases, centre, to_stretch
        )
        weights, biases = weights * stretch, centre + (biases - centre) * stretch
        lenses = (partial(_translated, net, weights, biases), net.logits)
        kl, logit_lens_kl = (_divergences(lens, to_score) for lens in lenses)
    return TunedLens(
        model=net.name,
        signature=signature_of(net),
        weights=weights,
        biases=biases,
        n_tokens=sum(map(len, fitted)),
        kl=kl,
        logit_lens_kl=logit_lens_kl,
    )


def reader_for(net: Network, lens: TunedLens | None) -> Reader:
    """The logit lens, or a tuned one once it is known to be this model's."""
    if lens is None:
        return net.logits
    if not isinstance(lens, TunedLens):
        raise NoirLensError(
            f"Expected a tuned lens, not this {type(lens).__name__}; give what fit_lens returned, "
            "or open its file with noir_lens.load."
        )
    if not lens.signature.same_weights(signature_of(net)):
        raise NoirLensError(
            f"This lens was fitted on {lens.model}, and this model, {net.name}, has other weights; "
            "run fit_lens on it."
        )
    return partial(_translated, net, lens.weights, lens.biases)


def _translated(net: Network, weights: Tensor, biases: Tensor, streams: Streams) -> Tensor:
    units = _unit(net, streams)
    return _logits(net, torch.cat([units[:-1] @ weights + biases, units[-1:]]))


def _unit(net: Network, streams: Tensor) -> Tensor:
    """Through the final norm, but not its gain or bias, which TransformerLens may fold away."""
    norm = FrozenNorm.at(net, net.final_norm, streams.flatten(end_dim=-2))
    return norm.centred(streams) * norm.scale.view(*streams.shape[:-1], 1)


def _logits(net: Network, units: Tensor) -> Tensor:
    norm = FrozenNorm.at(net, net.final_norm, torch.ones(1, net.d_model))
    return net.unembed(norm.apply(units) + norm.bias)


def _regression(net: Network, fitted: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
    """The weights and biases of each layer but the last, and the last one's mean."""
    squares, products = torch.zeros(2, net.n_layers - 1, net.d_model, net.d_model)
    origin, totals, count = None, torch.zeros(net.n_layers, 1, net.d_model), 0
    with progress("Fitting", len(fitted), "passage") as bar:
        for tokens in fitted:
            units = _unit(net, streams_of(net, tokens))
            # A few dimensions have huge means, whose squares would swamp the variances.
            origin = units.mean(1, keepdim=True) if origin is None else origin
            x = units - origin
            squares.baddbmm_(x[:-1].mT, x[:-1])
            products.baddbmm_(x[:-1].mT, x[-1].expand_as(x[:-1]))
            totals, count = totals + x.sum(1, keepdim=True), count + len(tokens)
            bar.update()
    means = totals / count
    for square, product, mean in zip(squares, products, means, strict=False):
        square -= count * mean.T @ mean
        product -= count * mean.T @ means[-1]
        spread = square.diagonal().clamp(min=1e-6 * count)
        prior = torch.diag(product.diagonal() / spread)
        penalised = square + torch.diag(_PENALTY * net.d_model / count * spread)
        product[:] = prior + torch.linalg.solve(penalised, product - square @ prior)
    assert origin is not None
    means += origin
    return products, means[-1] - means[:-1] @ products, means[-1]


def _some_streams(net: Network, some: list[list[int]], rng: np.random.Generator) -> Streams:
    """Those of a few tokens of each passage."""
    each = -(-_TOKENS_TO_SCORE // len(some))
    return torch.cat(
        [streams_of(net, x)[:, rng.permutation(len(x))[:each].tolist()] for x in some], 1
    )


def _stretches(
    net: Network, forecasts: Tensor, centre: Tensor, streams: Streams
) -> Float[Tensor, "early 1 1"]:
    wanted, typical = net.logits(streams[-1]).softmax(-1), _logits(net, centre)

    def best(forecast: Tensor) -> float:
        step = _logits(net, forecast) - typical
        loss = partial(torch.nn.functional.cross_entropy, target=wanted)
        search = {"bounds": (0.5, 2), "method": "bounded", "options": {"xatol": 0.03}}
        return minimize_scalar(lambda x: float(loss(typical + x * step)), **search).x

    return torch.tensor([best(forecast) for forecast in forecasts]).float()[:, None, None]


def _divergences(lens: Reader, streams: Streams) -> Float[np.ndarray, " layer"]:
    parts = (lens(part).log_softmax(-1) for part in streams.split(8, 1))
    each = torch.cat([(x[-1].exp() * (x[-1] - x)).sum(-1) for x in parts], 1)
    return each.mean(1).numpy()
