"""What each command does with its flags: a Python call, and printing its result."""

from pathlib import Path
from typing import Any

from tabulate import tabulate

from llmcal.adapters.hf.processes import is_main_process
from llmcal.calibration import fitting, predictor
from llmcal.calibration.calibrator import load_calibrator
from llmcal.errors import LlmcalError
from llmcal.evaluation import compare as comparison
from llmcal.importers.sources import load_runs, load_scores
from llmcal.questions.definition import built_in
from llmcal.record.folder import RunFolder
from llmcal.record.scores import UNLABELLED, concat
from llmcal.report import deployment, text
from llmcal.report.report import Report, evaluate
from llmcal.scoring import run as collect
from llmcal.scoring.config import ModelOptions, run_config
from llmcal.tabular.writing import table_suffix, write_table


def score(config: str | None = None, **flags: Any) -> None:
    run = run_config(config, flags)
    if not run.out:
        raise LlmcalError("give a folder for the results with --out")
    _keep_inputs(_report_files(run.out), run.task)
    scores = collect.execute(run)
    if not is_main_process():
        return
    if run.unlabelled:
        print(f"Stored {len(scores):,} unlabelled questions in {run.out}, for `llmcal predict`.")
        return
    earlier = [
        stored
        for stored in RunFolder(run.out).finished().values()
        if scores.provenance.keys().isdisjoint(stored.provenance) and (stored.labels != UNLABELLED).all()
    ]
    result = evaluate(concat([scores, *earlier]))
    _show(result, text.summary(result), run.out)


def report(
    sources: list[str], out: str | None = None, answer_format: str | None = None, **flags: Any
) -> None:
    _keep_inputs(_report_files(out), sources)
    result = evaluate(load_runs(sources, answer_format), **flags)
    _show(result, text.summary(result), out or _run_folder(sources))


def compare(source: str, out: str | None = None, answer_format: str | None = None, **flags: Any) -> None:
    _keep_inputs(_report_files(out), [source])
    result = comparison.compare(load_scores(source, answer_format=answer_format), **flags)
    _show(result, text.comparison(result), out or _run_folder([source]))


def fit(sources: list[str], out: str, answer_format: str | None = None, **flags: Any) -> None:
    _keep_inputs([Path(out)], sources)
    if Path(out).exists() and Path(out).suffix.lower() != ".json":
        raise LlmcalError(f"--out {out} exists, and is no calibrator: choose a name that ends in .json")
    fitted = fitting.fit([load_scores(path, answer_format=answer_format) for path in sources], **flags)
    fitted.save(out)
    print(f"{deployment.describe(fitted)}\n\nWrote {out}")


def predict(
    calibrator: str,
    source: str,
    out: str,
    sampling_temperature: float = 1.0,
    force: bool = False,
    **flags: Any,
) -> None:
    table_suffix(out)
    _keep_inputs([Path(out)], [calibrator, source])
    fitted = load_calibrator(calibrator)
    others: list[dict[str, str]] = []
    if model := flags.pop("model", None):
        if Path(source).is_dir():
            raise LlmcalError(f"{source} is a folder: stored scores need no --model")
        if sampling_temperature != 1:
            raise LlmcalError("with --model the scores are raw: leave out --sampling-temperature")
        options = {name: flags.pop(name) for name in ModelOptions.model_fields if name in flags}
        scores, others = predictor.score_new_questions(fitted, source, model, force, flags, options)
    elif flags:
        raise LlmcalError(f"--{next(iter(flags)).replace('_', '-')} applies to new questions: add --model")
    else:
        scores = load_scores(source, labelled=False)
    predictions = fitted.predict(scores, sampling_temperature=sampling_temperature, force=force)
    write_table(out, deployment.prediction_rows(scores, predictions, others))
    abstained = "" if predictions.abstain is None else f", abstaining on {predictions.abstain.sum():,}"
    print(f"Wrote {len(scores):,} predictions to {out}{abstained}")


def tasks() -> None:
    print(tabulate([(name, s.style, s.about) for name, s in built_in().items()], ["task", "style", "about"]))
    for name, spec in built_in().items():
        if spec.subjects:
            print("\n" + text.paragraphs([f"{name}: {', '.join(f'{name}_{s}' for s in spec.subjects)}"]))
    print("\n--task also takes a file of your own questions, or a task's YAML file.")


def _show(result: Report, printed: str, out: str | None) -> None:
    print(printed, flush=True)
    if out:
        result.write(out)
        print(
            f"\nWrote {Path(out, 'report.html')}, and beside it report.json, report.csv, report.md and plots/"
        )
    else:
        print("\nAdd --out DIR to write report.html, report.json and the plots.")


def _run_folder(sources: list[str]) -> str | None:
    """A run's report goes beside its scores. Other people's folders are left as they are."""
    return (
        sources[0]
        if len(sources) == 1 and Path(sources[0]).is_dir() and RunFolder(sources[0]).finished()
        else None
    )


def _report_files(out: str | None) -> list[Path]:
    """Those that have the suffix of a possible input."""
    return [Path(out, name) for name in ("report.csv", "report.json")] if out else []


def _keep_inputs(outputs: list[Path], inputs: list[str]) -> None:
    for output in outputs:
        if output.resolve() in [Path(path).resolve() for path in inputs]:
            raise LlmcalError(f"writing {output} would replace an input: choose another --out")
