"""The built-in completions. Their words are single tokens in the common tokenizers."""

from collections.abc import Callable
from importlib import resources
from itertools import permutations

from noir_lens.core.sampling import seeded
from noir_lens.tasks.completions import Completions

_NAMES = (
    "Mary John Anna David Sarah James Alice Paul Laura Peter "
    "Emma Mark Kate Tom Lisa Daniel Jane Michael Helen Adam"
)
_PLACES = ("store", "park", "school", "office", "garden", "station", "library", "market")
_THINGS = ("drink", "book", "ball", "ring", "letter", "gift", "key", "ticket")
_STORIES = (
    "When {first} and {second} went to the {place}, {giver} gave a {thing} to",
    "After {first} and {second} arrived at the {place}, {giver} handed a {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} gave a {thing} to",
    "Then {first} and {second} spent the day at the {place}. {giver} passed a {thing} to",
)
_IOI_PROMPTS = 200


def ioi() -> Completions:
    """Indirect object identification (Wang et al. 2022): the name that is not repeated comes next.

    The corrupted prompt repeats the other name. Both orders of the names are equally common.
    """
    rng, pairs, rows = seeded(0), list(permutations(_NAMES.split(), 2)), []
    for number, pick in enumerate(rng.permutation(len(pairs))[:_IOI_PROMPTS]):
        receiver, giver = pairs[pick]
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        words = {
            "first": first,
            "second": second,
            "place": rng.choice(_PLACES),
            "thing": rng.choice(_THINGS),
        }
        story = _STORIES[number // 2 % len(_STORIES)]
        clean, corrupted = (story.format(giver=name, **words) for name in (giver, receiver))
        rows.append((clean, receiver, giver, corrupted))
    prompts, answers, rivals, others = zip(*rows, strict=True)
    return Completions(prompts, answers, rivals=rivals, corrupted=others, name="ioi")


def capitals() -> Completions:
    """Model-written facts. Each row's corrupted prompt and rival are those of another row."""
    lines = (resources.files("noir_lens") / "data/capitals.csv").read_text("utf-8").splitlines()
    countries, cities = zip(*(line.split(",") for line in lines[1:]), strict=True)
    prompts = tuple(f"The capital of {country} is the city of" for country in countries)
    half = len(prompts) // 2
    rivals, corrupted = (column[half:] + column[:half] for column in (cities, prompts))
    return Completions(prompts, cities, rivals=rivals, corrupted=corrupted, name="capitals")


COMPLETIONS: dict[str, Callable[[], Completions]] = {"ioi": ioi, "capitals": capitals}
