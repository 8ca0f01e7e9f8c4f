"""The report's tables, as text that the terminal, Markdown and HTML share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmcal.report.content import Entry, Json, entries

MISSING = "-"


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    is_number: bool = True


Table = list[dict[str, Cell]]  # rows, by heading


def words(text: str) -> Cell:
    return Cell(text, is_number=False)


def number(value: float | None, interval: Sequence[float] | None = None, form: str = "z.3f") -> Cell:
    if value is None:
        return Cell(MISSING)
    ends = [format(end, form) for end in interval or ()]
    signed = any(end[0] in "+-" for end in ends)
    return Cell(format(value, form), (" to " if signed else "–").join(ends))


def temperature_name(sampling_temperature: float) -> str:
    return f"{sampling_temperature:g}" if sampling_temperature else "greedy"


def _figure(stage: Json | None, name: str) -> Cell:
    return number(stage[name], stage.get("intervals", {}).get(name)) if stage else Cell(MISSING)


def summary(report: Json) -> Table:
    listed = list(entries(report))
    has_norm = any(entry.figures["accuracy_norm"] is not None for entry in listed)
    rows = []
    for entry in listed:
        task = entry.figures
        row = {"task": words(entry.name)} | ({"run": words(entry.run)} if entry.run else {})
        row |= {
            "n": number(task["n"], form=","),
            "accuracy": number(task["accuracy"], task["accuracy_interval"]),
        }
        if has_norm:
            row["acc_norm"] = number(task["accuracy_norm"])
        row["confidence"] = _figure(task["before"], "confidence")
        row["T"] = number(
            task["calibration_temperature"], task.get("calibration_temperature_interval"), ".2f"
        )
        for name, heading in (("ece", "ECE"), ("nll", "NLL"), ("brier", "Brier")):
            row |= {f"{heading} {stage}": _figure(task[stage], name) for stage in ("before", "after")}
            if name == "ece":
                row["ECE floor"] = number(task["before"]["ece_floor"])
        rows.append(row | {"verdict": words(task["verdict"])})
    return rows


def flat_summary(report: Json) -> list[dict[str, Any]]:
    """The summary at full precision, with a column for each end of each interval."""

    def with_ends(name: str, value: float | None, interval: Sequence[float] | None) -> dict[str, Any]:
        low, high = interval or (None, None)
        return {name: value, f"{name}_low": low, f"{name}_high": high}

    rows = []
    for entry in entries(report):
        task = entry.figures
        row = ({"run": entry.run} if entry.run else {}) | {"task": entry.name, "n": task["n"]}
        for name in ("accuracy", "calibration_temperature"):
            row |= with_ends(name, task[name], task.get(f"{name}_interval"))
        for stage in ("before", "after"):
            own = task[stage] or {"intervals": {}}
            for name in ("confidence", "ece", "nll", "brier", "auroc"):
                row |= with_ends(f"{name}_{stage}", own.get(name), own["intervals"].get(name))
            row |= {f"{name}_{stage}": own.get(name) for name in ("ece_floor", "smooth_ece")}
        rows.append(row | {name: task[name] for name in ("accuracy_norm", "outcome", "verdict")})
    return rows


def details(entry: Entry) -> Table:
    task = entry.figures
    headings = {
        "confidence": "confidence",
        "ece": "ECE",
        "ece_floor": "ECE floor",
        "smooth_ece": "smooth ECE",
    }
    headings |= {"nll": "NLL", "brier": "Brier", "auroc": "AUROC"}
    rows = [
        {"": words(stage)} | {heading: _figure(task[stage], name) for name, heading in headings.items()}
        for stage in ("before", "after")
        if task[stage]
    ]
    if gain := task["gain"]:
        cells = {
            heading: _figure(gain, name) if name in gain else Cell("") for name, heading in headings.items()
        }
        rows.append({"": words("gain, paired")} | cells)
    return rows


def calibrators(entry: Entry) -> Table:
    task = entry.figures
    nothing = task["before"] | {"accuracy": task["accuracy"], "intervals": {}, "gain": None}
    return [
        {
            "method": words(name),
            "can change the answer": words("yes" if own.get("changes_answer") else "no"),
            "accuracy": number(own["accuracy"]),
            "ECE": number(own["ece"]),
            "NLL": number(own["nll"]),
            "Brier": number(own["brier"]),
            "NLL gain": _figure(own["gain"], "nll"),
        }
        for name, own in ({"none": nothing} | task["calibrators"]).items()
        if task["calibrators"]
    ]


def temperatures(entry: Entry) -> Table:
    task = entry.figures
    if not (sampling := task["sampling"]):
        return []
    vote = f"{sampling['votes']}-vote"
    headings = {"accuracy": "accuracy", "off_option": "not an option", "ece": "ECE", "nll": "NLL"}
    headings |= {"vote_accuracy": f"{vote} accuracy", "vote_ece": f"{vote} ECE", "vote_nll": f"{vote} NLL"}
    rows = {
        f"τ = {tau:g}" if (tau := row["sampling_temperature"]) else "greedy": row for row in sampling["grid"]
    }
    if task["after"]:
        name = f"T = {task['calibration_temperature']:.2f}"
        rows[name] = task["after"] | {"accuracy": task["accuracy"]}
    return [
        {"temperature": words(name), "kind": words("calibration" if name[0] == "T" else "sampling")}
        | {heading: number(row.get(key)) for key, heading in headings.items()}
        for name, row in rows.items()
    ]


def observed(entry: Entry) -> Table:
    rows = []
    for row in (entry.figures["sampling"] or {}).get("observed", {}).get("grid", ()):
        cells = {"τ": words(temperature_name(row["sampling_temperature"]))}
        for name, heading in (("accuracy", "accuracy"), ("off_option", "not an option")):
            cells[f"{heading}, predicted"] = number(row[name]["predicted"])
            cells[f"{heading}, observed"] = number(row[name]["observed"], row[name]["interval"])
        rows.append(cells)
    return rows


def paired(report: Json) -> Table:
    def change(stage: Json | None, name: str) -> Cell:
        return number(stage[name]["difference"], stage[name]["interval"], "+z.3f") if stage else Cell(MISSING)

    return [
        {
            "task": words(task),
            "run": words(run),
            "shared n": number(pair["n"], form=","),
            "accuracy": change(pair, "accuracy"),
            "NLL before": change(pair["before"], "nll"),
            "NLL after": change(pair["after"], "nll"),
            "Brier after": change(pair["after"], "brier"),
        }
        for run, tasks in report.get("paired", {}).items()
        for task, pair in tasks.items()
    ]


def provenance(run: Json) -> dict[str, str]:
    """What was run. A setting that differs between tasks is given with its tasks."""
    settings: dict[str, dict[str, list[str]]] = {}
    for task, source in run["provenance"].items():
        prompt, extra = source["prompt"] or {}, source["details"]
        facts = {name: source[name] for name in ("model", "revision", "dtype")}
        facts |= {
            name: prompt.get(name) for name in ("style", "chat", "chat_args", "instruction", "template")
        }
        facts |= {"shots": len(prompt["shots"]) if prompt else None, **extra.get("versions", {})}
        facts |= {name: value for name, value in extra.items() if name not in ("setup", "versions")}
        for name, value in facts.items():
            if value not in (None, "", {}):
                text = repr(value) if name == "template" else str(value)
                settings.setdefault(name.replace("_", " "), {}).setdefault(text, []).append(task)
    return {
        name: "\n".join(
            f"{text} ({', '.join(tasks)})" if len(values) > 1 else text for text, tasks in values.items()
        )
        for name, values in settings.items()
    }
