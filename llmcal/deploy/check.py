"""Judge a stored calibrator, unchanged, on new data."""

from pathlib import Path
from typing import Any

import numpy as np

from llmcal.calibration.calibrator import Calibrator, Fit
from llmcal.calibration.stored import as_calibrator
from llmcal.deploy.answer_files import Sheet, read_sheet
from llmcal.deploy.marking import Marks, answer_slots, mark
from llmcal.errors import LlmcalError
from llmcal.importers.sources import Source, paths_among
from llmcal.record.files import PathLike, check_writable, keep_inputs
from llmcal.record.prompts import option_name
from llmcal.report.checked import FORMAT_VERSION, Check, Drift, Promise, Status
from llmcal.stats import drift, promises
from llmcal.stats.batch import SEED
from llmcal.stats.metrics import binned

ALPHA = 0.05  # all the tests share it
WIDEST_MARGIN = 0.05
DRIFT_SIZE = 0.05
FEWEST_FOR_ECE = 30


def check(
    calibrator: Calibrator | PathLike,
    source: Source,
    *,
    out: PathLike | None = None,
    margin: float | None = None,
    drift_size: float = DRIFT_SIZE,
    **settings: Any,
) -> Check:
    """With labels: whether its promises hold. Without: whether the traffic has drifted from what it saw.

    `source` is what `predict` takes, its output, or the service's log.
    """
    for name, value in (("margin", margin), ("drift_size", drift_size)):
        if value is not None and not 0 <= value < 1:
            raise LlmcalError(f"{name} must lie from 0 to 1, not {value}")
    if out:
        keep_inputs([Path(out, "check.json")], paths_among([calibrator, source]))
        check_writable(Path(out, "check.json"))
    fitted = as_calibrator(calibrator)
    sheet = read_sheet(fitted, source, dict(settings))
    marks = mark(sheet, fitted, settings.get("answer_format"))
    groups = _groups(fitted, sheet, marks)
    tested = _promises(groups, sheet, marks, margin) if marks.labelled.any() else []
    shifts = _drift(groups, sheet, fitted, drift_size)
    if not marks.labelled.any() and not shifts:
        raise LlmcalError(
            "this calibrator is from an older llmcal, and does not record the traffic that it saw, so drift "
            "cannot be told. Give labels with --answer-key, or fit it again"
        )
    if marks.labelled.any():
        statuses = {test["verdict"] for test in tested}
        verdict = Status.HOLDS if statuses == {Status.HOLDS} else Status.TOO_FEW
        verdict = Status.BROKEN if Status.BROKEN in statuses else verdict
    else:
        verdict = Status.DRIFT if any(shift["drifted"] for shift in shifts) else Status.NO_DRIFT
    needed = [test["more_labels"] for test in tested if test["more_labels"]]
    result = Check(
        format_version=FORMAT_VERSION,
        verdict=verdict.value,
        calibrator=fitted.digest,
        n=len(sheet.confidence),
        labelled=int(marks.labelled.sum()),
        unknown_labels=marks.unknown,
        more_labels=max(needed) if needed and verdict is Status.TOO_FEW else None,
        alpha=ALPHA,
        tests=tested,
        drift_size=drift_size,
        drift=shifts,
    )
    if out:
        result.write(out)
    return result


def _groups(calibrator: Calibrator, sheet: Sheet, marks: Marks) -> list[tuple[str | None, Fit, np.ndarray]]:
    """Each fit, with its rows. Of repeats of a question one counts: a labelled one, if there is any."""
    rows = np.random.default_rng(SEED).permutation(len(sheet.confidence))
    rows = rows[np.argsort(~marks.labelled[rows], kind="stable")]
    if sheet.keys is not None:
        rows = rows[np.unique(np.array(sheet.keys, object)[rows], return_index=True)[1]]
    if calibrator.pooled:
        return [(None, calibrator.pooled, rows)]
    tasks = np.array(sheet.texts("task"), object)[rows]
    return [(task, calibrator.fit_for(task), rows[tasks == task]) for task in sorted(set(tasks))]


