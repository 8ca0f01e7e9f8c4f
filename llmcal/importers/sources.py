"""Tell what kind of SOURCE a path is, and read it."""

from pathlib import Path

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.importers.lm_eval import UnsuitableLog, is_log, read_log
from llmcal.importers.predictions import read_predictions
from llmcal.record.files import PathLike
from llmcal.record.folder import RunFolder
from llmcal.record.scores import NotScoresError, Scores, pool, read_scores
from llmcal.tabular.reading import NoHeaderError


def load_scores(source: PathLike, *, answer_format: str | None = None, labelled: bool = True) -> Scores:
    """Read a run's folder, a Parquet file of scores, lm-eval logs, or a table of predictions.

    With `labelled=False`, a table needs no label column.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return _from_folder(path)
    if not path.exists():
        raise LlmcalError(f"{source}: no such file or folder")
    if path.suffix.lower() == ".parquet":
        try:
            return read_scores(path)
        except NotScoresError:
            pass
    try:
        return read_log(path) if is_log(path) else read_predictions(path, answer_format, labelled)
    except NoHeaderError as error:
        advice = "run `llmcal score` on them first" if labelled else "add --model"
        raise LlmcalError(f"{error}. If these are questions, {advice}") from error


def load_runs(sources: list[str], answer_format: str | None = None) -> dict[str, Scores]:
    """Each source is a run, but files of one run's folder with a task each stay together."""
    paths = [Path(source).expanduser().resolve() for source in sources]
    loaded = [load_scores(source, answer_format=answer_format) for source in sources]
    tasks = [task for scores in loaded for task in scores.provenance]
    made_by = [source for scores in loaded for source in scores.provenance.values()]
    siblings = all(path.is_file() and path.parent == paths[0].parent for path in paths)
    one_model = all(source.raw and source.same_model(made_by[0]) for source in made_by)
    if siblings and one_model and len(set(tasks)) == len(tasks):
        return {paths[0].parent.name: pool(loaded)}
    for names in ([path.name for path in paths], sources, [f"{s} ({i})" for i, s in enumerate(sources, 1)]):
        if len(set(names)) == len(names):
            break
    return dict(zip(names, loaded, strict=True))


def _from_folder(path: Path) -> Scores:
    folder = RunFolder(path)
    parts, unfinished = list(folder.finished().values()), folder.unfinished()
    if unfinished:
        message = (
            f"{path} has unfinished scores of {first_few(unfinished)}: run the same `llmcal score` to go on"
        )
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
    logs = sorted(path.glob("samples_*.json*")) or sorted(path.glob("*/samples_*.json*"))
    if len(folders := sorted({log.parent for log in logs})) > 1:
        raise LlmcalError(f"{path} holds several runs: name one or more of {first_few(folders)}")
    parts = []
    for log in logs:
        try:
            parts.append(read_log(log))
        except UnsuitableLog as error:
            if len(logs) == 1:
                raise
            warn(f"{error}. It is left out")
    if not parts:
        raise LlmcalError(f"{path} holds no scores of llmcal's and no usable samples_* logs of lm-eval's")
    return parts
