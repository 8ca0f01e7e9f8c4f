"""A line for each answer, which `llmcal check` reads."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llmcal.calibration.calibrator import Calibrator
from llmcal.deploy.new_questions import Asked
from llmcal.deploy.predictor import Answer
from llmcal.errors import LlmcalError
from llmcal.importers.columns import CALIBRATOR_COLUMN
from llmcal.record.files import PathLike
from llmcal.record.prompts import option_name

FORMAT_VERSION = 1


class Log:
    def __init__(self, path: PathLike, with_text: bool) -> None:
        self.path, self.with_text = Path(path), with_text
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._append("")
        except OSError as error:
            raise LlmcalError(f"cannot write {self.path}: {error.strerror}") from error

    def write(self, name: str, calibrator: Calibrator, rows: Sequence[tuple[str, Asked, Answer]]) -> None:
        """Handed to the operating system before the answers are sent, so that a kill loses none of them."""
        common = {
            "format_version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
        common |= {"name": name, CALIBRATOR_COLUMN: calibrator.digest}
        self._append("".join(json.dumps(common | self._entry(calibrator, *row)) + "\n" for row in rows))

    def _entry(self, calibrator: Calibrator, answer_id: str, asked: Asked, answer: Answer) -> dict[str, Any]:
        question = asked.question
        # A calibrator's own labels are no user's text. Other options go by their letters.
        has_labels = any(prompt.labels for prompt in calibrator.prompts_for(asked.task))
        names = (
            question.options if has_labels else [option_name(slot) for slot in range(len(question.options))]
        )
        entry: dict[str, Any] = {"task": asked.task, "id": answer_id}
        if question.options:
            entry["answer"] = names[answer.index] if answer.index >= 0 else None
        elif self.with_text:
            entry["answer"] = answer.text
        entry |= {"confidence": answer.confidence if answer.has_answer else None, "abstain": answer.abstain}
        if calibrator.fits[0].conformal:
            entry["answer_set"] = [names[question.options.index(text)] for text in answer.answer_set or ()]
        if self.with_text:
            entry |= {
                "question": question.text,
                "context": question.context or None,
                "problem": answer.problem,
            }
            entry |= (
                {}
                if has_labels or not question.options
                else {"answer_text": answer.text, "options": question.options}
            )
        return entry

    def _append(self, lines: str) -> None:
        """Opened anew each time, so that the file can be moved away while the service runs."""
        with self.path.open("a+b") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                lines = lines if file.read(1) == b"\n" else "\n" + lines  # a kill cut the last line short
            file.write(lines.encode())
