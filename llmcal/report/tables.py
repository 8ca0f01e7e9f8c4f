"""The report's tables, as cells that each format can lay out, and the rows of its CSV files."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

from llmcal.errors import first_few
from llmcal.evaluation.schema import (
    POOLED,
    ByLabel,
    Calibrated,
    Content,
    Difference,
    Entry,
    Metrics,
    Rate,
    Run,
    Verdict,
    entries,
    overall,
    ranked,
    run_label,
    runs,
    task_names,
)
from llmcal.record.prompts import Asking
from llmcal.record.scores import SAMPLING_GRID
from llmcal.report.text import MISSING, Cell, Table, count, number, share, without, words

LOSSES = {"ece": "ECE", "nll": "NLL", "brier": "Brier"}
DETAILS = {
    "confidence": "confidence",
    "ece": "ECE",
    "ece_floor": "ECE floor",
    "smooth_ece": "smooth ECE",
    "classwise_ece": "class-wise ECE",
    "nll": "NLL",
    "brier": "Brier",
    "auroc": "AUROC",
    "aurc": "AURC",
}
SAMPLED = ("accuracy", "off_option", "ece", "nll", "vote_accuracy", "vote_ece", "vote_nll")
SAMPLING_COLUMN = re.compile(rf"tau_[\d.eT+-]+_({'|'.join(SAMPLED)})")  # of report.csv
LABELS_SHOWN = 30
PROMPT_SETTINGS = ("style", "chat", "chat_args", "instruction", "context_columns")


def temperature_name(sampling_temperature: float) -> str:
    return f"τ = {sampling_temperature:g}" if sampling_temperature else "greedy"


def temperature_interval(task: Metrics) -> list[float] | None:
    """An end that the data do not set is 0 or infinite."""
    if "calibration_temperature_interval" not in task:
        return None
    low, high = task["calibration_temperature_interval"]
    shrunk = task.get("shrunk_calibration_temperature", low)
    low, high = min(low, shrunk), max(high, shrunk)
    unbounded = task.get("calibration_temperature_unbounded")
    return [0 if unbounded == "below" else low, inf if unbounded == "above" else high]


def verdict(task: Metrics) -> str:
    """A model at chance can be miscalibrated too, and then both are said."""
    shown = [Verdict(task["verdict"])]
    calibration = Verdict(task.get("calibration_verdict", task["verdict"]))
    if calibration not in (shown[0], Verdict.CALIBRATED):
        shown.append(calibration)
    return ", ".join(shown)


def metric(stage: Mapping[str, Any] | None, name: str) -> Cell:
    return number(stage.get(name), stage.get("intervals", {}).get(name)) if stage else Cell(MISSING)


def tasks(report: Content) -> Table:
    """The main table, with a row for each of `entries`. T and "after" are the default calibrator's."""
    rows = []
    for entry in entries(report):
        task, found = entry.metrics, entry.default
        row = {"task": words(entry.name)} | run_column(entry)
        row |= {"n": count(task["n"]), "accuracy": number(task["accuracy"], task["accuracy_interval"])}
        row["acc_norm"] = number(task["accuracy_norm"])
        row["accuracy after"] = number(found.accuracy if found and found.method != "temperature" else None)
        row["confidence"] = metric(task["before"], "confidence")
        row["T"] = number(found.calibration_temperature if found else None, temperature_interval(task), ".2f")
        for name, heading in LOSSES.items():
            row[f"{heading} before"] = metric(entry.before, name)
            row[f"{heading} after"] = metric(found.after if found else None, name)
            if name == "ece":
                row["ECE floor"] = number(entry.before["ece_floor"])
        rows.append(row | {"verdict before": words(verdict(task))})
    optional = "acc_norm", "accuracy after", "T"
    return without(rows, [name for name in optional if all(row[name].value is None for row in rows)])


def run_column(entry: Entry) -> dict[str, Cell]:
    """A report on one run does not name it."""
    return {"run": words(entry.label)} if entry.run else {}


