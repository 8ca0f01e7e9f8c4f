"""Tell what kind of SOURCE a path is, and read it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa

from llmcal.data import tool_logs
from llmcal.data.keys import Key, LabelColumn, Rows, read_keys
from llmcal.data.marking import with_labels
from llmcal.data.predictions import PredictionTable, prediction_table, read_past_answers
from llmcal.data.reading import InMemory, NoHeaderError, wrapped
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.keywords import public
from llmcal.record import provenance
from llmcal.record.answers import CALIBRATOR_COLUMN
from llmcal.record.features import NotScoresError
from llmcal.record.files import PathLike, visible
from llmcal.record.folder import RunFolder, read_scores
from llmcal.record.joining import pool
from llmcal.record.scores import Scores
from llmcal.settings import LabelFlags, SourceSettings, TableColumns, changed, without_effect

Source = Scores | PathLike | Any  # or a table in memory, of one of several libraries
# The fields by which the results of inspect and of HELM are known.
_OTHER_TOOLS = re.compile(rb'"eval":\s*\{[^{]*"task_id":|"(adapter_spec|request_states|train_trial_index)":')
CALIBRATED_ALREADY = (
    "holds answers that are calibrated already, and would be calibrated twice. Give the model's own scores, "
    "or judge these with `llmcal check`"
)


class LoadedRun(NamedTuple):
    scores: Scores
    paths: list[PathLike]


@public
def load_scores(source: Source, *, labelled: bool = True, **settings: Unpack[SourceSettings]) -> Scores:
    """Read stored scores, or another tool's output, as `Scores`.

    Parameters
    ----------
    source : path, DataFrame or Scores
        A run's folder, a Parquet file of scores, lm-eval logs, batch output, or a table of predictions.
    labelled : bool
        With False, a table needs no labels, and no answer key is read.

    Examples
    --------
    >>> scores = llmcal.load_scores("predictions.csv", label_column="truth")
    """
    if labelled:
        return labelled_scores(source, settings)
    if settings["answer_key"] is not None:
        without_effect(["answer_key"], "with labelled=False")
    found = read_source(source, settings, None)
    return found if isinstance(found, Scores) else found.finished(found.scores)


def labelled_scores(source: Source, settings: SourceSettings, needs_labels: bool = True) -> Scores:
    return pooled_scores([source], settings, needs_labels)


def fallback_answers(source: Source, settings: SourceSettings) -> Scores:
    """A fallback model's scores. To fit a cascade, a log of its bare answers will do too."""
    try:
        return labelled_scores(source, settings, needs_labels=False)
    except NoHeaderError:
        return read_past_answers(wrapped(source), settings)


def pooled_scores(sources: Sequence[Source], settings: SourceSettings, needs_labels: bool = True) -> Scores:
    """Reads one run, or several as one, with their own labels and those of any answer keys."""
    keys = read_keys(settings)
    needs_own = needs_labels and not keys
    found = [read_source(source, settings, keys, needs_own_labels=needs_own) for source in sources]
    parts = with_keys(found, keys, settings)
    del found
    pa.default_memory_pool().release_unused()  # Arrow would keep the file's room, which NumPy cannot use
    return parts[0] if len(parts) == 1 else pool(parts)


def with_keys(
    found: Sequence[Scores | PredictionTable], keys: list[Key], settings: LabelFlags
) -> list[Scores]:
    """Joins labels to each source: first its own, and then each key's, which corrects those before it."""
    lacking = [_lacks_labels(one) for one in found]
    for one, lacks_labels in zip(found, lacking, strict=True):
        if isinstance(one, Scores) or one.id_key or one.settings["id_column"]:
            continue
        if (lacks_labels or len(found) == 1) and not all(key.is_sheet for key in keys):
            raise LlmcalError(
                f"--answer-key matches rows by id, and {one.table.path} has no id column: pass --id-column "
                "NAME, or --id-column none to number its rows from 0"
            )
    rows = [rows_of(one) for one in found] if keys else []
    matched = [key.match(rows, lacking) for key in keys]
    parts = []
    for place, one in enumerate(found):
        columns = [key.as_sample(rows[place], each[place]) for key, each in zip(keys, matched, strict=True)]
        if isinstance(one, Scores):
            parts.append(_corrected(one, columns, settings))
            continue
        scores = _with_own_labels(one, columns)
        if scores.questions is None and (texts := one.questions):  # a column `text` shows the repeats
            scores = scores.with_features(question=texts)
        parts.append(one.finished(_corrected(scores, columns, settings), one.own_labels))
    return parts


