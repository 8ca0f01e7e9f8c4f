"""A fitted calibrator, and applying it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from llmcal.calibration.grouping import Grouping, category_of, cells_of
from llmcal.calibration.methods import Normalization, apply_all
from llmcal.calibration.samples import checked_temperature, doubts, to_batch
from llmcal.data.table import cell_text
from llmcal.errors import LlmcalError, Shown, first_few, printable_lines, warn
from llmcal.keywords import public
from llmcal.record import provenance, top_lists
from llmcal.record.answers import FALLBACK, MODEL, NO_ANSWER, Answers
from llmcal.record.features import as_numbers, checked_logits
from llmcal.record.files import PathLike, check_replaceable, digest, json_output, write_json
from llmcal.record.prompts import MAX_OPTIONS, PromptFormat, are_positions, option_name, text_keys
from llmcal.record.provenance import Prompts, Provenance
from llmcal.record.scores import Kind, Scores, rows_by
from llmcal.risk.guarantees import Share
from llmcal.risk.rules import Fit
from llmcal.stats.batch import OTHER_SLICE, SLICE, TASK, Batch, ConfidenceBatch, OptionBatch, log_softmax

CALIBRATOR = json_output("a calibrator", "method", "pooled")
FORMAT_VERSION = 4
NO_FIT = "its group had too few labelled questions for a fit of its own"


@dataclass(frozen=True)
class Fallback:
    """The second model of a cascade, which answers where the calibrator would abstain."""

    calibrator: Any  # its own Calibrator, which has no rule
    agreement: Share | None  # as it was asked for; None if the guarantee is about labels
    accuracy: dict[str, Annotated[float, Field(ge=0, le=1)]] | None  # of each model and of the cascade


@dataclass(frozen=True, repr=False)
class Calibrator(Shown):
    """Turns a model's scores into answers with a calibrated confidence. `fit` makes one.

    Examples
    --------
    >>> calibrator = llmcal.fit(scores, max_error=0.1)
    >>> calibrator.predict(scores).abstain
    """

    method: str
    normalize: str
    kind: Kind
    pooled: Fit | None
    tasks: dict[str, Fit]  # with per_task: of each task, or of each group of `by`
    run: Provenance
    prompts: Prompts  # of the tasks that it was fitted on
    fallback: Fallback | None = None
    by: Grouping | None = None

    def __repr__(self) -> str:
        fit, temperature = self.fits[0], self.calibration_temperature
        names = ", then ".join(step.name for step in fit.steps)
        how = f"T = {temperature:.2f}" if temperature and not fit.plain_temperature else names
        how += f", and one for each of {first_few(fit.own_temperatures, 3)}" if fit.own_temperatures else ""
        lines = [
            f"Calibrator({'a fit for each task' if len(self.tasks) > 1 else how})",
            f"  fitted on {sum(one.n for one in self.fits):,} questions of {first_few(self.prompts, 3)}"
            + (f", for {self.run.model}" if self.run.model else ""),
        ]
        if self.answers_nothing:
            lines.append("  answers nothing: its guarantee could not be certified")
        elif fit.abstention:
            name = self.fallback and (self.fallback.calibrator.run.model or "a fallback model")
            wanted = " and ".join(one.sentence() for one in fit.abstention.guarantees)
            action = f"defers to {name}" if name else "abstains"
            lines.append(f"  {action} so that {wanted} ({fit.guarantee})")
        return printable_lines("\n".join(lines))

    @property
    def calibration_temperature(self) -> float | None:
        """The pooled T. It is None for the other methods, and with a fit for each of several tasks."""
        return None if len(self.tasks) > 1 else self.fit_for(None).calibration_temperature

    @property
    def answers_nothing(self) -> bool:
        """A guarantee was asked for, and it could be certified for no task."""
        return all(fit.abstention and not fit.abstention.is_certified for fit in self.fits)

    @cached_property
    def digest(self) -> str:
        """Marks its predictions, so that they are never calibrated twice or judged as another's."""
        parts = [fit.digested() for fit in self.fits]
        tests = [fit.familiarity.digested() for fit in self.fits if fit.familiarity]
        deferral = [self.fallback.calibrator.digest, self.fallback.agreement] if self.fallback else []
        grouping = [asdict(self.by), list(self.tasks)] if self.by else []
        return "c" + digest([*parts, *tests, *deferral, *grouping])[:11]

    @property
    def fits(self) -> list[Fit]:
        return [self.pooled] if self.pooled else list(self.tasks.values())

    def fit_for(self, task: str | None) -> Fit:
        """Where each group has a fit, all of them know the same options, so any will do for a task."""
        if self.pooled or (task is None and len(self.tasks) == 1) or (self.by and task not in self.tasks):
            return self.fits[0]
        if task not in self.tasks:
            raise LlmcalError(
                f"this calibrator has a fit for each of {first_few(self.tasks)}, and none for {task}"
            )
        return self.tasks[task]

    def group_for(self, value: str | None) -> str:
        """The group of a value of its column, or of a task. Refuses one that has no fit."""
        assert self.by
        if value and self.by.source == "category":
            value = category_of(value) or value
        group = OTHER_SLICE if value is None else self.by.group_of(value)
        if not self.pooled and (value is None or group not in self.tasks):
            raise LlmcalError(f"this calibrator has a fit for each {self.by.column}: {first_few(self.tasks)}")
        return group

    def prompts_for(self, task: str | None) -> list[PromptFormat]:
        """The task's own format, or those of all tasks if it is none of them."""
        prompts = [self.prompts[task]] if task in self.prompts else self.prompts.values()
        return [prompt for prompt in prompts if prompt]

    @public
    def predict_proba(
        self,
        logits: ArrayLike | Mapping[Any, Any] | list[Any],
        *,
        sampling_temperature: float = 1.0,
        task: str | None = None,
        options: Sequence[str] | None = None,
    ) -> np.ndarray:
        """Calibrated probabilities from the options' logits. No model is loaded.

        Parameters
        ----------
        logits : array or mapping
            Of the shape (K,) for one question, or (n, K). It may also be a top list, or a list of n of them.
        sampling_temperature : float
            The one that the logits were already divided by, if any.
        task : str, optional
            The questions' task, or their group under `by`. The pooled T serves any that the fit never saw.
        options : list of str, optional
            What the logits or tokens stand for. The default is the calibrator's own options.

        Examples
        --------
        >>> calibrator.predict_proba([-1.2, -4.0, -6.3])
        """
        group = self.group_for(task if task is None else cell_text(task)) if self.by else None
        fit = self.fit_for(group or task)
        if isinstance(fit.steps_for_logits[0], Normalization):
            raise LlmcalError(
                "this calibrator needs each option's length, or its score without the question: give "
                "Scores to predict()"
            )
        if top_lists.from_client(logits) is not None:
            logits = self._from_top_list(logits, options, task, "this reply")
        elif isinstance(logits, list) and logits and top_lists.from_client(logits[0]) is not None:
            logits = [
                self._from_top_list(top, options, task, f"reply {row}") for row, top in enumerate(logits)
            ]
        given = as_numbers(logits)
        values = checked_logits(np.atleast_2d(given)) * checked_temperature(sampling_temperature)
        self._check_width(values.shape[1], task)
        columns = self._in_own_order(options, values.shape[1], task)
        logp, zeros = log_softmax(values[:, columns]), np.zeros(len(values), int)
        named = {TASK: np.full(len(values), task, object), SLICE: np.full(len(values), group, object)}
        batch: Batch = OptionBatch(logp=logp, labels=zeros, folds=zeros, rows=zeros, features=named)
        if self.kind is Kind.CONFIDENCE:
            batch = ConfidenceBatch(p=np.exp(logp[:, 0]), labels=zeros, folds=zeros, rows=zeros)
        probabilities = apply_all(fit.steps_for_logits, batch).probabilities()[:, np.argsort(columns)]
        return probabilities[0] if given.ndim == 1 else probabilities

    @public
    def predict(self, scores: Scores, *, sampling_temperature: float = 1.0, force: bool = False) -> Answers:
        """Calibrate scores and decide. A cascade's deferred questions abstain: `llmcal.predict` answers them.

        Parameters
        ----------
        scores : Scores
            From the model and prompt format that the calibrator was fitted on.
        sampling_temperature : float
            The one that the scores already include, if any.
        force : bool
            Accept another model or prompt format.

        Examples
        --------
        >>> calibrator.predict(scores).to_frame()
        """
        if not isinstance(scores, Scores):
            raise LlmcalError(
                "predict() takes Scores. Give bare logits to predict_proba(), or wrap them with "
                "Scores.from_logits; give a file or a DataFrame to llmcal.predict(calibrator, …)"
            )
        self.check_scores(scores, force)
        return self.apply(scores, sampling_temperature, force)

    def check_scores(self, scores: Scores, force: bool) -> None:
        if scores.kind is not self.kind:
            raise LlmcalError(
                "a table of confidence alone and scores of every option need separate calibrators"
            )
        reads_scores = any(step.reads_scores for fit in self.fits for step in fit.steps)
        if reads_scores and scores.run.is_encoder and self.run.model and not scores.run.model:
            self._refuse(f"it reads the scores of {self.run.model}, which embeddings alone lack", force)
        self.check_source(scores.run, scores.prompts, force=force)
        if self.by and cells_of(scores, self.by.column, self.by.source) is None:
            self.refuse_lacking_column(force)

    def refuse_lacking_column(self, force: bool) -> None:
        assert self.by
        self._refuse(f"it goes by the column {self.by.column}, which these questions lack", force)

    def apply(self, scores: Scores, sampling_temperature: float = 1.0, force: bool = False) -> Answers:
        """The same as `predict`, for scores whose source has been checked already."""
        n, width = scores.logprobs.shape
        scores = self.by.attach(scores) if self.by else scores
        result = Answers(
            calibrator=self.digest,
            kind=self.kind,
            tasks=scores.tasks,
            ids=scores.ids,
            slices=scores.features.get(SLICE),
            answers=np.full(n, NO_ANSWER),
            confidence=np.full(n, np.nan),
            probabilities=np.zeros((n, width)),
            problems=doubts(scores),
            abstain=np.ones(n, bool) if self.fits[0].can_abstain else None,
            answer_sets=np.zeros((n, width), bool) if self.fits[0].conformal else None,
            options=scores.options,
            texts=scores.features.get("answer") if self.kind is Kind.CONFIDENCE else None,
            questions=scores.questions,
            question_keys=scores.question_keys(),
            labels=scores.labels,
            first_part=scores.first_part,
            skipped=scores.features.get("skipped") if scores.labelled.any() else None,
            accepted=scores.features.get("accepted") if self.kind is Kind.CONFIDENCE else None,
            other_label=scores.run.columns.get("other_label", "other"),
        )
        if self.by and self.tasks:
            result.problems[[name not in self.tasks for name in scores.features[SLICE]]] = NO_FIT
        # A question whose scores are not the model's view of it, such as a truncated one, gets no answer.
        # Its answer set has every option, so that a guarantee of coverage still holds.
        answered = scores.answered & ~result.problems.astype(bool)
        if result.answer_sets is not None:
            result.answer_sets[~answered] = scores.mask[~answered]
        for task, rows in scores.task_rows().items():
            self.check_option_count(int(scores.mask[rows].sum(axis=1).max()), task, force)
        for name, rows in (rows_by(scores.features[SLICE]) if self.by else scores.task_rows()).items():
            fit = self.fit_for(name)
            for alike, columns in self._by_columns(scores, rows[answered[rows]], fit, force):
                part = scores if len(alike) == n else scores.take(alike)
                columns = np.arange(part.logprobs.shape[1]) if columns is None else columns
                batch = to_batch(part.with_options_at(columns), sampling_temperature)
                fit.fill(result, alike, columns, batch)
        if self.fallback and result.abstain is not None:
            answered_by = np.where(result.abstain, FALLBACK, MODEL).astype(object)
            return replace(result, answered_by=answered_by, calibrated=np.full(n, self.fits[0].by_labels))
        return result

    def columns_for(self, fit: Fit, names: list[str], force: bool) -> np.ndarray | None:
        """For each of the calibrator's classes, which of these options it is. None takes them as given."""
        if not fit.tells_labels_apart:
            return None
        if fit.option_names is None:
            if not self.prompts_for(None) and not are_positions(names):
                warn(
                    "this calibrator does not record its options' names, so it takes them in the order "
                    "given. Fit it again to have them matched by name"
                )
            return None
        for spelling in (str, str.casefold):
            known, given = ([spelling(name) for name in listed] for listed in (fit.option_names, names))
            if sorted(known) == sorted(given) and len(set(known)) == len(known):
                return np.array([given.index(name) for name in known])
        if given != known[: len(given)] and not (are_positions(known) and are_positions(given)):
            self._refuse(
                f"it belongs to the options {first_few(fit.option_names)}, not {first_few(names)}", force
            )
        return None

    def check_option_count(self, count: int, task: str | None, force: bool = False) -> None:
        if self._tokens(task) and count > self._most_options(task):
            self._refuse(f"it was fitted on far fewer options than {count:,}", force)

    def check_source(self, run: Provenance, prompts: Prompts, *, force: bool = False) -> None:
        """Refuse another model or prompt format. What is unknown cannot be checked."""
        chat = any(prompt.chat for prompt in self.prompts_for(None))
        found = provenance.differences(self.run, run, chat)
        problems = provenance.APPLYING.refusals(found)
        for task, prompt in prompts.items():
            problems += self._prompt_problems(task, prompt) if prompt else []
        if problems:
            self._refuse(problems[0], force)
        for doubt in provenance.APPLYING.doubts(found):
            warn(f"the calibrator may not fit this model: {doubt}")

    @public
    def save(self, path: PathLike) -> None:
        """Write the calibrator as JSON.

        Parameters
        ----------
        path : path
            A new file, or one that holds a calibrator.

        Examples
        --------
        >>> calibrator.save("calibrator.json")
        """
        check_replaceable(path, CALIBRATOR)
        write_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        fallback = None
        if self.fallback:
            fallback = vars(self.fallback) | {"calibrator": self.fallback.calibrator.to_json()}
        return {
            "format_version": FORMAT_VERSION,
            "calibration_temperature": self.calibration_temperature,
            "method": self.method,
            "normalize": self.normalize,
            "kind": self.kind,
            "run": asdict(self.run),
            "prompts": provenance.prompts_to_json(self.prompts),
            "pooled": self.pooled.to_json() if self.pooled else None,
            "tasks": {task: fit.to_json() for task, fit in self.tasks.items()},
            "by": self.by and asdict(self.by),
            "fallback": fallback,
        }

    def _by_columns(
        self, scores: Scores, rows: np.ndarray, fit: Fit, force: bool
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """These rows in groups that list their options alike. Each row is matched by its own names."""
        if scores.options is None or not fit.tells_labels_apart:
            return [(rows, None)] if len(rows) else []
        groups: dict[tuple[str, ...], list[int]] = {}
        for row in rows.tolist():
            groups.setdefault(tuple(scores.options[row] or ()), []).append(row)
        found: list[tuple[np.ndarray, np.ndarray | None]] = []
        as_given = []
        for names, alike in groups.items():
            columns = self.columns_for(fit, list(names), force) if names else None
            if columns is None:
                as_given += alike
            else:
                found.append((np.array(alike), columns))
        return [*found, (np.array(as_given), None)] if as_given else found

    def _prompt_problems(self, task: str, prompt: PromptFormat) -> list[str]:
        """The scores must be asked like one of the calibrator's tasks."""
        misfits = [
            provenance.APPLYING.refusals(provenance.prompt_differences(known, prompt))
            for known in self.prompts_for(task)
        ]
        nearest = min(misfits, key=len, default=[])
        return [f"it belongs to another prompt format ({'; '.join(nearest)})"] if nearest else []

    def _from_top_list(
        self, given: Any, options: Sequence[str] | None, task: str | None, name: str
    ) -> np.ndarray:
        """The options' log-probabilities in one reply, which errors call by `name`."""
        if not (options := options or self._tokens(task)):
            raise LlmcalError('name the options that the tokens stand for, as in options=["A", "B", "C"]')
        if not (top := top_lists.from_client(given)):
            raise LlmcalError(f"{name} has no top list")
        letters = set(map(option_name, range(len(options)))) - set(self.fit_for(task).option_names or ())
        is_lettered = not letters.isdisjoint([*options, max(top, key=top.__getitem__).strip()])
        if is_lettered and any(prompt.style == "cloze" for prompt in self.prompts_for(task)):
            raise LlmcalError(
                "this calibrator was fitted in cloze style, on the options' own text, so it does not hold "
                "for letters. Score with --style letter, and fit again"
            )
        if isinstance(found := top_lists.read_options(options, top), top_lists.Unread):
            raise LlmcalError(f"{name} has no answer: {found}")
        return found[0]

    def _check_width(self, width: int, task: str | None) -> None:
        if self.kind is Kind.CONFIDENCE:
            if width != 2:
                raise LlmcalError(
                    f"this calibrator was fitted on confidence alone, so it takes two columns, the logits of "
                    f"right and of wrong, not {width}. For a confidence, use Scores.from_confidence and "
                    "predict()"
                )
            return
        widths = {len(prompt.labels or ()) for prompt in self.prompts_for(task)}
        if widths and 0 not in widths and width not in widths:
            raise LlmcalError(f"this calibrator belongs to {first_few(widths)} labels, not {width}")
        if width > self._most_options(task):
            raise LlmcalError(
                f"{width:,} logits are far more than the calibrator's options, as in a whole vocabulary. "
                "Give only the options' own, as in logits[..., option_token_ids], or fit on such questions"
            )

    def _most_options(self, task: str | None) -> int:
        """A T carries over to somewhat more options than it was fitted on, but not to far more."""
        fitted = len(self._tokens(task))
        return max(fitted, min(10 * fitted, MAX_OPTIONS), 26) if fitted else MAX_OPTIONS

    def _in_own_order(self, options: Sequence[str] | None, width: int, task: str | None) -> np.ndarray:
        """For each of its classes, which of these options it is. Other names go by their positions."""
        own = [name.strip().casefold() for name in self._tokens(task)]
        given = [name.strip().casefold() for name in options or ()]
        if sorted(own) == sorted(given) and len(set(own)) == len(own) == width:
            return np.array([given.index(name) for name in own])
        return np.arange(width)

    def _tokens(self, task: str | None) -> list[str]:
        """What the model writes for each option: its letter or its name. Empty if that is not recorded."""
        fit = self.fit_for(task)
        names = fit.option_names or (fit.seen.answers if fit.seen else None) or []
        is_lettered = any(prompt.style == "letter" for prompt in self.prompts_for(task))
        if fit.option_names and not is_lettered:
            return fit.option_names
        return [option_name(index) for index in range(len(names))]

    @staticmethod
    def _refuse(problem: str, force: bool) -> None:
        if not force:
            raise LlmcalError(f"the calibrator does not fit: {problem}. Fit a new one, or pass --force")
        warn(f"the calibrator is applied by force: {problem}")


def fingerprints(ids: np.ndarray, questions: np.ndarray | None, confidence: np.ndarray) -> set[str]:
    """`check` knows a fit's own questions by a hash of their text, or else of their id and confidence."""
    if questions is not None:
        return text_keys(questions)
    return {digest([str(name), value]) for name, value in zip(ids, confidence.round(6).tolist(), strict=True)}