def csv_rows(report: Content) -> list[dict[str, Any]]:
    """The table of tasks at full precision, with a column for each end of each interval."""

    def with_ends(name: str, value: float | None, interval: Sequence[float] | None) -> dict[str, Any]:
        low, high = interval or (None, None)
        return {name: value, f"{name}_low": low, f"{name}_high": high}

    rows = []
    for entry in entries(report):
        task = entry.metrics
        row: dict[str, Any] = {"run": entry.run} if entry.run else {}
        row |= {"task": entry.name, "n": task["n"]}
        row |= with_ends("accuracy", task["accuracy"], task["accuracy_interval"])
        row |= with_ends("calibration_temperature", entry.calibration_temperature, temperature_interval(task))
        for stage, found in _stages(entry).items():
            intervals = found.get("intervals", {})
            for name in ("confidence", "ece", "nll", "brier", "auroc"):
                row |= with_ends(f"{name}_{stage}", found.get(name), intervals.get(name))
            row |= {f"{name}_{stage}": found.get(name) for name in ("ece_floor", "smooth_ece")}
        row |= {name: task.get(name) for name in ("accuracy_norm", "outcome", "verdict")}
        row["set_aside"] = task.get("set_aside", 0)
        default = _after(entry.default)
        row |= {f"{name}_default": default.get(name) for name in ("accuracy", *LOSSES)}
        row |= _settings(entry.run_content, entry.task)
        for stage, found in _stages(entry).items():
            row |= {f"{name}_{stage}": found.get(name) for name in ("classwise_ece", "aurc")}
        rows.append(row | _sampling_columns(entry))
    columns = dict.fromkeys(name for row in rows for name in row)  # tasks may differ in their grid of τ
    return [columns | row for row in rows]


def _sampling_columns(entry: Entry) -> dict[str, Any]:
    """The table of the two temperatures, as columns such as tau_0.7_accuracy and tau_T_ece."""
    if not (sampling := entry.metrics["sampling"]):
        return {}
    grid: dict[float, Mapping[str, Any]] = {row["sampling_temperature"]: row for row in sampling["grid"]}
    named = {f"{tau:g}": grid[tau] for tau in (grid if sampling["whole_vocabulary"] else SAMPLING_GRID)}
    named["T"] = grid.get(sampling.get("tau_at_t", -1), {})
    return {f"tau_{tau}_{key}": row.get(key) for tau, row in named.items() for key in SAMPLED}


def _stages(entry: Entry) -> dict[str, Mapping[str, Any]]:
    """The metrics before and after the task's own T. Those after it are empty if there is no T."""
    return {"before": entry.metrics["before"], "after": entry.metrics["after"] or {}}


def _after(found: Calibrated | None) -> Mapping[str, Any]:
    return {**found.after, "accuracy": found.accuracy} if found else {}


def _shots(prompt: Mapping[str, Any]) -> int:
    return prompt.get("lm_eval_shots") or len(prompt["shots"])


def _settings(run: Run, task: str | None) -> dict[str, Any]:
    """How a task was scored. For the pooled tasks, a setting on which they differ is empty."""
    found = []
    for facts in run["provenance"].values() if task is None else [run["provenance"][task]]:
        prompt = facts["prompt"] or {}
        row = {"model": facts["model"], "shots": _shots(prompt) if prompt else None}
        found.append(row | {name: prompt.get(name) for name in ("style", "chat", "instruction")})
    differing = {name for one in found for name in one if one[name] != found[0][name]}
    return found[0] | dict.fromkeys(differing)


def varied(report: Content) -> dict[str, dict[str, str]]:
    """The settings in which the runs differ, in words. It is empty unless they tell all the runs apart."""
    found = {name: _settings(run, None) for name, run in runs(report).items()}
    named: dict[str, dict[str, str]] = {name: {} for name in found}
    for key in ("model", "shots", "style", "chat", "instruction"):
        values = list(dict.fromkeys(settings[key] for settings in found.values()))
        if key == "model" and None in values:
            return {}
        if len(values) > 1:
            for name, settings in found.items():
                named[name][key] = _in_words(key, settings[key], values)
    are_apart = len({tuple(one.values()) for one in named.values()}) == len(named) > 1
    return named if are_apart else {}


