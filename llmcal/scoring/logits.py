"""Read each option's log-probability: in every order, and without the question if that is asked for."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmcal.adapters.contract import Scored
from llmcal.errors import LlmcalError
from llmcal.record.prompts import Asking, PromptFormat
from llmcal.record.request import Request, StatesRequest
from llmcal.scoring.asking import Asker, Item

SHORT_OPTION = 120  # characters; a longer one is an answer in its own right, whatever words it holds
_LETTER = r"\(?[A-F]\)?"
_REFERENCE = re.compile(
    r"(?i:\b(all|none|both|neither|either|any|each|some) of (the )?(above|below|these|those|them|preceding|"
    r"previous|foregoing|(other )?(options|answers|choices))\b|\b(the|listed) (above|below)\W*$|"
    r"^\W*(both|neither|all( the)? above)\W*$|\b(options?|choices?|answers?) \(?[a-f]\)?(?!\w| [a-z]{4})|"
    r"^(both |either |neither |only )?\(?[a-f]\)?(, ?\(?[a-f]\)?)*,? "
    r"(and|or|nor|&) \(?[a-f]\)?( only| are \w+)?\W*$)"
    rf"|\b([Bb]oth|[Ee]ither|[Nn]either) {_LETTER} (and|or|nor) {_LETTER}(?!\w)"
)


def refer_to_each_other(options: Sequence[str]) -> bool:
    """As "none of the above" and "A and B" do, which another order would make false."""
    return any(len(option) <= SHORT_OPTION and _REFERENCE.search(option) for option in options)


def rotations(options: Sequence[str], count: int) -> list[list[int]]:
    """Each lists the options' indexes as they are shown. They are spread evenly, from sorted text."""
    as_given = list(range(len(options)))
    if count == 1 or refer_to_each_other(options):
        return [as_given]
    canonical, count = sorted(as_given, key=options.__getitem__), min(count, len(options))
    shifts = [turn * len(options) // count for turn in range(count)]
    return [canonical[shift:] + canonical[:shift] for shift in shifts]


def in_order(prompt: PromptFormat, item: Item, order: list[int]) -> Request:
    question = item.question
    if order == sorted(order):
        return item.request
    return prompt.request(question.text, [question.options[slot] for slot in order], question.context)


def read_logits(asker: Asker, items: Sequence[Item], grid: Sequence[float]) -> None:
    prompt, asking = asker.prompt, asker.prompt.asking
    turns = [rotations(item.question.options, asking.orders) for item in items]
    asked = [
        (item, _with_states(in_order(prompt, item, order), asking))
        for item, listed in zip(items, turns, strict=True)
        for order in listed
    ]
    replies = iter(asker.score(asker.after_thinking(asked), grid))
    for item, listed in zip(items, turns, strict=True):
        readings = [next(replies) for _ in listed]
        if item.is_live:
            _combine(item, listed, [reading for reading in readings if reading], prompt)
    if asking.pmi and not asking.states_only:
        _read_priors(asker, items, turns)


def _with_states(request: Request, asking: Asking) -> Request:
    request = replace(request, hidden_states=asking.hidden_states or asking.states_only > 0)
    return StatesRequest(**vars(request), share=asking.states_only) if asking.states_only else request


def _combine(item: Item, turns: list[list[int]], readings: list[Scored], prompt: PromptFormat) -> None:
    """The mean over the orders cancels whatever the model adds for an option's place."""
    row, first = item.row, readings[0]
    for reading in readings:
        if np.shape(reading.logprobs) != (len(turns[0]),) or not np.isfinite(reading.logprobs).all():
            raise LlmcalError(
                f"the adapter must give a finite score for each option of question {item.question.id}"
            )
    by_order = _in_file_order(turns, [reading.logprobs for reading in readings])  # (K, orders)
    row["logprobs"] = by_order.mean(axis=1)
    row["tempered_logprobs"] = first.tempered
    own_shots = len(prompt.shots) - len(item.request.shots)  # a question is never its own example
    row["shots_dropped"] = own_shots + max(reading.shots_dropped for reading in readings)
    if first.bounded is not None:
        row["bounded"] = _in_file_order(turns, [reading.bounded for reading in readings]).any(axis=1)
    if prompt.asking.orders > 1:
        row["order_logprobs"], row["kept_order"] = by_order, len(turns) == 1
    if prompt.asking.hidden_states or prompt.asking.states_only:
        if first.hidden_state is None:
            raise LlmcalError("this model gives no hidden states: leave out --hidden-states")
        row["hidden_state"] = np.array([reading.hidden_state for reading in readings]).mean(axis=0)
    item.answer = item.question.options[int(row["logprobs"].argmax())]


def _read_priors(asker: Asker, items: Sequence[Item], turns: list[list[list[int]]]) -> None:
    """A classifier's labels are the same for every question, so each distinct list is asked once."""
    shown = [
        [tuple(item.question.options[slot] for slot in order) for order in listed]
        for item, listed in zip(items, turns, strict=True)
    ]
    owners = {
        options: item for item, lists in zip(items, shown, strict=True) if item.is_live for options in lists
    }
    asked = [(item, asker.prompt.without_question(options)) for options, item in owners.items()]
    priors = dict(zip(owners, asker.score(asked), strict=True))
    for item, listed, lists in zip(items, turns, shown, strict=True):
        readings = [reading for options in lists if (reading := priors.get(options))]
        if len(readings) < len(lists):
            item.set_aside("its options could not be scored without the question")
        else:
            item.row["prior_logprobs"] = _in_file_order(listed, [r.logprobs for r in readings]).mean(axis=1)


def _in_file_order(turns: list[list[int]], values: list) -> np.ndarray:
    """(K, orders), from each order's values as its options were shown."""
    return np.take_along_axis(np.array(values), np.argsort(turns, axis=1), axis=1).T
