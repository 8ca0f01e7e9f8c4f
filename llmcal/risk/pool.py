"""The join of scores and labels: which labels may be used, and whether they can speak for the whole pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from llmcal.calibration.methods import NORMALIZATIONS, Step, apply_all
from llmcal.calibration.samples import DOUBTFUL, to_batch
from llmcal.data.keys import lots
from llmcal.data.marking import accepted_names
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.answers import Answers
from llmcal.record.health import has_no_mass, mass_warnings
from llmcal.record.labels import Design, Draw, Labels
from llmcal.record.scores import Kind, Scores
from llmcal.risk.guarantees import answer_names
from llmcal.stats.batch import Batch, once_each
from llmcal.stats.thresholds import RANDOM_STARTS, SUREST_STARTS, Strata

DIFFER = 1e-3  # the p-value below which the labelled rows are not like the others
LEAST_GAP = 0.05  # and by how much their shares of some confidence must differ
FEWEST_TO_COMPARE = 10


@dataclass(frozen=True)
class Pool:
    """The rows that a fit or a report is about, labelled or not."""

    scores: Scores
    normalize: str = "none"
    sampling_temperature: float = 1.0

    @classmethod
    def join(cls, scores: Scores, normalize: str = "none", sampling_temperature: float = 1.0) -> Self:
        """Every use of labels starts here. It groups near-duplicates, and drops what cannot be pooled."""
        labels = Labels.of(scores)
        if (are_surest := labels.are_surest).any() and not labels.sheet:
            if not (labels.known & ~are_surest).any():
                raise LlmcalError(
                    "rows that were chosen on different sheets cannot be pooled: fit on one sheet, or on "
                    "random rows"
                )
            warn(
                f"the {np.sum(are_surest & labels.known):,} labels that were chosen with --max-error are "
                "left out, as they are no random sample. They serve only a fit on that sheet alone"
            )
            scores = labels.without(are_surest).beside(scores)
        keys = scores.question_keys()
        options = None if scores.option_names else scores.options  # shared labels tell no rows apart
        parts = scores.questions, scores.features.get("context"), options
        if (merged := grouped(keys, labels.known | labels.skipped, *parts)) is not keys:
            assert merged is not None
            scores = scores.with_features(group=merged)
        return cls(scores, normalize, sampling_temperature)

    def take(self, rows: np.ndarray) -> Self:
        return self if len(rows) == len(self.scores) else replace(self, scores=self.scores.take(rows))

    @cached_property
    def labels(self) -> Labels:
        return Labels.of(self.scores)

    @cached_property
    def batch(self) -> Batch:
        """The rows that were not set aside, in their order."""
        answered = self.scores.answered
        usable = self.scores if answered.all() else self.scores.take(answered)
        return replace(to_batch(usable, self.sampling_temperature), rows=np.flatnonzero(answered))

    @cached_property
    def wrong(self) -> np.ndarray:
        """(n,) bool: the model's own answer is not the label, or it gave none."""
        wrong = np.ones(len(self.scores), bool)
        wrong[self.batch.rows] = ~self.batch.correct
        return wrong

    @cached_property
    def class_names(self) -> list[str] | None:
        """The options that every row has a score for. Those without a name go by their index."""
        if self.scores.kind is not Kind.OPTIONS:
            return None
        if self.scores.options is None and self.scores.mask[self.scores.answered].all():
            return [str(index) for index in range(self.scores.mask.shape[1])]
        return self.scores.option_names

    @cached_property
    def answer_names(self) -> np.ndarray | None:
        """(n,): the model's own answers, where they are classes."""
        if (names := answer_names(self.batch, self.class_names)) is None:
            return None
        every_row = np.full(len(self.scores), "", object)
        every_row[self.batch.rows] = names
        return every_row

    @cached_property
    def label_names(self) -> np.ndarray | None:
        if self.class_names:
            return self.labels.names(self.class_names, other_label="")
        is_named = self.scores.kind is Kind.CONFIDENCE and self.answer_names is not None
        return accepted_names(self.scores.features.get("accepted"), self.labels.known) if is_named else None

    @property
    def surest_for(self) -> float | None:
        """The error that the labelled rows were chosen to guarantee. They serve nothing else."""
        return self.labels.sheet.max_error if self.labels.sheet else None

    @cached_property
    def bias(self) -> str | None:
        """Why the labelled rows cannot speak for the others, if they cannot."""
        if self.scores.labelled.all():
            return None
        rows = self.batch.rows
        written = self.scores.features.get("answer")
        answers = self.batch.answers if written is None else written[rows]
        return difference(self.labels.take(rows), self.scores.tasks[rows], self.batch.confidence, answers)

    def require_mass(self, steps: Sequence[Step]) -> None:
        """Refuses to guarantee answers that the model never meant to give. A probe gives its own."""
        if not any(step.reads_states for step in steps):
            for task, part in self.scores.by_task().items():
                if has_no_mass(part):
                    raise LlmcalError(f"{task}: nothing can be guaranteed, as {mass_warnings(part)[0]}")

    def notes(self) -> list[str]:
        """Says how many rows have a label, if only some do."""
        scores = self.scores
        if scores.labelled.all():
            return []
        count = scores.labelled.sum()
        note = f"{count:,} of the {len(scores):,} questions have a label, and only those are used"
        lacking = sorted(scores.prompts.keys() - set(scores.tasks[scores.labelled]))
        return [note + (f". None is of {first_few(lacking)}, which no guarantee covers" if lacking else "")]

    def strata(self, sheet: Draw) -> tuple[Strata, np.ndarray]:
        """The pool ranked by its raw scores, for an anytime-valid test, and the order of the draw."""
        labels, raw = self.labels, apply_all(NORMALIZATIONS[self.normalize], self.batch)
        ranks, wrong = np.full(len(labels), -np.inf), np.ones(len(labels))
        ranks[raw.rows] = np.where(raw.features.get(DOUBTFUL, False), -np.inf, raw.log_odds())
        wrong[raw.rows] = ~raw.correct
        wrong[~labels.known & ~labels.skipped] = np.nan
        is_surest = sheet.design is Design.SUREST
        if is_surest:
            tasks = self.scores.tasks if len(self.scores.prompts) > 1 else None
            order = np.unique(lots(tasks, self.scores.ids, sheet.seed), return_index=True)[1]
        else:
            rows = np.flatnonzero(labels.on_sheet)
            order = rows[np.unique([draw.number for draw in labels.draws[rows]], return_index=True)[1]]
        is_first = once_each(labels.groups[order], np.arange(len(order)))
        starts = SUREST_STARTS if is_surest else RANDOM_STARTS
        strata = Strata(ranks, ranks[order], wrong[order], is_first, starts)
        in_strata = {place for cut in strata.cuts for place in strata.labelled(cut).tolist()}
        if is_surest and len(in_strata) < np.sum(labels.known[order]) / 2:
            raise LlmcalError(
                "the sheet's rows are not those that `llmcal label` draws from these scores. Chosen rows "
                "serve only the very scores that they were drawn from"
            )
        return strata, order


