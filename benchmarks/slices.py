"""What a T for each task or group gains, how well the search finds a failing slice, and the guarantees."""

from collections.abc import Sequence

import numpy as np
from common import MMLU_TABLES, show, start
from scipy.special import softmax
from simulated import rng

import llmcal
from llmcal.calibration.methods import ShrunkTemperatures, Temperature
from llmcal.calibration.recipes import Fitter, Recipe
from llmcal.calibration.samples import labelled, to_batch
from llmcal.evaluation.slices import search
from llmcal.stats.intervals import ece_floor
from llmcal.stats.metrics import binned


def draw(n: int, temperatures: Sequence[float], as_tasks: bool, spread: float = 2.0):
    """Each row is of one of the groups at random. Returns the scores and the true probabilities."""
    truth, groups = rng.normal(0, spread, (n, 4)), rng.integers(len(temperatures), size=n)
    p = softmax(truth, axis=1)
    labels = (p.cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    logits = truth * np.array(temperatures)[groups, None]
    scores = llmcal.Scores.from_logits(logits, labels, tasks=groups if as_tasks else "all")
    return scores if as_tasks else scores.with_columns({"group": [f"g{one}" for one in groups]}), p


def nll_on_the_rest(scores: llmcal.Scores, n: int, draws: int) -> list[str]:
    batch, rows = to_batch(scores), []
    for _ in range(draws):
        fitting, rest = map(batch.take, np.split(rng.permutation(len(batch)), [n]))
        rows.append(
            [step.fit(fitting).apply(rest).log_losses().mean() for step in (Temperature, ShrunkTemperatures)]
        )
    return [f"{value:.4f}" for value in np.mean(rows, axis=0)]


def named_column(temperatures: Sequence[float]) -> str | None:
    scores, _ = draw(2000, temperatures, as_tasks=False)
    noise = {
        f"noise{k}": rng.integers(size, size=2000).astype(str).tolist()
        for k, size in enumerate([2, 2, 3, 4, 5, 8, 10, 100, 1000, 10**6])
    }
    scores = scores.with_columns(scores.columns | noise)
    found = search(scores, Fitter(labelled(scores).pooled).out_of_fold(Recipe("temperature")))
    return found[0][0].column if found else None


def ece_by_group(by: str | None) -> list[float]:
    """Each group's ECE on as many new rows, and its noise floor."""
    (scores, _), (new, _) = (draw(2000, [0.6, 2.5], as_tasks=False) for _ in range(2))
    answers, found = llmcal.fit(scores, by=by).predict(new), []
    for name in ("g0", "g1"):
        rows = new.columns["group"] == name
        bins = binned(answers.confidence[rows], (answers.answers == new.labels)[rows])
        found += [bins.ece, ece_floor(bins)]
    return found


def guarantees(count: int, by: str | None, per_task: bool, trials: int) -> list[str]:
    temperatures, rows = np.geomspace(0.6, 2.5, count), []
    new, p = draw(20_000, temperatures, not by, spread=4)
    for _ in range(trials):
        scores, _ = draw(1000, temperatures, not by, spread=4)
        result = llmcal.fit(scores, max_error=0.1, coverage=0.9, by=by, per_task=per_task).predict(new)
        wrong, covered = 1 - p[np.arange(len(p)), result.answers], (p * result.answer_sets).sum(axis=1)
        names = (new.columns[by] if by else new.tasks) if per_task else np.zeros(len(p))
        for name in set(names):
            kept = (names == name) & ~result.abstain
            is_missed = wrong[kept].sum() > 0.1 * kept.sum()
            rows.append((is_missed, kept.sum() / np.sum(names == name), covered[names == name].mean()))
    return [f"{value:.1%}" for value in np.mean(rows, axis=0)]


if __name__ == "__main__":
    arguments = start(__doc__, trials=200, draws=10)
    trials, draws = arguments.trials, arguments.draws
    sources = {name: llmcal.load_scores(MMLU_TABLES[name]) for name in ("70b_instruct", "8b_instruct")}
    sources["57 tasks with one true T"] = draw(14_000, [1.5] * 57, as_tasks=True)[0]
    rows = [[name, n, *nll_on_the_rest(one, n, draws)] for name, one in sources.items() for n in (500, 2000)]
    show("NLL on the other questions", ["scores", "labels", "one T", "shrunk"], rows)

    rows = []
    for temperatures in ([0.6, 2.5], [1.0, 1.0]):
        named = [named_column(temperatures) for _ in range(trials)]
        rows.append(
            [temperatures, f"{named.count('group') / trials:.1%}", f"{1 - named.count(None) / trials:.1%}"]
        )
    show("The search, beside ten columns of noise", ["true Ts", "names the column", "names any"], rows)

    means = {by: np.mean([ece_by_group(by) for _ in range(2 * draws)], axis=0) for by in (None, "group")}
    rows = [[by, *(f"{value:.3f}" for value in values)] for by, values in means.items()]
    show("ECE in each group", ["--by", "T = 0.6", "its floor", "T = 2.5", "its floor"], rows)

    cases = [(20, None, False), (4, None, True), (4, "group", False), (4, "group", True)]
    show(
        "--max-error 0.1 --coverage 0.9, on 1,000 labels",
        ["tasks or groups", "--by", "--per-task", "target missed", "answered", "sets that cover"],
        [[*case, *guarantees(*case, trials)] for case in cases],
    )