def _in_words(key: str, value: Any, values: list[Any]) -> str:
    """Names one of the values that a setting takes in several runs."""
    if key == "chat":
        return "chat" if value else "no chat"
    if value in (None, ""):
        return f"default {key}"
    if key == "instruction":
        return f"instruction {values.index(value) + 1} ({textwrap.shorten(value, 30, placeholder='…')})"
    if key == "model" and [Path(model).name for model in values].count(Path(value).name) == 1:
        return Path(value).name
    return f"{value}-shot" if key == "shots" else value


def details(entry: Entry) -> Table:
    stages = {stage: found for stage, found in _stages(entry).items() if found}
    if entry.scaled:
        stages["after its own T"] = stages.pop("after")
        stages["gain, paired"] = entry.scaled.gain
    rows = []
    for stage, found in stages.items():
        cells = {
            heading: metric(found, key) if key in found else Cell("") for key, heading in DETAILS.items()
        }
        rows.append({"": words(stage)} | cells)
    return rows


def decisions(entry: Entry) -> Table:
    rows = []
    for method, decision in entry.metrics.get("decisions", {}).items():
        row = {"method": words(method), "guarantee": words(decision.get("guarantee", "exact"))}
        for found in decision["shares"]:
            row[f"≤ {found['max_error']:.0%} wrong: guaranteed"] = share(found["guaranteed"])
            row[f"≤ {found['max_error']:.0%} wrong: hindsight"] = share(found["hindsight"])
        rows.append(row)
    return rows


def rare_labels(entry: Entry) -> Table:
    rows = []
    for one in entry.metrics.get("rare_labels", ()):
        row = {"label": words(one["label"]), "n": count(one["n"])}
        row |= {"precision": number(one["precision"]), "recall": number(one["recall"])}
        for cost in one["costs"]:
            left = cost["left_to_people"]
            cell = words(f"needs {cost['rows_needed']} rows") if left is None else share(left)
            row[f"left to people at a recall of {cost['recall']:.0%}"] = cell
        rows.append(row | {"precision that can be guaranteed": number(one["guaranteed_precision"])})
    return rows


def calibrators(entry: Entry) -> Table:
    nothing = {**entry.metrics["before"], "accuracy": entry.metrics["accuracy"], "gain": None}
    methods: dict[str, Mapping[str, Any]] = {"none": nothing, **entry.methods} if entry.methods else {}
    rows = []
    for name, method in methods.items():
        row = {
            "method": words(name),
            "changes answers": words("yes" if method.get("changes_answer") else "no"),
        }
        row |= {"accuracy": number(method["accuracy"]), "ECE": metric(method, "ece")}
        for key in ("classwise_ece", "nll", "brier", "auroc", "aurc"):
            row[DETAILS[key]] = number(method.get(key))
        rows.append(row | {"NLL gain": metric(method["gain"], "nll")})
    return rows


def method_tests(entry: Entry) -> Table:
    """Each method less the simplest, which is the first."""
    rows = []
    for name, method in entry.methods.items():
        if found := method.get("less_simplest"):
            p = found["nll"]["p_value"]
            row = {"method": words(name), "less": words(next(iter(entry.methods)))}
            row["NLL"] = _change(found["nll"])
            row["p of NLL"] = number(p) if p >= 0.001 else Cell("< 0.001", value=p)
            rows.append(row | {"Brier": _change(found["brier"]), "ECE": _change(found.get("ece"))})
    return rows


def signals(entry: Entry) -> Table:
    return [
        {
            "signal": words(signal["name"]),
            "n": count(signal["n"]),
            "AUROC": number(signal["auroc"], signal["auroc_interval"]),
            "ECE before": number(signal["ece_before"]),
            "ECE after": number(signal["ece_after"]),
        }
        for signal in entry.metrics.get("signals", [])
    ]


