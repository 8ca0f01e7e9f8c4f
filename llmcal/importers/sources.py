"""Tell what kind of SOURCE a path is, and read it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from llmcal.errors import LlmcalError, first_few, flag, warn
from llmcal.importers import lm_eval, openai_batch
from llmcal.importers.columns import TableOptions
from llmcal.importers.labelling import with_labels
from llmcal.importers.predictions import Imported, read_predictions
from llmcal.labels.keys import read_key
from llmcal.record import identity
from llmcal.record.files import PathLike, visible
from llmcal.record.folder import RunFolder
from llmcal.record.joining import pool
from llmcal.record.parquet import NotScoresError
from llmcal.record.scores import Scores, read_scores
from llmcal.tabular.reading import NoHeaderError
from llmcal.tabular.yaml_files import validated

Source = Scores | PathLike

# Tools whose results hold what a model wrote and no score for each option, by words that their files have.
WITHOUT_OPTION_SCORES: dict[str, list[tuple[bytes, ...]]] = {
    "inspect": [(b'"eval"', b'"task_id"'), (b'"eval"', b'"plan"'), (b'"eval"', b'"samples"')],
    "HELM": [(b'"adapter_spec"',), (b'"request_states"',), (b'"instance_id"', b'"train_trial_index"')],
}


class LoadedRun(NamedTuple):
    scores: Scores
    paths: list[PathLike]


def load_scores(source: PathLike, *, labelled: bool = True, **columns: Any) -> Scores:
    """Read a run's folder, a Parquet file of scores, lm-eval logs, batch output, or a table of predictions.

    `columns` are the column flags of `llmcal report`. With `labelled=False`, a table needs no labels.
    """
    scores = load(source, columns, labelled).scores
    pa.default_memory_pool().release_unused()  # Arrow would keep the file's room, which NumPy cannot use
    return scores


def as_scores(source: Source, **columns: Any) -> Scores:
    if isinstance(source, str | os.PathLike):
        return load_scores(source, **columns)
    if not isinstance(source, Scores):
        raise LlmcalError("give Scores, or the path of a file: see load_scores and Scores.from_logits")
    if columns:
        raise LlmcalError(f"{first_few(columns)} is not a setting that applies to Scores")
    return source


def paths_among(sources: Sequence[object]) -> list[PathLike]:
    return [source for source in sources if isinstance(source, str | os.PathLike)]


def load(
    source: PathLike,
    columns: dict[str, Any],
    labelled: bool,
    remembered: dict[str, Any] | None = None,
    known_options: list[str] | None = None,
) -> Imported:
    """`remembered` are a calibrator's column flags, and `known_options` the names of its options."""
    given = {name: os.fspath(v) if isinstance(v, Path) else v for name, v in columns.items() if v is not None}
    if isinstance(given.get("answer_key"), list):
        given["answer_key"] = given["answer_key"][-1]
    options, path = validated(TableOptions, given), Path(source).expanduser()
    if not path.exists():
        raise LlmcalError(f"{source}: no such file or folder")
    if path.is_dir():
        return _stored(_from_folder(path), path, options, labelled)
    if path.suffix.lower() == ".parquet":
        with suppress(NotScoresError):
            return _stored(read_scores(path), path, options, labelled)
    start = _start(path)
    if lm_eval.is_log(path, start):
        return _stored(lm_eval.read_log(path), path, options, labelled)
    if openai_batch.is_batch(start):
        return Imported(openai_batch.read_batch(path, options, labelled, known_options))
    _refuse_other_tools(path, start)
    try:
        return read_predictions(path, options, labelled, remembered or {})
    except NoHeaderError as error:
        advice = "run `llmcal score` on them first" if labelled else "add --model"
        raise LlmcalError(f"{error}. If these are questions, {advice}") from error


def load_runs(sources: Sequence[PathLike], **columns: Any) -> dict[str, LoadedRun]:
    """Each source is a run, but files of one run's folder with a task each stay together."""
    sources = [run for source in sources for run in _runs_in(source)]
    paths = [Path(source).expanduser().resolve() for source in sources]
    loaded = [load_scores(source, **columns) for source in sources]
    tasks = [task for scores in loaded for task in scores.prompts]
    siblings = all(path.is_file() and path.parent == paths[0].parent for path in paths)
    if siblings and _one_model(loaded) and len(set(tasks)) == len(tasks):
        return {paths[0].parent.name: LoadedRun(pool(loaded), list(sources))}
    numbered = [f"{source} ({place})" for place, source in enumerate(sources, 1)]
    namings = [[path.name for path in paths], list(map(str, sources)), numbered]
    names = next(names for names in namings if len(set(names)) == len(names))
    return {
        name: LoadedRun(scores, [source]) for name, scores, source in zip(names, loaded, sources, strict=True)
    }


def _runs_in(source: PathLike) -> list[PathLike]:
    """A sweep's folder stands for the runs in it."""
    folder = Path(source).expanduser()
    if not folder.is_dir() or visible(folder, "*.parquet"):
        return [source]
    runs: list[PathLike] = [
        run for run in visible(folder, "*/") if (run / ".lock").exists() and visible(run, "*.parquet")
    ]
    return runs or [source]


def _one_model(loaded: list[Scores]) -> bool:
    first = loaded[0].run
    return all(
        scores.run.raw
        and bool(scores.run.model) == bool(first.model)
        and not identity.POOLING.refusals(identity.differences(first, scores.run, chat=False))
        for scores in loaded
    )


def _stored(scores: Scores, path: Path, options: TableOptions, labelled: bool) -> Imported:
    if idle := options.given.keys() - {"answer_key", "answer_format"}:
        warn(
            f"{path} is no table of predictions, so {first_few(map(flag, sorted(idle)))} does not apply to it"
        )
    if options.answer_key and labelled:
        key = read_key(options.answer_key, list(scores.ids), list(scores.tasks))
        scores = with_labels(scores, key, options.answer_format)
    return Imported(scores)


def _start(path: Path) -> bytes:
    """Of a JSON file: enough to tell what wrote it."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        return b""
    with path.open("rb") as file:
        return file.read(2**20)


def _refuse_other_tools(path: Path, start: bytes) -> None:
    for tool, signs in WITHOUT_OPTION_SCORES.items():
        is_archive = tool == "inspect" and path.suffix.lower() == ".eval"
        if is_archive or any(all(word in start for word in words) for words in signs):
            raise LlmcalError(
                f"{path} is a result of {tool}, which keeps the answer that the model wrote and no score for "
                "each option. Score its questions with `llmcal score`, or export confidence and correct"
            )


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
    files = [
        file for pattern in ("*.json*", "*/*.json*") for file in visible(path, pattern) if file.is_file()
    ]
    logs = [file for file in files if lm_eval.is_log(file, _start(file))]
    logs = [log for log in logs if log.parent == path] or logs
    if len(folders := sorted({log.parent for log in logs})) > 1:
        raise LlmcalError(f"{path} holds several runs: name one or more of {first_few(folders)}")
    parts = []
    for log in logs:
        try:
            parts.append(lm_eval.read_log(log))
        except lm_eval.UnsuitableLog as error:
            if len(logs) == 1:
                raise
            warn(f"{error}. It is left out")
    if not parts:
        for file in [*files, *visible(path, "*.eval")]:
            _refuse_other_tools(file, _start(file))
        raise LlmcalError(f"{path} holds no scores of llmcal's and no usable logs of lm-eval's")
    return parts
