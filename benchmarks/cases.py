"""A case is a model and some data. The benchmarks start from one and vary it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from unittest.mock import patch

import noir_lens as nl
from benchmarks import baselines, public_data
from benchmarks.measures import Job
from noir_lens.model import as_network
from noir_lens.model.notes import notes_on


@dataclass(frozen=True)
class Case:
    folder: Path
    model_name: str
    train_size: int = 50
    held_out_size: int = 200
    repeats: int = 3
    data: str = "sms_spam"
    task_options: dict = field(default_factory=dict)

    def but(self, **changes) -> "Case":
        return replace(self, **changes)

    @property
    def name(self) -> str:
        return Path(self.model_name).name

    @property
    def model(self):
        return _loaded(self.model_name)[0]

    @cached_property
    def task(self) -> nl.Task:
        return public_data.load(self.folder, self.data, **self.task_options)

    @property
    def train(self) -> nl.Task:
        return self._split[0]

    @cached_property
    def held_out(self) -> nl.Task:
        return self._split[1].balanced(self.held_out_size)

    @cached_property
    def new_examples(self) -> nl.Task:
        """A few of the held-out examples, for jobs that are timed but not scored."""
        return self.held_out.balanced(50)

    @cached_property
    def _split(self) -> tuple[nl.Task, nl.Task]:
        return self.task.split(self.train_size)

    def plain_pass(self, task: nl.Task | None = None) -> Job:
        """The unit of time: plain Hugging Face on a task's prompts, by default the train ones."""
        tokens = (task or self.train).tokens(self.model)
        return partial(baselines.plain_pass, _loaded(self.model_name)[1], tokens)

    def fits(self) -> dict[str, Job]:
        """The three calls that the speed targets are about, with their default options."""
        return {
            "chronometry": partial(nl.chronometry, self.model, self.train),
            "relay": partial(nl.discover, self.model, self.train, method="relay"),
            "Deep Noir": partial(nl.discover, self.model, self.train),
        }

    def fingerprint(self) -> Job:
        """With one seed and one template. The default repeats this work for more of each."""
        options = {"seeds": 1, "templates": [], "train_size": self.train_size}
        return partial(nl.fingerprint, self.model, self.task, **options)

    def forget_checks(self) -> None:
        """Make the next call check the replay and sign the weights, as a model's first does."""
        notes_on(as_network(self.model)).clear()


@contextmanager
def without_onednn() -> Iterator[None]:
    """noir-lens on torch's default matrix kernels, which the baselines and peers always use."""
    with patch.dict(os.environ, NOIR_LENS_ONEDNN="0"):
        yield


@lru_cache(maxsize=1)
def _loaded(name: str) -> tuple:
    """A model as noir-lens loads it, and a plain copy. Both have run once."""
    model, plain = nl.load_model(name, device="cpu"), baselines.load_plain(name)
    baselines.hooked_pass(model, [[0, 1]], [])
    baselines.plain_pass(plain, [[0, 1]])
    return model, plain
