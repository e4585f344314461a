"""What a steering was fitted on: the model, the prompt and the train examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from jaxtyping import Bool, Int

from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.core.storage import Saved
from noir_lens.engine.recording import Recording
from noir_lens.model import Steerable
from noir_lens.model.signature import Signature, signature_of
from noir_lens.tasks import copies
from noir_lens.tasks.examples import Examples, Some
from noir_lens.tasks.prompts import PromptFormat
from noir_lens.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Origin(Saved, tag="origin"):
    """What a steering was fitted on."""

    model: str
    signature: Signature
    task: str
    format: PromptFormat
    seed: int
    train_digests: Int[np.ndarray, " example"]
    """Hashes of the train texts, so that a score on them is never taken for a held-out one."""
    train_cores: Int[np.ndarray, " hash"]
    """Hashes by which their near-copies are known."""
    train_prompts: Int[np.ndarray, " prompt"]
    """Hashes of their tokens, by which texts that differ only where they are cut are known."""
    dtype: str | None = None
    """That of the model's weights, such as "float32"."""

    @classmethod
    def of(cls, recording: Recording) -> "Origin":
        net, train = recording.net, recording.train
        # The page is the one that was recorded, and the limit the one from before any hardening.
        recorded = recording.prompts.format or train.format.for_model(net.model)
        return cls(
            model=net.name,
            signature=signature_of(net, recording.prompts.objective.candidates),
            task=train.name,
            format=recorded.changed(max_text_tokens=train.format.text_limit),
            seed=recording.seed,
            train_digests=copies.digests(train.texts),
            train_cores=train.telltale,
            train_prompts=copies.prompt_digests(recording.prompts.tokens),
            dtype=dtype_of(net),
        )

    @classmethod
    def unknown(cls, net: Steerable) -> "Origin":
        """The origin of a vector from elsewhere, of which only the model is known."""
        none = np.empty(0, np.int64)
        signature, no_labels = signature_of(net), PromptFormat(())
        return cls(net.name, signature, "unknown", no_labels, 0, none, none, none, dtype_of(net))

    @property
    def knows_train(self) -> bool:
        """Whether the train texts are known. If not, no score can be called held-out."""
        return len(self.train_digests) > 0

    def seen(
        self, task: Examples, tokens: Sequence[list[int]] = ()
    ) -> Bool[np.ndarray, " example"]:
        """Which of a task's texts are train examples or copies, by their `tokens` too if given."""
        limit = self.format.text_limit
        cores = task.cores if task.format.text_limit == limit else copies.cores(task.texts, limit)
        seen = np.isin(copies.digests(task.texts), self.train_digests)
        if tokens:
            seen |= np.isin(copies.prompt_digests(tokens), self.train_prompts)
        return seen | copies.among(cores, self.train_cores)

    def formatted(self, task: Some) -> Some:
        """The task, in the steering's prompt format wherever it has left a choice open."""
        fitted = self.format
        if not (fitted.classes and isinstance(task, Task)):  # completions are used as typed
            return task
        if not set(task.classes) <= set(fitted.classes):
            raise NoirLensError(
                f"The steering answers {listing(fitted.classes)}, but the data has "
                f"{listing(task.classes)}; rename the labels with a label map."
            )
        own = task.format.options() | {"classes": None}
        if isinstance(task.template, tuple):  # messages leave no choice
            own["chat"] = True
        chosen = {name: value for name, value in own.items() if value is not None}
        if differing := [name for name, value in chosen.items() if value != getattr(fitted, name)]:
            notify(f"The task's {listing(differing)} is not what the steering was fitted with.")
        return cast(Some, task.in_format(fitted.changed(**chosen)))


def dtype_of(net: Steerable) -> str:
    return str(net.embedding.dtype).removeprefix("torch.")
