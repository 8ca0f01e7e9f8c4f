"""Give stored scores their labels from an answer key."""

import numpy as np

from llmcal.errors import LlmcalError
from llmcal.importers.confidence_table import marks
from llmcal.labels.grading import is_accepted
from llmcal.labels.keys import AnswerKey
from llmcal.labels.readings import Answer, answer_indexes
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind, Scores


def with_labels(scores: Scores, key: AnswerKey, answer_format: str | None) -> Scores:
    if scores.kind is Kind.OPTIONS:
        if key.says_correct:
            raise LlmcalError(
                f"{key.table.path} must give each question's right option, in a column named label"
            )
        numbers = [key.table.numbers[row or 0] for row in key.rows]
        answers = [Answer(*row) for row in zip(numbers, key.texts, option_texts(scores), strict=True)]
        return scores.with_features(label=answer_indexes(key.table, answers, answer_format))
    if key.says_correct:
        correct = marks(key.table, key.table.texts(key.column), key.table.names[key.column])
        key.table.refuse_problems()
        return scores.with_features(correct=correct[np.array(key.rows)])
    if "answer" not in scores.features:
        raise LlmcalError(f"these scores hold no answers, so {key.table.path} needs a column named correct")
    pairs = zip(scores.features["answer"], key.texts, strict=True)
    return scores.with_features(
        correct=[int(is_accepted(given or "", [right], "match")) for given, right in pairs]
    )


def option_texts(scores: Scores) -> list[tuple[str, ...]]:
    """Each question's options, or their letters where the record has no text."""
    if names := scores.option_names:
        return [tuple(names)] * len(scores)
    letters = [option_name(slot) for slot in range(scores.logprobs.shape[1])]
    listed = [None] * len(scores) if scores.options is None else scores.options
    return [tuple(options or letters) for options in listed]