def grouped(
    keys: np.ndarray | None, labelled: np.ndarray, questions: np.ndarray | None, *more: np.ndarray | None
) -> np.ndarray | None:
    """Returns the question keys, with one key for each group of labelled rows that are nearly the same.

    Such rows would give each other's labels away across a split, and are no independent evidence. They are
    compared by their `questions`, and by any `more` columns of text.
    """
    if keys is None or questions is None or not labelled.any() or not all(keys[labelled]):
        return keys
    from llmcal.stats.duplicates import near_duplicates

    rows = np.flatnonzero(labelled)
    distinct, first, place = np.unique(keys[rows].astype(str), return_index=True, return_inverse=True)
    columns = [column[rows[first]] for column in (questions, *more) if column is not None]
    texts = [" ".join(str(cell) for cell in cells if cell) for cells in zip(*columns, strict=True)]
    groups = near_duplicates(texts)
    leaders = np.unique(groups, return_index=True)[1]
    if len(leaders) == len(distinct):
        return keys
    merged = keys.copy()
    merged[rows] = distinct[leaders[groups[place]]].tolist()
    return merged


def first_part_problem(rows: Scores | Answers) -> str | None:
    """A file may be sorted, so its first rows cannot speak for the rest, however they were labelled."""
    if rows.first_part is None or not rows.first_part.any():
        return None
    return (
        f"--limit took only the first rows of {first_few(dict.fromkeys(rows.tasks[rows.first_part]))}, which "
        "are no random sample, so they support no guarantee. Run the same `llmcal score` without --limit, "
        "or with --subset N and a new --out"
    )


def refuse_first_part(rows: Scores | Answers) -> None:
    if problem := first_part_problem(rows):
        raise LlmcalError(problem)


def difference(labels: Labels, tasks: np.ndarray, confidence: np.ndarray, answers: np.ndarray) -> str | None:
    """How the labelled rows clearly differ from the unlabelled rows of their task, if they do.

    Rows from a sheet need no test, as their sampling design is known.
    """
    picked = labels.known | labels.skipped
    if picked.all() or labels.on_sheet[picked].all():
        return None
    from scipy.stats import ks_2samp

    from llmcal.stats.significance import p_same_shares

    names = dict.fromkeys(tasks)
    for task in names:
        sides = [(tasks == task) & side for side in (picked, ~picked)]
        if min(side.sum() for side in sides) < FEWEST_TO_COMPARE:
            continue
        level, where = DIFFER / len(names), f" in {task}" if len(names) > 1 else ""
        ours, others = (confidence[side] for side in sides)
        test = ks_2samp(ours, others, method="asymp")
        if test.pvalue < level and test.statistic > LEAST_GAP:
            return f"their confidence{where} is {ours.mean():.0%} on average, against {others.mean():.0%}"
        if p_same_shares(*(answers[side].astype(str) for side in sides)) < level:
            return f"the model gives them other answers{where}"
    return None