def estimates(entry: Entry) -> Table:
    if not (found := entry.metrics.get("estimates")):
        return []
    named = {"answers that are right": found["accuracy"]}
    named |= {f"label {name}": estimate for name, estimate in found["shares"].items()}
    return [
        {"share of": words(name), "estimate": number(one["value"], one["interval"])}
        for name, one in named.items()
    ]


def suspects(report: Content) -> list[dict[str, Any]]:
    """The rows of suspect_labels.csv. Once its labels are filled in, it is an answer key."""
    rows = [row for entry in overall(report) for row in entry.metrics.get("blind_sheet", [])]
    columns = dict.fromkeys(name for row in rows for name in row)
    once = {(row["task"], row["id"]): row for row in rows}  # several runs may list one row
    return [{name: row.get(name) for name in columns} | {"label": None} for row in once.values()]


def _by_label(entry: Entry) -> ByLabel:
    """The errors of the default calibrator, or of the model itself if there is none."""
    return entry.default.by_label if entry.default else entry.metrics


def labels(entry: Entry) -> Table:
    return [
        {
            "label": words(label["label"]),
            "n": count(label["n"]),
            "missed": share(label["missed"] / label["n"] if label["n"] else None),
            "times given": count(label["given"]),
            "given wrongly": share(label["wrongly_given"] / label["given"] if label["given"] else None),
        }
        for label in _by_label(entry).get("labels", [])[:LABELS_SHOWN]
    ]


def confusions(entry: Entry) -> Table:
    return [
        {"right label": words(one["label"]), "answered": words(one["answer"]), "times": count(one["count"])}
        for one in _by_label(entry).get("confusions", [])
    ]


def temperatures(entry: Entry) -> Table:
    if not (sampling := entry.metrics["sampling"]):
        return []
    vote = f"{sampling['votes']}-vote"
    headings = {"accuracy": "accuracy", "off_option": "not an option", "ece": "ECE", "nll": "NLL"}
    headings |= {"vote_accuracy": f"{vote} accuracy", "vote_ece": f"{vote} ECE", "vote_nll": f"{vote} NLL"}

    def row(name: str, kind: str, metrics: Mapping[str, Any]) -> dict[str, Cell]:
        cells = {heading: number(metrics.get(key)) for key, heading in headings.items()}
        return {"temperature": words(name), "kind": words(kind)} | cells

    rows = []
    for sampled in sampling["grid"]:
        tau = sampled["sampling_temperature"]
        name = f"τ = T = {tau:g}" if tau == sampling.get("tau_at_t") else temperature_name(tau)
        rows.append(row(name, "sampling", sampled))
    if scaled := entry.scaled:
        name = "each task's T" if entry.task is None else f"T = {scaled.calibration_temperature:.2f}"
        rows.append(row(name, "calibration", _after(scaled)))
    return rows


def real_votes(entry: Entry) -> Table:
    if not (votes := entry.metrics.get("votes")):
        return []
    row = {
        "real votes": words(f"{votes['samples']} at τ = {votes['sampling_temperature']:g}"),
        "accuracy": number(votes["accuracy"]),
        "T": number(votes["calibration_temperature"], form=".2f"),
        "ECE before": number(votes["ece"]),
        "ECE after": number(votes["ece_after"]),
        "NLL before": number(votes["nll"]),
        "NLL after": number(votes["nll_after"]),
    }
    return [row | _rate("right", votes["right"]) if votes["right"] else row]


def _rate(name: str, rate: Rate) -> dict[str, Cell]:
    observed = number(rate["observed"], rate["interval"])
    return {f"{name}, predicted": number(rate["predicted"]), f"{name}, observed": observed}


def observed(entry: Entry) -> Table:
    if not (sampling := entry.metrics["sampling"]) or "observed" not in sampling:
        return []
    return [
        {"temperature": words(temperature_name(row["sampling_temperature"]))}
        | _rate("accuracy", row["accuracy"])
        | _rate("not an option", row["off_option"])
        for row in sampling["observed"]["grid"]
    ]


