"""What a report says of slices, and of a stored calibrator."""

from llmcal.errors import first_few
from llmcal.evaluation.schema import Content, Entry, Run, Slice
from llmcal.report.next_steps import Step, to_fit
from llmcal.report.tables import metric
from llmcal.report.text import Table, count, number, words


def table(column: str, groups: dict[str, Slice]) -> Table:
    rows = []
    for name, group in groups.items():
        row = {f"by {column}": words(name), "n": count(group["n"])}
        row["accuracy"] = number(group["accuracy"], group["accuracy_interval"])
        if any(one["accuracy_after"] not in (None, one["accuracy"]) for one in groups.values()):
            row["accuracy after"] = number(group["accuracy_after"])
        for key, heading in (("confidence", "confidence"), ("ece", "ECE"), ("nll", "NLL")):
            for when, stage in (("before", group["before"]), ("after", group["after"])):
                if stage:
                    row[f"{heading} {when}"] = metric(stage, key)
        if any("verdict_after" in one for one in groups.values()):
            row["verdict after"] = words(group.get("verdict_after", "too many repeats"))
        rows.append(row)
    return rows


def tables(entry: Entry) -> list[Table]:
    return [table(column, groups) for column, groups in entry.metrics.get("slices", {}).items()]


def failing(entry: Entry) -> str:
    if not (found := entry.metrics.get("failing_slices")):
        return ""
    worst, others = found[0], [one["column"] for one in found[1:]]
    answers = "answers to distinct questions" if entry.metrics.get("repeats") else "answers"
    sentence = (
        f"Calibration fails where {worst['column']} is {worst['value']}: after it, those {worst['n']:,} "
        f"{answers} are {worst['confidence']:.0%} sure on average, and {worst['accuracy']:.0%} are right."
    )
    return sentence + (f" It also fails by {first_few(others)}." if others else "")


def mend(report: Content, entry: Entry) -> Step | None:
    """The command that mends the worst slice."""
    if not (found := entry.metrics.get("failing_slices")) or not (settings := found[0].get("mend")):
        return None
    return to_fit(report, entry, settings, "To mend that, calibrate each group apart:")


def mean_over_tasks(run: Run) -> list[str]:
    if not (means := run.get("mean_over_tasks")):
        return []
    parts = [f"accuracy {means['accuracy']:.3f}"]
    for key in ("ece", "nll"):
        after = f" before and {means[f'{key}_after']:.3f} after" if f"{key}_after" in means else ""
        parts.append(f"{key.upper()} {means[f'{key}_before']:.3f}{after}")
    return [f"The mean over tasks, in which each counts alike: {'; '.join(parts)}."]


def stored_rule(entry: Entry) -> str:
    """What a stored calibrator's rule for abstaining does on these questions."""
    if not (rule := entry.metrics.get("stored_rule")):
        return ""
    wrong = f", and {rule['wrong'] / rule['answered']:.1%} of those wrongly" if rule["answered"] else ""
    answered = rule["answered"] / rule["n"]
    return f"It answers {answered:.0%} of them{wrong}. `llmcal check` tests any guarantee."
