"""Our methods and both peers on the same prompts, for time and for held-out accuracy."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

import noir_lens as nl
from benchmarks.cases import Case, without_onednn
from benchmarks.measures import best_seconds
from benchmarks.peers.environments import REQUIREMENTS, ROOT, python_of
from benchmarks.peers.protocol import Entry, Problem
from benchmarks.tables import Tables, at_least, at_most, check_exit
from noir_lens.steering.evaluation import evaluate_each

_LEAST_SPEED_UP = {"steering-vectors, sweep": 25, "steerkit, automatic": 2}


@dataclass(frozen=True)
class Standing:
    """How the relay and the peers' searches did on one case. Accuracy is in per cent."""

    case: Case
    seconds: dict[str, float]
    accuracy: dict[str, float]
    peers: list[str]


def compete(cases: Sequence[Case], tables: Tables) -> None:
    """sms_spam and sst2 on every model."""
    columns = ("model", "data", "search", "seconds", "passes", "held-out accuracy, %", "chosen")
    tables.start("Beside the peers", *columns)
    standings = []
    for case in [one.but(data=data) for data in ("sms_spam", "sst2") for one in cases]:
        with tables.attempt(case.name, case.data):
            standings.append(_run(case, tables))
    columns = ("model", "data", "figure", "measured", "target", "oneDNN off")
    tables.start("The relay against the peers", *columns)
    for standing in standings:
        _judge(standing, tables)


def ask(peer: str, problem: Problem) -> list[Entry]:
    """Run a peer in its own environment."""
    command = [python_of(peer), "-m", f"benchmarks.peers.with_{peer.replace('-', '_')}"]
    question = json.dumps(asdict(problem))
    done = subprocess.run(command, cwd=ROOT, input=question, capture_output=True, text=True)
    check_exit(done.returncode, done.stderr)
    return [Entry(**entry) for entry in json.loads(done.stdout)]


def problem_of(case: Case) -> Problem:
    prompts, targets = case.train.tokenized(case.model), case.train.targets.tolist()
    held_out = case.held_out.tokens(case.model)
    return Problem(
        case.model_name, list(prompts.objective.candidates), prompts.tokens, targets, held_out
    )


def _run(case: Case, tables: Tables) -> Standing:
    fits = {name: case.fits()[name] for name in ("relay", "Deep Noir")}
    fits["gradient"] = partial(nl.discover, case.model, case.train, method="gradient")
    found = {name: fit() for name, fit in fits.items()}
    jobs = {"one pass": case.plain_pass(), "oneDNN off": without_onednn()(fits["relay"]), **fits}
    standing = Standing(case, best_seconds(jobs, case.repeats), {}, [])

    def enter(search: str, accuracy: float, chosen: str) -> None:
        standing.accuracy[search], taken = 100 * float(accuracy), standing.seconds.get(search)
        cells = (taken, taken and taken / standing.seconds["one pass"], standing.accuracy[search])
        tables.add(case.name, case.data, search, *cells, chosen)

    steerings = [None, *(one.steering for one in found.values())]
    plain, *scores = evaluate_each(case.model, case.held_out, steerings, in_full=0)
    enter("unsteered", plain.accuracy, f"{len(case.held_out)} held-out examples")
    for (name, one), score in zip(found.items(), scores, strict=True):
        enter(name, score.accuracy, one.describe() if one.helps else "nothing")
    for peer in REQUIREMENTS:
        with tables.attempt(case.name, case.data, peer):
            for entry in ask(peer, problem_of(case)):
                standing.peers.append(search := f"{peer}, {entry.search}")
                standing.seconds[search] = entry.seconds
                enter(search, np.mean(entry.answers == case.held_out.targets), entry.chosen)
    return standing


def _judge(standing: Standing, tables: Tables) -> None:
    case, seconds, accuracy = standing.case, standing.seconds, standing.accuracy
    for search, target in _LEAST_SPEED_UP.items():
        if search in standing.peers:
            gain, off = (seconds[search] / seconds[ours] for ours in ("relay", "oneDNN off"))
            figure = f"times faster than {search}"
            tables.add(case.name, case.data, figure, gain, at_least(gain, target), off)
    if not set(_LEAST_SPEED_UP) <= set(standing.peers):
        return  # with a peer missing, the best one is not known
    # The better of the two searches, and then a tuned one too if that is better still.
    bests = (max(searches, key=accuracy.get) for searches in (_LEAST_SPEED_UP, standing.peers))
    for best in dict.fromkeys(bests):
        if case.data == "sst2":
            lead = accuracy["relay"] - accuracy[best]
            tables.add(case.name, case.data, f"points ahead of {best}", lead, at_least(lead, 10))
        else:
            ours, theirs = 100 - accuracy["relay"], 100 - accuracy[best]
            verdict = at_most(ours, round(theirs / 2, 6))
            tables.add(case.name, case.data, f"% errors; target is half of {best}", ours, verdict)