def _lacks_labels(found: Scores | PredictionTable) -> bool:
    if isinstance(found, Scores):
        return not found.labelled.all()
    return not (found.own_labels and all(found.own_labels.texts))


def _with_own_labels(found: PredictionTable, keyed: list[LabelColumn]) -> Scores:
    if not (own := found.own_labels):
        return found.scores
    if keyed:
        found.table.refuse_problems()  # so that only the labels' problems are cleared below
        with suppress(LlmcalError):
            return with_labels(found.scores, own, found.settings)
        # A label that cannot be read does no harm where a key replaces it.
        found.table.problems.clear()
        is_replaced = np.any([column.is_filled for column in keyed], axis=0)
        own = replace(own, places=[None if replaced else row for row, replaced in enumerate(is_replaced)])
    return with_labels(found.scores, own, found.settings)


def _corrected(scores: Scores, columns: list[LabelColumn], settings: LabelFlags) -> Scores:
    if replaces_all(scores.labelled, columns):
        scores = scores.without_labels()
    for column in columns:
        scores = with_labels(scores, column, settings)
    return scores


def replaces_all(known: np.ndarray, columns: Sequence[LabelColumn]) -> bool:
    """A sheet of rows that all have labels already is there to stand in for those, not to correct a few."""
    has_sheet = any(column.draws and any(column.texts) for column in columns)
    return has_sheet and bool(np.any([known, *(column.is_filled for column in columns)], axis=0).all())


def rows_of(found: Scores | PredictionTable) -> Rows:
    scores = found if isinstance(found, Scores) else found.scores
    return Rows(scores.tasks, scores.ids, found.questions, scores.logprobs)


def paths_among(sources: Sequence[object]) -> list[PathLike]:
    return [source for source in sources if isinstance(source, str | os.PathLike)]


def read_source(
    source: Source,
    settings: SourceSettings,
    keys: list[Key] | None,
    remembered: dict[str, Any] | None = None,
    known_options: list[str] | None = None,
    *,
    needs_own_labels: bool = False,
) -> Scores | PredictionTable:
    """`keys` are None if no labels will be read. `remembered` and `known_options` are a calibrator's."""
    if isinstance(source, Scores):
        return _as_stored(source, settings)
    path = wrapped(source)
    if not isinstance(path, InMemory):
        if not isinstance(source, str | os.PathLike):
            raise LlmcalError("give Scores, a table or a path: see load_scores and Scores.from_logits")
        path = Path(source).expanduser()
        if not path.exists():
            raise LlmcalError(f"{source}: no such file or folder")
        if (stored := _stored_or_logged(path)) is not None:
            return _as_stored(stored, settings)
        if tool_logs.is_batch(_start(path)):
            if needs_own_labels:
                raise LlmcalError(
                    f"{path} is OpenAI batch output, which does not say what is right. Pass --answer-key "
                    "FILE, a table of id (the custom_id) and label"
                )
            written = [text for key in keys or () for text in key.labels.texts if text]
            return tool_logs.read_batch(path, settings["score_columns"] or known_options, written)
    try:
        table, settings = prediction_table(path, settings, remembered or {})
        if table.holds(CALIBRATOR_COLUMN) and table.holds("confidence"):
            raise LlmcalError(
                f"{path} {CALIBRATED_ALREADY}. If it does not, rename its column {CALIBRATOR_COLUMN}"
            )
        return PredictionTable(table, settings, keys, needs_own_labels, known_options or [])
    except NoHeaderError as error:
        step = "add --model, or a server's --base-url" if keys is None else "run `llmcal score` on them first"
        raise NoHeaderError(f"{error}. If these are questions, {step}") from error