def _promises(
    groups: list[tuple[str | None, Fit, np.ndarray]], sheet: Sheet, marks: Marks, margin: float | None
) -> list[Promise]:
    plans = [
        (task, fit, rows[marks.labelled[rows]], name)
        for task, fit, rows in groups
        for name, is_made in (
            ("error", fit.abstention and fit.abstention.threshold is not None),
            ("coverage", fit.conformal and marks.covered is not None),
            ("calibration", fit.out_of_sample),
        )
        if is_made and marks.labelled[rows].any()
    ]
    if not plans:
        raise LlmcalError(
            "this calibrator was fitted on too few questions to make any promise: fit it on 30 or more"
        )
    tail, found = ALPHA / len(plans), []
    for task, fit, rows, name in plans:
        promise, allowed, tested = _test(name, fit, rows, sheet, marks, margin, tail)
        status = Status.BROKEN if tested.broken else Status.HOLDS if tested.holds else Status.TOO_FEW
        # With nothing to go by, three times as many is a guess at the least that could tell.
        more = len(rows) * ((tested.growth or 4) - 1) if status is Status.TOO_FEW else 0
        found.append(
            Promise(
                name=name,
                task=task,
                n=tested.n,
                value=tested.value,
                interval=tested.interval,
                promise=promise,
                margin=allowed,
                verdict=status.value,
                more_labels=int(float(f"{max(more, 10):.2g}")) if more else None,
            )
        )
    return found


def _test(
    name: str, fit: Fit, rows: np.ndarray, sheet: Sheet, marks: Marks, margin: float | None, tail: float
) -> tuple[float, float, promises.Tested]:
    """The promise, as the most that may go wrong; its margin; and the test of it."""

    def margin_for(promise: float) -> float:
        return min(WIDEST_MARGIN, promise / 2) if margin is None else margin

    if name == "error" and fit.abstention:
        answered, promise = rows[~sheet.abstain[rows]], fit.abstention.max_error
        errors = int((~marks.correct[answered]).sum())
        return (
            promise,
            margin_for(promise),
            promises.rate_within(errors, len(answered), promise, margin_for(promise), tail),
        )
    rows = rows[~np.isnan(sheet.confidence[rows])]
    if name == "coverage" and fit.conformal and marks.covered is not None:
        promise = promises.conformal_miss_rate(fit.conformal.coverage, fit.conformal.n, tail)
        allowed, misses = margin_for(1 - fit.conformal.coverage), int((~marks.covered[rows]).sum())
        return promise, allowed, promises.rate_within(misses, len(rows), promise, allowed, tail)
    assert fit.out_of_sample
    # The ECE at the fit was itself measured with noise, of at most this standard error.
    promise = fit.out_of_sample["after"]["ece"] + 0.5 / np.sqrt(fit.n - fit.n_fitted or fit.n)
    allowed = WIDEST_MARGIN if margin is None else margin
    if len(rows) < FEWEST_FOR_ECE:
        return (
            float(promise),
            allowed,
            promises.Tested(len(rows), None, [0.0, 1.0], False, False, 200 / max(len(rows), 1)),
        )
    bins = binned(sheet.confidence[rows].round(12), marks.correct[rows])
    return float(promise), allowed, promises.ece_within(bins, promise, allowed, tail)


def _drift(
    groups: list[tuple[str | None, Fit, np.ndarray]], sheet: Sheet, calibrator: Calibrator, size: float
) -> list[Drift]:
    compared = []  # task, what, the name of each share, before, now, sizes, how many unrelated shares
    slots = (
        np.array([-1 if slot is None else slot for slot in answer_slots(sheet, calibrator)])
        if "answer" in sheet.table.names
        else None
    )
    for task, fit, rows in groups:
        if not (seen := fit.seen):
            continue
        answered = rows[~np.isnan(sheet.confidence[rows])]
        sizes = seen.n, len(answered)
        if len(answered):
            now = drift.shares_below(sheet.confidence[answered], np.array(seen.cuts))
            compared.append(
                (task, "confidence", [f"under {cut:.3f}" for cut in seen.cuts], seen.below, now, sizes, 1)
            )
        if seen.answers and slots is not None and len(answered):
            count = len(seen.answers)
            now = np.array([np.mean(slots[answered] == slot) for slot in range(count)])
            names = fit.option_names or [option_name(slot) for slot in range(count)]
            compared.append((task, "answers", names, seen.answers, now, sizes, count))
        if seen.abstained is not None:
            now = np.array([sheet.abstain[rows].mean()])
            compared.append(
                (task, "abstention", ["abstained"], [seen.abstained], now, (seen.n, len(rows)), 1)
            )
    found = []
    for task, name, parts, before, now, sizes, unrelated in compared:
        place, shift = drift.largest_shift(np.array(before), now, sizes, ALPHA / len(compared) / unrelated)
        found.append(
            Drift(
                name=name,
                task=task,
                part=parts[place],
                before=shift.before,
                now=shift.now,
                at_least=shift.at_least,
                drifted=shift.at_least > size,
            )
        )
    return found
