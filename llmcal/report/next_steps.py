"""The commands that llmcal prints for users to paste. Each is built, quoted and laid out here."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmcal.errors import flag, printable_lines
from llmcal.evaluation.schema import Content, Entry
from llmcal.record.files import PathLike, file_stem
from llmcal.record.labels import Design
from llmcal.report.text import WIDTH, paragraphs
from llmcal.risk.calibrator import Calibrator
from llmcal.settings import LabelSettings, NormalizeFlag, PredictSettings, SourceSettings, declared

ROWS_TO_LABEL = 200
REPEATED = ("answer_key", "min_recall", "min_precision")  # once for each value, which may hold a comma
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # suggested where the user has named none


def arguments(paths: Iterable[Any], settings: Mapping[str, Any], *groups: Any) -> list[str]:
    """The words that give a command these paths and settings. With `groups`, only their settings count."""
    words = [f"./{path}" if path.startswith("-") else path for path in map(os.fspath, paths)]
    for name, value in settings.items():
        if value is None or (groups and not any(name in declared(group) for group in groups)):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        listed = [f"{key}={one}" for key, one in value.items()] if isinstance(value, dict) else value
        items = list(map(str, listed if isinstance(listed, list) else [listed]))
        for text in items if name in REPEATED else [",".join(items)]:
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return words


@dataclass(frozen=True)
class Step:
    """What to do next, in a sentence, and the command that does it, if there is one."""

    purpose: str
    name: str = ""
    words: Sequence[str] = ()

    @property
    def command(self) -> str:
        return shlex.join(["llmcal", self.name, *self.words]) if self.name else ""

    def __str__(self) -> str:
        """A long command is broken before a flag, with a backslash, which a shell reads as one line."""
        if not self.name:
            return paragraphs([f"Next: {self.purpose}"])
        parts = [f"Next: llmcal {self.name}"]
        for word in map(shlex.quote, self.words):
            if word.startswith("--"):
                parts.append(word)
            else:
                parts[-1] += f" {word}"
        lines = parts[:1]
        for part in parts[1:]:
            if len(lines[-1]) + len(part) + 3 > WIDTH:
                lines[-1] += " \\"
                lines.append("   ")
            lines[-1] += f" {part}"
        return printable_lines("\n".join([paragraphs([self.purpose]), *lines]))


def to_score(paths: Sequence[PathLike], name: str, settings: Mapping[str, Any], purpose: str) -> Step:
    """Where the settings name no model or no folder, this suggests one."""
    suggested = {"model": SMALL_MODEL, "out": f"runs/{file_stem(name)}"}
    return Step(purpose, "score", arguments(paths, suggested | dict(settings)))


def to_label(source: Sequence[str], sheet: PathLike) -> Step:
    """`source` holds the words that name the rows."""
    words = [*source, *arguments([], {"n": ROWS_TO_LABEL, "out": sheet})]
    return Step("Draw a random sheet of these rows, to label by hand.", "label", words)


def to_fit(report: Content, entry: Entry, settings: dict[str, Any], purpose: str) -> Step:
    """Fits a calibrator on the run that a report describes, with the report's normalisation."""
    source, normalize = entry.run_content.get("source", ["SOURCE"]), report["settings"]["normalize"]
    settings = settings | {"normalize": None if normalize == "none" else normalize, "out": "calibrator.json"}
    return Step(purpose, "fit", [*source, *arguments([], settings)])


def after_fit(
    calibrator: Calibrator, file: str, sources: list[str], fallback: str | None, given: Mapping[str, Any]
) -> list[Step]:
    if calibrator.answers_nothing:
        purpose = "Label more rows, or allow more errors."
        if len(sources) > 1 or fallback or calibrator.fits[0].sheet is Design.SUREST:
            return [Step(purpose)]  # no report could speak for this fit
        words = arguments(sources, given, SourceSettings, NormalizeFlag)
        return [Step(f"{purpose} The report shows what is in reach.", "report", words)]
    words = arguments(sources[:1], {"calibrator": file, "fallback": fallback})
    words += arguments([], {**given, "answer_key": None}, PredictSettings)
    words += ["--out", "answers.csv"]
    steps = [Step("Answer these rows, or new ones in their place.", "predict", words)]
    if calibrator.run.model and any(calibrator.prompts.values()) and not fallback:
        service = {"calibrator": file, "base_url": calibrator.run.settings.get("base_url")}
        words = arguments([], service | {"log": "answers.jsonl", "log_text": True})
        purpose = "Or answer over HTTP, and log each question's text for later checks."
        steps.append(Step(purpose, "serve", words))
    return steps


def to_check(calibrator: str, answers: PathLike) -> Step:
    return Step("Check the answers.", "check", arguments([answers], {"calibrator": calibrator}))


def after_unlabelled_check(fitted: Calibrator, sources: list[str], given: Mapping[str, Any]) -> list[Step]:
    """Only labels can test a guarantee. The sheet is named after the rows, so each source has its own."""
    if fitted.fallback and fitted.fallback.agreement:
        return [Step("To test the agreement, add --fallback with that model's scores of some random rows.")]
    sheet = f"{Path(sources[0]).name}.sheet.csv"
    words = arguments(sources, {**given, "answer_key": sheet})
    return [
        to_label(arguments(sources, given, LabelSettings), sheet),
        Step("Fill it in, and test the guarantees on it.", "check", words),
    ]
