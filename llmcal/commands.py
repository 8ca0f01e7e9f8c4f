"""The commands. Each makes one Python call and prints its result, and some return an exit status.

A function's parameters are the command's arguments: positional before the `*`, and flags after it. Its
docstring is the command's help and example. Each ends by printing the next command. Slow imports stand
inside the functions, to keep --help instant.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Unpack

import llmcal
from llmcal.errors import printable_lines
from llmcal.settings import (
    CheckSettings,
    CompareSettings,
    DataDir,
    FitSettings,
    Flag,
    LabelSettings,
    Limit,
    PredictSettings,
    ReportSettings,
    RunArguments,
    ServeSettings,
)

PREVIEWED = 3  # questions of each task, unless --limit or --subset says how many
ALARM = 3  # the exit status of a command that worked, and whose answer is no

SOURCE = Flag("a run's folder, stored scores, lm-eval logs, batch output or a table of predictions", "SOURCE")
Questions = Annotated[str | None, Flag("a file of your own questions, or anything that --task takes", "FILE")]
Calibrator = Annotated[str, Flag("what `llmcal fit` wrote", "FILE.json")]
Model = Annotated[str | None, Flag("the model to ask (default: the one that was scored)", "ID_OR_DIR")]
Fallback = Annotated[str | None, Flag("for a cascade: the fallback model's scores", "SOURCE")]
ReportFolder = Annotated[str | None, Flag("where to write the report (default: a run's own folder)", "DIR")]
Figures = Annotated[Literal["png", "pdf", "svg"], Flag("the format of the files in plots/", default="png")]


def preview(file: Questions = None, **settings: Unpack[RunArguments]) -> None:
    """Show the prompts that a model would see.

    llmcal preview questions.csv
    """
    from llmcal.record.prompts import option_name
    from llmcal.report.next_steps import to_score
    from llmcal.scoring.run import run_config

    rows = llmcal.preview(**_with_file(file, settings))
    for task, columns in rows.columns.items():
        _say(f"{task} {columns}")
    out = settings.get("out")
    most = len(rows) if "limit" in settings or "subset" in settings else PREVIEWED
    shown = rows[: 1 if out else most]
    for row in shown:
        _say(f"\n--- {row['task']}, id {row['id']} ---\n{row['prompt']}\n---")
        for position, (option, scored) in enumerate(zip(row["options"], row["scored"], strict=True)):
            mark = "right" if position == row["label"] else ""
            note = "" if scored.strip() == option else f"  (scored as {scored!r})"
            _say(f"{mark:>5} {option_name(position)}. {option}{note}")
        if row["accepted"]:
            _say(f"right {' | '.join(row['accepted'])}")
    where = f"All are in {out}" if out else "--limit N shows more, and --out FILE.jsonl writes all"
    _say(f"\nThat is {len(shown):,} of {len(rows):,} questions. {where}.")
    config = run_config(settings.get("config"), {})
    given: dict[str, object] = {name: None for name in ("model", "out") if config.get(name)}
    given |= {name: value for name, value in settings.items() if name not in ("out", "limit", "subset")}
    _next(to_score([file] if file else [], rows[0]["task"], given, "Score them all."))


def score(file: Questions = None, **settings: Unpack[RunArguments]) -> None:
    """Score a model on your own file or on tasks, and report on its calibration.

    llmcal score messages.csv --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/messages
    """
    from llmcal.adapters.hf.processes import is_main_process
    from llmcal.api.reports import evaluate_run
    from llmcal.evaluation.runs import MAX_TASKS
    from llmcal.evaluation.schema import Cause
    from llmcal.report.next_steps import Step, arguments, to_label
    from llmcal.scoring.run import REQUIRED, execute, refuse_incomplete, run_config

    given = dict(settings)
    config = settings.pop("config", None)
    run = run_config(config, _with_file(file, settings))
    refuse_incomplete(run, list(REQUIRED))
    assert run["out"]
    wants_report = not (run["unlabelled"] or run["no_report"])
    if wants_report and is_main_process():
        _check_out(run["out"], [run["task"], config])
    scores = execute(run, most_tasks=MAX_TASKS if wants_report else None)
    if not is_main_process():
        return
    if wants_report and scores.labelled.any():
        result = evaluate_run(scores, run["out"])
        if result["pooled"].get("chance_cause") == Cause.ONE_LETTER and not run["base_url"]:
            again = {"style": "cloze", "out": f"{Path(run['out'])}-cloze", "overwrite": None}
            result["in_cloze_style"] = arguments([file] if file else [], given | again)
        _show(result, run["out"])
        return
    labelled, unanswered = scores.labelled.sum(), (~scores.answered).sum()
    aside = f", and {unanswered:,} are set aside" if unanswered else ""
    _say(f"Stored {len(scores):,} questions in {run['out']}; {labelled:,} have a label{aside}.")
    if not (labelled or run["unlabelled"]):
        _say("If a column holds the right answers, name it with --answer-column: nothing is scored again.")
    folder = arguments([run["out"]], {})
    _next(
        Step("Report on them.", "report", folder)
        if labelled
        else to_label(folder, Path(run["out"], "sheet.csv"))
    )


def report(
    sources: Annotated[list[str], SOURCE],
    *,
    calibrator: Annotated[str | None, Flag("judge this stored calibrator on these data", "FILE.json")] = None,
    out: ReportFolder = None,
    figures: Figures = "png",
    **settings: Unpack[ReportSettings],
) -> int:
    """Report on stored scores, or rank several runs.

    llmcal report runs/smol
    """
    out = out or _run_folder(sources)
    _check_out(out, [sources, calibrator, settings.get("answer_key")])
    result = llmcal.evaluate(sources, calibrator=calibrator, **settings)
    _show(result, out, figures)
    return ALARM if "gate" in result and result["gate"]["worse"] else 0


def compare(
    source: Annotated[str, SOURCE],
    *,
    out: ReportFolder = None,
    model: Model = None,
    figures: Figures = "png",
    **settings: Unpack[CompareSettings],
) -> None:
    """Compare the sampling temperature with the calibration temperature.

    llmcal compare runs/smol --sample
    """
    from llmcal.report.documents import comparison

    out = out or _run_folder([source])
    _check_out(out, [source, settings.get("answer_key")])
    result = llmcal.compare(source, model=model, **settings)
    _show(result, out, figures, comparison(result.content))


def label(
    sources: Annotated[list[str], Flag("questions, scores, a table, or the service's logs", "SOURCE")],
    *,
    n: Annotated[int, Flag("how many rows to add; 0 only says where things stand")],
    out: Annotated[str, Flag("the sheet, as .csv or .xlsx; the same command adds to it", "SHEET.csv")],
    **settings: Unpack[LabelSettings],
) -> None:
    """Sample rows to label, onto a sheet.

    llmcal label runs/pool --n 100 --out sheet.csv
    """
    _say(str(llmcal.label(sources, n=n, out=out, **settings)))


def fit(
    sources: Annotated[list[str], SOURCE],
    *,
    out: Annotated[str, Flag("where to write the calibrator", "FILE.json")],
    fallback: Fallback = None,
    **settings: Unpack[FitSettings],
) -> int:
    """Fit a calibrator to deploy.

    llmcal fit runs/smol --max-error 0.1 --out calibrator.json
    """
    from llmcal.report.deployment import describe
    from llmcal.report.next_steps import after_fit

    calibrator = llmcal.fit(sources, fallback=fallback, out=out, **settings)
    unwritten = f"Nothing can be guaranteed, so {out} was not written."
    _say(f"{describe(calibrator)}\n\n{unwritten if calibrator.answers_nothing else f'Wrote {out}'}")
    _next(*after_fit(calibrator, out, sources, fallback, settings))
    return ALARM if calibrator.answers_nothing else 0


def predict(
    source: Annotated[str, Flag("new questions, stored scores or a table of logits", "INPUT")],
    *,
    calibrator: Calibrator,
    out: Annotated[str, Flag("where to write: .csv, .tsv, .xlsx, .json, .jsonl or .parquet", "FILE")],
    model: Model = None,
    fallback: Annotated[str | None, Flag("a cascade's fallback model: scores or a config", "SOURCE")] = None,
    **settings: Unpack[PredictSettings],
) -> None:
    """Apply a calibrator.

    llmcal predict --calibrator calibrator.json new.csv --out answers.csv
    """
    from llmcal.report.next_steps import Step, to_check

    rows = llmcal.predict(calibrator, source, model=model, fallback=fallback, out=out, **settings)
    has_rule = isinstance(rows[0].get("abstain"), bool)
    abstained = f", abstaining on {sum(row['abstain'] for row in rows):,}" if has_rule else ""
    _say(f"Wrote {len(rows):,} predictions to {out}{abstained}")
    again = Step("These rows fitted the calibrator, so they cannot check it. Run this on new questions.")
    _next(again if rows.are_fitted_on else to_check(calibrator, out))


def check(
    sources: Annotated[list[str], Flag("what `predict` takes, its output, or the service's logs", "SOURCE")],
    *,
    calibrator: Calibrator,
    model: Model = None,
    fallback: Fallback = None,
    out: Annotated[str | None, Flag("where to write check.json and check.html", "DIR")] = None,
    **settings: Unpack[CheckSettings],
) -> int:
    """Tell whether a calibrator's guarantees still hold on new data.

    llmcal check --calibrator calibrator.json answers.jsonl
    """
    from llmcal.report.next_steps import after_unlabelled_check

    result = llmcal.check(calibrator, sources, model=model, fallback=fallback, out=out, **settings)
    _say(f"{result}\n")
    if out:
        _say(f"Wrote {Path(out, 'check.html')}, and beside it check.json")
    else:
        _say("Add --out DIR to write check.json and a page.")
    if not result["labelled"] and not settings.get("answer_key"):
        given = {"calibrator": calibrator, "model": model, "fallback": fallback, "out": out, **settings}
        _next(*after_unlabelled_check(llmcal.load_calibrator(calibrator), sources, given))
    return ALARM if result.alarms else 0


def serve(
    *,
    calibrator: Annotated[list[str], Flag("each is named after its file's stem", "FILE.json[,…]")],
    model: Model = None,
    fallback: Annotated[str | None, Flag("for a cascade: the fallback model's config", "CONFIG")] = None,
    **settings: Unpack[ServeSettings],
) -> None:
    """Answer questions over HTTP.

    llmcal serve --calibrator calibrator.json --log answers.jsonl
    """
    from llmcal.report.next_steps import to_check

    llmcal.serve(calibrator, model, fallback=fallback, **settings)
    if log := settings.get("log"):
        _next(*(to_check(one, log) for one in calibrator))
    os._exit(0)  # Python's own exit takes seconds while a thread is still in a forward pass


def sweep(
    config: Annotated[str, Flag("its model, shots, style, chat and instruction may be lists", "CONFIG")],
    *,
    out: Annotated[str | None, Flag("for the runs and their report; the same command resumes", "DIR")] = None,
    limit: Limit = None,
    data_dir: DataDir = None,
    figures: Figures = "png",
) -> int:
    """Score every combination in a config, and rank the runs.

    llmcal sweep sweep.yaml --out runs/sweep
    """
    result = llmcal.sweep(config, out, figures=figures, limit=limit, data_dir=data_dir)
    _say(f"Wrote report.html, .json, .csv, .md and .tex, tables/ and plots/, beside the runs.\n\n{result}")
    return 1 if result["failures"] else 0


def tasks() -> None:
    """List the built-in tasks.

    llmcal tasks
    """
    from llmcal.data.definitions import built_in
    from llmcal.report.next_steps import Step
    from llmcal.report.text import paragraphs, terminal, words

    rows = [
        {"task": words(name), "style": words(definition.style), "about": words(definition.about)}
        for name, definition in built_in().items()
    ]
    _say(terminal(rows))
    for name, definition in built_in().items():
        if definition.subjects:
            _say("\n" + paragraphs([f"{name}: {', '.join(f'{name}_{s}' for s in definition.subjects)}"]))
    purpose = "See a task's prompts. A file of your own questions, or a task's YAML, may stand in its place."
    _next(Step(purpose, "preview", ["tickets"]))


def _with_file(file: str | None, settings: RunArguments) -> RunArguments:
    return settings | {"task": [file, *settings.get("task", [])]} if file else settings


def _say(text: str) -> None:
    print(printable_lines(text), flush=True)


def _next(*steps: object) -> None:
    for step in steps:
        _say(f"\n{step}")


def _show(result: "llmcal.Report", out: str | None, figures: str = "png", printed: str = "") -> None:
    from llmcal.report.documents import for_terminal
    from llmcal.report.summary import summarize

    _say(printed or for_terminal(result.content))
    if out:
        result.write(out, figures=figures)
        _say(
            f"\nWrote {Path(out, 'report.html')}\n  and beside it report.json, .csv, .md and .tex, "
            "suspect_labels.csv, tables/ and plots/"
        )
    else:
        _say("\nAdd --out DIR to write report.html, report.json and the plots.")
    _next(summarize(result.content).step)


def _run_folder(sources: list[str]) -> str | None:
    """A run's report goes beside its scores. Other people's folders are left as they are."""
    from llmcal.record.folder import RunFolder

    is_run = len(sources) == 1 and Path(sources[0]).is_dir() and RunFolder(sources[0]).finished()
    return sources[0] if is_run else None


def _check_out(out: str | None, inputs: list[object]) -> None:
    if out:
        llmcal.Report.check_folder(out, inputs)


COMMANDS: dict[str, Callable[..., int | None]] = {
    one.__name__: one
    for one in (preview, score, report, label, fit, predict, serve, check, compare, sweep, tasks)
}