def _stored_or_logged(path: Path) -> Scores | None:
    """Reads llmcal's own scores or lm-eval's logs. Returns None for a file of another kind."""
    if path.is_dir():
        return _from_folder(path)
    if path.suffix.lower() == ".parquet":
        with suppress(NotScoresError):
            return read_scores(path)
    start = _start(path)
    if tool_logs.is_log(path, start):
        return tool_logs.read_log(path)
    if path.suffix.lower() == ".eval" or _OTHER_TOOLS.search(start):
        raise LlmcalError(
            f"{path} is a result of inspect or HELM, which keep the answer that the model wrote and no score "
            "for each option. Score its questions with `llmcal score`, or export confidence and correct"
        )
    return None


def load_runs(sources: Sequence[PathLike], settings: SourceSettings) -> dict[str, LoadedRun]:
    """Each source is a run, but files of one run's folder with a task each stay together."""
    sources = [run for source in sources for run in _runs_in(source)]
    paths = [Path(source).expanduser().resolve() for source in sources]
    loaded = [labelled_scores(source, settings) for source in sources]
    tasks = [task for scores in loaded for task in scores.prompts]
    siblings = all(path.is_file() and path.parent == paths[0].parent for path in paths)
    if siblings and _one_model(loaded) and len(set(tasks)) == len(tasks):
        return {paths[0].parent.name: LoadedRun(pool(loaded), list(sources))}
    numbered = [f"{source} ({place})" for place, source in enumerate(sources, 1)]
    namings = [[path.name for path in paths], list(map(str, sources)), numbered]
    names = next(names for names in namings if len(set(names)) == len(names))
    runs = [LoadedRun(scores, [source]) for scores, source in zip(loaded, sources, strict=True)]
    return dict(zip(names, runs, strict=True))


def _runs_in(source: PathLike) -> list[PathLike]:
    """A sweep's folder stands for the runs in it."""
    folder = Path(source).expanduser()
    if not folder.is_dir() or visible(folder, "*.parquet"):
        return [source]
    runs: list[PathLike] = [run for run in visible(folder, "*/") if RunFolder(run).finished()]
    return runs or [source]


def _one_model(loaded: list[Scores]) -> bool:
    first = loaded[0].run
    return all(
        scores.run.raw
        and bool(scores.run.model) == bool(first.model)
        and not provenance.POOLING.refusals(provenance.differences(first, scores.run, chat=False))
        for scores in loaded
    )


def _as_stored(scores: Scores, settings: SourceSettings) -> Scores:
    idle = list(changed(settings, TableColumns))
    idle += ["id_column"] if settings["id_column"] and not settings["answer_key"] else []
    without_effect(idle, "on stored scores or logs, which are no table of predictions")
    return scores


def _start(path: Path) -> bytes:
    """Returns enough of a JSON file to tell what wrote it, and nothing of any other file."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        return b""
    with path.open("rb") as file:
        return file.read(2**20)


def _from_folder(path: Path) -> Scores:
    folder = RunFolder(path)
    parts, unfinished = list(folder.finished().values()), folder.unfinished()
    if unfinished or folder.journal.exists():
        which = f" of {first_few(unfinished)}" if unfinished else ""
        message = f"{path} has unfinished scores{which}: run the same `llmcal score` to go on"
        if not parts:
            raise LlmcalError(message)
        warn(message)
    parts = parts or _logs(path)
    try:
        return pool(parts)
    except LlmcalError as error:
        raise LlmcalError(f"{path}: {error}. Name the files that you want") from error


def _logs(path: Path) -> list[Scores]:
    # The harness puts its logs in a subfolder named after the model.
    files = [*visible(path, "*.json*"), *visible(path, "*/*.json*")]
    logs = [file for file in files if file.is_file() and tool_logs.is_log(file, _start(file))]
    logs = [log for log in logs if log.parent == path] or logs
    if len(folders := sorted({log.parent for log in logs})) > 1:
        raise LlmcalError(f"{path} holds several runs: name one or more of {first_few(folders)}")
    parts = []
    for log in logs:
        try:
            parts.append(tool_logs.read_log(log))
        except tool_logs.UnsuitableLog as error:
            if len(logs) == 1:
                raise
            warn(f"{error}. It is left out")
    if not parts:
        raise LlmcalError(f"{path} holds no scores of llmcal's and no usable logs of lm-eval's")
    return parts
