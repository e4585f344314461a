"""The experiments that a study can run, and the options that its file may give each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, JsonValue, PositiveInt, ValidationError

from noir_lens.core.messages import NoirLensError, check_choice
from noir_lens.core.result import Result
from noir_lens.experiments import paper
from noir_lens.experiments.comparison import compare
from noir_lens.methods import choose_methods


class _Sizes(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    train_size: PositiveInt | None = None
    folds: PositiveInt | None = None
    max_held_out: PositiveInt | None = None


class _Fitting(_Sizes):
    methods: list[str] | str | None = None
    harden: bool | None = None


class _Comparing(_Fitting):
    """Any other option is a setting of one of the methods."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]


class _Auditing(_Fitting):
    sentences: list[str] | None = None
    scales: list[float] | float | None = None


class _Ablating(_Sizes):
    variants: list[str] | None = None


class _Washing(_Sizes):
    sizes: list[float] | float | None = None
    rank: PositiveInt | None = None


class Experiment(NamedTuple):
    run: Callable[..., Result]
    options: type[_Sizes]


EXPERIMENTS = {
    "compare": Experiment(compare, _Comparing),
    "baselines": Experiment(paper.compare_baselines, _Sizes),
    "ablations": Experiment(paper.ablate, _Ablating),
    "washout": Experiment(paper.measure_washout, _Washing),
    "audit": Experiment(paper.audit, _Auditing),
    "reasoning": Experiment(paper.compare_on_questions, _Sizes),
}


def checked_options(experiment: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options as they were given, once their names and types are found to be right."""
    check_choice("experiment", experiment, EXPERIMENTS)
    kind = EXPERIMENTS[experiment].options
    try:
        options = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            check_choice(f"{experiment}'s option", first["loc"][0], kind.model_fields)
        raise NoirLensError(
            f"{experiment}'s option {first['loc'][0]} will not do ({first['msg']}); "
            "see docs/experiments.md."
        ) from error
    if isinstance(options, _Fitting):
        choose_methods(options.methods, **options.model_extra or {})
    return given
