"""A calibrator in words, and the result of checking it, in words and as a page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import expit

from llmcal.calibration.recipes import AUTO
from llmcal.errors import first_few
from llmcal.evaluation.schema import POOLED
from llmcal.record.files import PathLike, check_output, json_output, text_output, write_json, write_whole
from llmcal.record.labels import Design
from llmcal.report.summary import GUARANTEES
from llmcal.report.text import Table, count, number, paragraphs, render, terminal, words
from llmcal.risk.calibrator import Calibrator, Fallback, Fit
from llmcal.risk.check import CALIBRATION, Drift, Group, Status, Test, deciding
from llmcal.risk.guarantees import Coverage, MinRecall
from llmcal.risk.rules import Abstention

FORMAT_VERSION = 1  # of check.json
ASSUMPTION = (
    "A guarantee assumes that new questions are drawn at random like these, and put to the same model with "
    "the same prompt. `llmcal check` tells whether it still holds."
)


def describe(calibrator: Calibrator) -> str:
    if calibrator.fallback:
        return paragraphs(_cascade(calibrator.fits[0], calibrator.fallback))
    whole = list(calibrator.prompts)[0] if len(calibrator.prompts) == 1 else POOLED
    fits = {whole: calibrator.pooled} if calibrator.pooled else calibrator.tasks
    part = "group" if calibrator.by else "task"
    lines = _scope(calibrator, part)
    for name, fit in fits.items():
        said = _method(calibrator, fit) + _rules(fit)
        lines += [f"{name}: {line}" if len(fits) > 1 else line for line in said]
    table = _metrics(fits, part if calibrator.tasks else "task")
    return f"Method: {calibrator.method}\n{terminal(table)}\n\n{paragraphs(lines)}"


def _metrics(fits: Mapping[str, Fit], first_heading: str) -> Table:
    rows = []
    for name, fit in fits.items():
        row = {first_heading: words(name), "n": count(fit.n)}
        if any(one.n_fitted < one.n for one in fits.values()):
            row["judged on"] = count(fit.n - fit.n_fitted or fit.n)
        row["T"] = number(fit.calibration_temperature)
        for key, heading in (("accuracy", "accuracy"), ("ece", "ECE"), ("nll", "NLL")):
            for stage in ("before", "after"):
                value = fit.out_of_sample[stage][key] if fit.out_of_sample else None
                row[f"{heading} {stage}"] = number(value)
        rows.append(row)
    return rows


def _scope(calibrator: Calibrator, part: str) -> list[str]:
    """What the metrics and the guarantees are about. A `part` is a task or a group."""
    first, pooled = calibrator.fits[0], calibrator.pooled
    lines = ["Too few questions to judge it."]
    if first.sheet is Design.SUREST:
        lines = [
            "The labelled rows are the surest ones, so they do not show the accuracy, and calibrate only "
            "high confidence."
        ]
    elif any(fit.out_of_sample for fit in calibrator.fits):
        lines = ["The metrics after calibration are out of sample."]
    if len(calibrator.fits) > 1 and first.abstention:
        lines.append(f"Each {part}'s guarantee holds on its own: among many, some may well be missed.")
    elif pooled and pooled.guarantees and (len(calibrator.prompts) > 1 or calibrator.by):
        lines.append(f"The guarantee is over all {part}s together. --per-task gives each its own.")
    if calibrator.normalize != "none":
        lines.append(
            f'"Before" already includes --normalize {calibrator.normalize}, which can lower the accuracy. '
            "--method auto, without that flag, uses it only where it helps."
        )
    return lines


def _method(calibrator: Calibrator, fit: Fit) -> list[str]:
    lines = []
    if calibrator.method == AUTO:
        lines.append(f"auto chose {', then '.join(step.name.replace('_', ' ') for step in fit.steps)}.")
    if fit.plain_temperature:
        lines.append("That can change answers. It does not use T, which only `predict_proba` applies.")
    if own := fit.own_temperatures:
        listed = first_few([f"{key} {own[key]:.2f}" for key in sorted(own, key=own.__getitem__)], 8)
        lines.append(f"Each has its own T: {listed}. The pooled T serves any other, or an unnamed one.")
    return lines


def _cascade(fit: Fit, fallback: Fallback) -> list[str]:
    rule = fit.abstention
    assert rule
    if not rule.is_certified:
        return ["The cascade defers everything, and guarantees nothing."]
    lines = [
        f"The primary model keeps about {rule.answered / rule.n:.0%} of the questions ({rule.answered:,} of "
        f"{rule.n:,} here), and defers the rest. {_guaranteed(rule)}"
    ]
    if fallback.agreement:
        lines.append(
            "Agreement is not accuracy: the cascade is usually a little less accurate than the fallback "
            "model."
        )
    if accuracy := fallback.accuracy:
        lines.append(
            f"On the labelled questions it is right {accuracy['cascade']:.1%} of the time, against "
            f"{accuracy['fallback']:.1%} for the fallback model alone and {accuracy['model']:.1%} for the "
            "primary."
        )
    if not (fit.by_labels and fallback.calibrator.fits[0].by_labels):
        lines.append("A confidence that no labels calibrated is marked so, in the column `calibrated`.")
    return [*lines, GUARANTEES[fit.guarantee], ASSUMPTION]


def _guaranteed(rule: Abstention) -> str:
    guarantees = " and ".join(one.sentence() for one in rule.guarantees)
    return f"With probability {1 - rule.delta:.3g}, {guarantees}."


def _policy(fit: Fit, rule: Abstention) -> str:
    """Where a certified rule abstains: below its threshold, and at the cut of each guarantee on a label."""
    is_raw = rule.ranking == "raw_log_odds"
    whose, stage = ("the model's own", ", before calibration,") if is_raw else ("its", "")

    def unsure(cut: float) -> list[str]:
        least = expit(cut) if is_raw else cut
        shown = f"{least:.3f}" if least < 0.999 else f"1 - {expit(-cut) if is_raw else 1 - cut:.2g}"
        return [f"{whose} confidence{stage} is below {shown}"] if least > 0 else []

    cases = unsure(rule.threshold or 0)
    for one, cut in zip(rule.about_labels, rule.cuts, strict=False):
        if not isinstance(one, MinRecall):
            cases += [f"the answer is {one.label} and {case}" for case in unsure(cut)]
        elif not fit.option_names:
            cases += [f"the answer is not {one.label} and {case}" for case in unsure(cut)]
        elif (most := expit(-cut)) < 1:
            likely = f"{whose} probability of {one.label}{stage} is above {most:.3g}"
            cases.append(f"the answer is not {one.label} and {likely}")
    if not cases:
        return "answers every familiar question" if fit.familiarity else "never abstains"
    return f"abstains where {', and where '.join(cases)}"


def _rules(fit: Fit) -> list[str]:
    lines = []
    if fit.costs:
        lines.append(f"At these costs, it abstains below a confidence of {fit.costs.threshold:.3f}.")
    if (rule := fit.abstention) and rule.threshold is not None:
        lines.append(f"It {_policy(fit, rule)}. {_guaranteed(rule)}")
        if fit.sheet and fit.seen:
            lines.append(
                f"It answers about {1 - (fit.seen.abstained or 0):.0%} of the pool. Of the {rule.answered:,} "
                f"labelled rows that tested this, {rule.errors:,} were wrong. The test is valid however "
                "often you looked."
            )
        else:
            lines.append(
                f"Of the {rule.n:,} distinct questions that tested this, it answered {rule.answered:,}, with "
                f"{rule.errors:,} wrong: expect it to answer about {rule.answered / rule.n:.0%}."
            )
    elif rule:
        lines.append("It abstains on everything: these questions cannot guarantee the target.")
    lines += [f"On average, {one.sentence()}." for one in fit.guarantees if isinstance(one, Coverage)]
    if fit.familiarity:
        lines.append(
            "Its abstentions include questions unlike those that it was fitted on, and so about 5% of "
            "ordinary ones. That catches most messages on other topics, but few near misses."
        )
    if 0 < fit.n_fitted < fit.n:
        lines.append(
            f"{fit.n_fitted:,} questions fitted the calibrator; the other {fit.n - fit.n_fitted:,} give the "
            "metrics above."
        )
    if fit.guarantees:
        lines.append(GUARANTEES[fit.guarantee])
        lines.append(ASSUMPTION)
    return lines


class Section(NamedTuple):
    """A table of a check, below the words that explain it."""

    title: str
    explanation: str
    table: Table


class Check(dict[str, Any]):
    """A dictionary with the keys of check.json. Printing it gives the summary."""

    def __repr__(self) -> str:
        return paragraphs([self._sentence()])

    def _repr_html_(self) -> str:
        return render("notebook.html", lines=[self._sentence()], table=self._tests().table)

    def __str__(self) -> str:
        parts = [paragraphs([self._sentence()])]
        for title, explanation, table in self._sections():
            parts += [paragraphs([f"{title} {explanation}"]), terminal(table, intervals=True)]
        return "\n\n".join([*parts, paragraphs(self._caveats())])

    @property
    def alarms(self) -> bool:
        return self["verdict"] in (Status.BROKEN, Status.DRIFT)

    @staticmethod
    def check_folder(folder: PathLike, inputs: Iterable[object] = ()) -> None:
        """Refuse a folder in which `write` would replace anything but an earlier check."""
        check_output(Path(folder, "check.json"), json_output("a check", "verdict", "tests"), inputs)
        check_output(Path(folder, "check.html"), text_output("a check", "<h1>Calibrator check</h1>"), inputs)

    def write(self, folder: PathLike) -> None:
        """Write check.json and check.html."""
        self.check_folder(folder)
        write_json(Path(folder, "check.json"), self)
        texts = {"sentence": self._sentence(), "sections": self._sections(), "caveats": self._caveats()}
        page = render("check.html", alarms=self.alarms, **texts)
        write_whole(Path(folder, "check.html"), page)

    def _sentence(self) -> str:
        verdict, meaning = Status(self["verdict"]), self._meaning()
        moved = [shift for shift in self["drift"] if shift["drifted"]]
        if not (moved and self["labelled"]):
            return f"{verdict.capitalize()}: {meaning}"
        # A guarantee can hold while the calibrator answers far less, so the first line must say that.
        shift = next((one for one in moved if one["name"] in ("abstention", "deferral")), None)
        if shift:
            change = f"{shift['name']} went from {shift['before']:.0%} to {shift['now']:.0%}"
        else:
            change = f"its {', '.join(dict.fromkeys(one['name'] for one in moved))} moved"
        opening = "Holds, but" if verdict is Status.HOLDS else f"{verdict.capitalize()}, and"
        return f"{opening} the traffic has drifted: {change}. {meaning[0].upper()}{meaning[1:]}"

    def _meaning(self) -> str:
        verdict, questions = self["verdict"], f"{self['n']:,} questions"
        labels, size = f"{self['labelled']:,} labelled of {questions}", f"{100 * self['drift_size']:g} points"
        if verdict == Status.HOLDS:
            has_guarantee = any(test["name"] != CALIBRATION for test in self["tests"])
            kept = "each guarantee is kept" if has_guarantee else "the confidence is as good as at the fit"
            return f"on {labels}, {kept}, within its margin."
        if verdict == Status.BROKEN:
            broken = [test["subject"] for test in deciding(self["tests"]) if test["verdict"] == Status.BROKEN]
            listed = ", ".join(dict.fromkeys(broken))
            return f"on {labels}, this is clearly above its limit: {listed}. Fit again, on recent questions."
        if verdict == Status.TOO_FEW:
            more = self["more_labels"] or 0
            return f"{labels} neither show nor rule out a broken guarantee. About {more:,} more labels would."
        if verdict == Status.DRIFT:
            moved = ", ".join(dict.fromkeys(shift["name"] for shift in self["drift"] if shift["drifted"]))
            advice = "Label a random sample, and check that."
            return f"on {questions}, this has moved by more than {size}: {moved}. {advice}"
        return f"on {questions}, nothing has clearly moved by more than {size}."

    def _caveats(self) -> list[str]:
        lines = [f"If all is well, the chance of a false alarm is at most {self['alpha']:.0%}."]
        if not self["labelled"] and any(shift["name"] == "deferral" for shift in self["drift"]):
            lines.append("No labels were found, nor answers of the fallback model to compare with.")
        elif not self["labelled"]:
            lines.append("No labels were found: give --answer-key, or name their column with --label-column.")
        elif self["labelled"] < self["n"]:
            lines.append(
                "The labelled rows must have been chosen at random, not from complaints or from hard cases."
            )
        if self["verdict"] == Status.NO_DRIFT:
            lines.append("No drift is no proof of accuracy: only labels can show that the guarantees hold.")
        if not self["drift"]:
            lines.append(
                "Drift cannot be told, as an older llmcal fitted this and kept no record of its traffic."
            )
        return lines

    def _sections(self) -> list[Section]:
        return [section for section in (self._tests(), self._groups(), self._drift()) if section.table]

    def _tests(self) -> Section:
        tests: list[Test] = self["tests"]
        explanation = (
            "In brackets is the range in which the true value probably lies. A row is broken if all of that "
            "range is above the limit. If not, it holds if all of it is below the limit plus --margin."
        )
        if any(test["name"] == CALIBRATION for test in tests):
            explanation += " ECE is the mean gap between confidence and accuracy."
        if len(deciding(tests)) < len(tests):
            explanation += " It is no guarantee, and does not decide the verdict."
        if any(test["name"] in (Coverage.name, CALIBRATION) for test in tests):
            explanation += (
                " The limits of ECE and of answer sets allow for chance in the fit's own questions."
            )
        table = [
            {
                "measured": words(f"{test['task']}: {test['subject']}" if test["task"] else test["subject"]),
                "n": count(test["n"]),
                "found": number(test["value"], test["interval"]),
                "limit": number(test["promise"]),
                "plus margin": number(test["promise"] + test["margin"]),
                "verdict": words(test["verdict"]),
                "labels to add": number(test["more_labels"], form=","),
            }
            for test in tests
        ]
        return Section("Are the errors within their limits?", explanation, table)

    def _groups(self) -> Section:
        groups: list[Group] = self.get("groups", [])
        table = [
            {
                "group": words(group["name"]),
                "n": count(group["n"]),
                "accuracy": number(group["accuracy"]),
                "confidence": number(group["confidence"]),
                "ECE": number(group["ece"]),
                "ECE floor": number(group["ece_floor"]),
                "answered": count(group["answered"]),
                "wrong": number(group["error"], group["error_interval"]),
            }
            for group in groups
        ]
        return Section("How does each group do?", "The floor is the ECE that chance alone would give.", table)

    def _drift(self) -> Section:
        shifts: list[Drift] = self["drift"]
        explanation = (
            "It has drifted if a share has moved since the fit by more than "
            f"{self['drift_size']:g}, beyond what chance explains. With few questions, chance explains a lot."
        )
        table = [
            {
                "share of": words(_share(shift)),
                "at the fit": number(shift["before"]),
                "now": number(shift["now"]),
                "beyond chance": number(shift["at_least"]),
                "drifted": words("yes" if shift["drifted"] else "no"),
            }
            for shift in shifts
        ]
        return Section("Has the traffic changed?", explanation, table)


def _share(shift: Drift) -> str:
    """What a drift is a share of."""
    whole = {"confidence": "confidences", "answers": "answers that are"}.get(shift["name"], "questions")
    return f"{whole} {shift['part']}" + (f" in {shift['task']}" if shift["task"] else "")