def _change(difference: Difference | None) -> Cell:
    return number(difference["difference"], difference["interval"], "+z.3f") if difference else Cell(MISSING)


def paired(report: Content, by_task: bool = True) -> Table:
    """Without `by_task`, each run has one row: its tasks pooled, or the only one that it shares."""
    rows = []
    for run, tasks in report.get("paired", {}).items():
        pairs = list(tasks.items()) if by_task or len(tasks) == 1 else []
        if run in report.get("paired_pooled", {}):
            pairs.append((POOLED, report["paired_pooled"][run]))
        for task, pair in pairs:
            row = {"task": words(task), "run": words(run_label(report, run)), "shared n": count(pair["n"])}
            row["accuracy"] = _change(pair["accuracy"])
            for name, heading in LOSSES.items():
                row[f"{heading} before"] = _change((pair["before"] or {}).get(name))
                row[f"{heading} after"] = _change((pair["after"] or {}).get(name))
            rows.append(row)
    return without(rows, ["Brier before"])


def ranking(report: Content) -> Table:
    ranks = report.get("ranking", [])
    fitted = {entry.run: entry.calibration_temperature for entry in overall(report)}
    leads = ["within noise" if rank["within_noise_of_next"] else "clear" for rank in ranks[:-1]]
    return [
        {
            "run": words(run_label(report, rank["run"])),
            "rank": count(place),
            "accuracy": number(rank["accuracy"]),
            "less the best": _change(rank["behind"]),
            "T": number(fitted[rank["run"]], form=".2f"),
            "ECE before": number(rank.get("ece_before")),
            "ECE after": number(rank["ece"]),
            "NLL after": number(rank["nll"]),
            "lead over the next": words(lead),
        }
        for place, (rank, lead) in enumerate(zip(ranks, [*leads, MISSING], strict=False), 1)
    ]


def runs_by_tasks(report: Content) -> Table:
    """Each cell is the accuracy, with the ECE before and after."""
    if "runs" not in report:
        return []
    empty = dict.fromkeys(task_names(report), Cell(MISSING))
    rows = {entry.run: {"": words(entry.label)} | empty for entry in ranked(report)}
    for entry in entries(report):
        if entry.task is not None:
            accuracy, before = entry.metrics["accuracy"], entry.before["ece"]
            after = f" → {entry.default.after['ece']:.3f}" if entry.default else ""
            rows[entry.run][entry.task] = Cell(f"{accuracy:.3f}", f"ECE {before:.3f}{after}", value=accuracy)
    return list(rows.values())


def provenance(run: Run) -> dict[str, str]:
    """What was run. A setting that differs between tasks is given with its tasks."""
    settings: dict[str, dict[str, list[str]]] = {}
    usual = vars(Asking())  # only the ways of asking that differ from these are shown
    digests = ("setup", "config", "tokenizer", "chat_template", "extra_body", "versions")
    for task, source in run["provenance"].items():
        prompt, extra = source["prompt"] or {}, source["details"]
        facts = {name: source[name] for name in ("model", "revision", "dtype")}
        facts |= {name: prompt.get(name) for name in PROMPT_SETTINGS}
        if prompt:
            facts |= {"template": repr(prompt["template"]), "shots": _shots(prompt)}
            facts |= {name: v for name, v in prompt.get("asking", {}).items() if v != usual.get(name)}
        versions = extra.get("versions")  # a list, if the run's parts were scored with different ones
        facts |= versions if isinstance(versions, dict) else {"versions": versions}
        facts |= {name: value for name, value in extra.items() if name not in digests}
        for name, value in facts.items():
            if value not in (None, "", {}, []):
                settings.setdefault(name.replace("_", " "), {}).setdefault(str(value), []).append(task)
    shown = {}
    for name, values in settings.items():
        with_tasks = [f"{text} ({first_few(tasks)})" for text, tasks in values.items()]
        shown[name] = "\n".join(with_tasks if len(values) > 1 else values)
    return shown
