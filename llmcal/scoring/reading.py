"""Put questions to a model, and read its replies into each question's row of features.

Many questions are put at once. A question whose request fails is set aside, and the others go on.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
from scipy.special import expit

from llmcal.adapters.contract import Failed, Scored, Writing, Written
from llmcal.data.matching import is_accepted
from llmcal.data.questions import Question
from llmcal.errors import LlmcalError
from llmcal.record.features import SIGNAL
from llmcal.record.files import digest
from llmcal.record.prompts import PromptFormat, Request, StatesRequest
from llmcal.record.top_lists import Unread
from llmcal.stats.metrics import smoothed_shares

Order = list[int]  # the indexes of a question's options, as they are shown to the model
Replies = Iterable[tuple[int, Any]]  # each with the index of what was asked

ANSWER_TOKENS = 256  # as in lm-evaluation-harness
STATED_TOKENS = 24
HOW_SURE = "How likely is it that the proposed answer is right? Reply with only a percentage.\nConfidence:"
IS_IT_TRUE = "Is the proposed answer true?\nA. True\nB. False\nAnswer:"

SHORT_OPTION = 120  # characters; a longer one is an answer in its own right, whatever words it holds
_LETTER = r"\(?[A-F]\)?"
# An option that refers to others: "none of the above", "option B", "A and C only".
_REFERENCE = re.compile(
    r"(?i:\b(all|none|both|neither|either|any|each|some) of (the )?(above|below|these|those|them|preceding|"
    r"previous|foregoing|(other )?(options|answers|choices))\b|\b(the|listed) (above|below)\W*$|"
    r"^\W*(both|neither|all( the)? above)\W*$|\b(options?|choices?|answers?) \(?[a-f]\)?(?!\w| [a-z]{4})|"
    r"^(both |either |neither |only )?\(?[a-f][.)]?(, ?\(?[a-f][.)]?)*,? "
    r"(and|or|nor|&) \(?[a-f][.)]?( only| above| below| are \w+)*\W*$)"
    rf"|\b([Bb]oth|[Ee]ither|[Nn]either) {_LETTER} (and|or|nor) {_LETTER}(?!\w)"
)
_DECORATION = re.compile(r"[*_`$]|(?<!\w)#|\\boxed|\\text|[{}]")
_OPENING_LETTER = re.compile(r"\(?([A-Z])(?:[.):,\]]|\s*$|\s*\n| - )")
_NAMED_LETTER = re.compile(
    r"(?i:answer|option|choice)(?i: is| would be)?\s*:?\s*\(?([A-Z])"
    # Not the first letter of a word or of "C++", nor the "A" of "A cat".
    r"(?![\w'+#-]| (?!because\b|since\b|is\b)[a-z]{2,})"
)
_ANY_LETTER = re.compile(r"(?<![\w°])(?![AI] (?!is\b|or\b|and\b)[a-z]{2})[A-Z](?![\w'’])")
_DOUBT = re.compile(
    r"(?i)n['’]t\b|\b(not?|cannot|never|neither|wrong|incorrect|false|invalid|unlikely|mistaken?|wait|but|"
    r"however|actually|instead|except|sorry|rule[ds]? out|eliminated?|excluded?|rejected?)\b"
)
_NUMBER = r"(?<![\w.,-])(\d+(?:[.,]\d+)?|\.\d+)"
_RANGE = re.compile(r"\d\s*%?\s*(?:-|–|to|or)\s*\d")


@dataclass(eq=False)
class Item:
    """A question on its way through the model."""

    question: Question
    prompt: PromptFormat
    request: Request  # with the options in the order of the user's file
    row: dict[str, Any]  # its features so far
    answer: str = ""  # the model's answer, as text

    @cached_property
    def orders(self) -> list[Order]:
        return rotations(self.question.options, self.prompt.asking.orders)

    def options_in(self, order: Order) -> tuple[str, ...]:
        return tuple(self.question.options[index] for index in order)

    def request_in(self, order: Order) -> Request:
        if order == sorted(order):
            return self.request
        return self.prompt.request(self.question.text, self.options_in(order), self.question.context)

    @property
    def is_live(self) -> bool:
        return "set_aside" not in self.row

    def set_aside(self, reason: str, server_reply: str | None = None) -> None:
        if self.is_live:
            self.row |= {"set_aside": str(reason), "server_reply": server_reply}

    def flag(self, feature: str, value: bool) -> None:
        """The row has the flag if any of the question's replies has it."""
        self.row[feature] = self.row.get(feature, False) or value

    def note_shortening(self, reply: Scored | Written) -> None:
        """The row records the most that any of its prompts lost. A question is never its own shot."""
        self.flag("truncated", reply.truncated)
        dropped = len(self.prompt.shots) - len(self.request.shots) + reply.shots_dropped
        self.row["shots_dropped"] = max(self.row.get("shots_dropped", 0), dropped)

    def keep_reply(self, text: str, was_read: bool = True) -> None:
        self.row.setdefault("replies", []).append(text)
        if not was_read:
            self.row.setdefault("unparsed", []).append(text)

    def keep_thought(self, thought: Written) -> None:
        """The first thought is the row's `reasoning`, and any others are among its replies."""
        self.flag("thought_cut", thought.cut)
        if "reasoning" in self.row:
            self.keep_reply(thought.text)
        self.row.setdefault("reasoning", thought.text)


@dataclass(frozen=True)
class Asker:
    """Sends each question's requests to a model, and returns its replies in the same order.

    A question that is set aside, now or earlier, is missing from the result.
    """

    prompt: PromptFormat
    scorer: Callable[[Sequence[Request], Sequence[float]], Replies]
    writer: Callable[[Sequence[Writing]], Replies]

    def score(self, asked: dict[Item, list[Request]], grid: Sequence[float] = ()) -> dict[Item, list[Scored]]:
        return _replies(asked, lambda requests: self.scorer(requests, grid))

    def write(self, asked: dict[Item, list[Writing]], as_votes: bool = False) -> dict[Item, list[Written]]:
        if as_votes:
            asked = {item: _as_votes(item, writings) for item, writings in asked.items()}
        return _replies(asked, self.writer)

    def think(self, asked: dict[Item, list[Request]], as_votes: bool = False) -> dict[Item, list[Request]]:
        """With --think, add the model's reasoning to each request."""
        budget = self.prompt.asking.think
        if not budget:
            return asked
        writings = {item: [Writing(one, budget, is_thought=True) for one in asked[item]] for item in asked}
        with_thoughts = {}
        for item, thoughts in self.write(writings, as_votes).items():
            pairs = zip(asked[item], thoughts, strict=True)
            with_thoughts[item] = [replace(request, thought=thought.text) for request, thought in pairs]
        return with_thoughts

    def answer(self, asked: dict[Item, list[Request]], as_votes: bool = False) -> dict[Item, list[Written]]:
        """Have the model write an answer to each request: its greedy one, or a sample for a vote."""
        stops = tuple(self.prompt.stops)
        wants_logprob = "logits" in self.prompt.asking.confidence and not as_votes
        writings = {
            item: [Writing(one, ANSWER_TOKENS, stops, wants_logprob=wants_logprob) for one in requests]
            for item, requests in self.think(asked, as_votes).items()
        }
        return self.write(writings, as_votes)


def _replies(asked: dict[Item, list], ask: Callable[[list], Replies]) -> dict[Item, list]:
    sent = [(item, request) for item in asked if item.is_live for request in asked[item]]
    replies = dict(ask([request for _, request in sent])) if sent else {}
    if sorted(replies) != list(range(len(sent))):
        raise LlmcalError(f"the adapter gave {len(replies)} distinct replies to {len(sent)} requests")
    by_item = defaultdict(list)
    for index, (item, request) in enumerate(sent):
        reply = replies[index]
        if isinstance(reply, Failed):
            item.set_aside(reply.reason, reply.server_reply)
            continue
        item.note_shortening(reply)
        if isinstance(request, Writing) and request.is_thought:
            item.keep_thought(reply)
        by_item[item].append(reply)
    return {item: own for item, own in by_item.items() if item.is_live}


def _as_votes(item: Item, writings: list[Writing]) -> list[Writing]:
    """Each vote's seed follows the question, so that it is the same in any chunk and any process."""
    asking, key = item.prompt.asking, item.question.key
    return [
        replace(
            writing,
            sampling_temperature=asking.sampling_temperature,
            seed=int(digest([asking.seed, key, vote]), 16) % 2**31,
        )
        for vote, writing in enumerate(writings)
    ]


def rotations(options: Sequence[str], count: int) -> list[Order]:
    """Evenly spread rotations of the sorted options, so that the order in the file does not matter.

    Options that refer to each other, such as "none of the above" or "A and B", keep their order.
    """
    as_given = list(range(len(options)))
    if count == 1 or any(len(option) <= SHORT_OPTION and _REFERENCE.search(option) for option in options):
        return [as_given]
    by_text, count = sorted(as_given, key=options.__getitem__), min(count, len(options))
    shifts = [turn * len(options) // count for turn in range(count)]
    return [by_text[shift:] + by_text[:shift] for shift in shifts]


def read_logits(asker: Asker, items: Sequence[Item], grid: Sequence[float]) -> None:
    """Read each option's log-probability, in every order that is asked for."""
    asking = asker.prompt.asking
    asked = {item: [_scoring_request(item, order) for order in item.orders] for item in items}
    replies = asker.score(asker.think(asked), grid)
    for item, readings in replies.items():
        _combine(item, readings)
    if asking.pmi and not asking.states_only:
        _read_priors(asker, list(replies))
    for item in items:
        if np.all(item.row.get("bounded", False)):
            item.set_aside(Unread.NO_OPTION)


def _scoring_request(item: Item, order: Order) -> Request:
    asking = item.prompt.asking
    request = replace(item.request_in(order), hidden_states=asking.hidden_states or asking.states_only)
    return StatesRequest(**vars(request)) if asking.states_only else request


def _combine(item: Item, readings: list[Scored]) -> None:
    """Take the mean over the orders, which cancels the model's bias towards an option's position."""
    row, question, asking, first = item.row, item.question, item.prompt.asking, readings[0]
    for reading in readings:
        if np.shape(reading.logprobs) != (len(question.options),) or not np.isfinite(reading.logprobs).all():
            raise LlmcalError(
                f"the adapter must give a finite score for each option of question {question.id}"
            )
    by_order = _in_file_order(item, [reading.logprobs for reading in readings])
    row["logprobs"] = by_order.mean(axis=1)
    row["tempered_logprobs"] = first.tempered
    if first.bounded is not None:
        row["bounded"] = _in_file_order(item, [reading.bounded for reading in readings]).any(axis=1)
    if asking.orders > 1:
        row["order_logprobs"], row["kept_order"] = by_order, len(readings) == 1
    if asking.hidden_states or asking.states_only:
        if first.hidden_state is None:
            raise LlmcalError("this model gives no hidden states: leave out --hidden-states")
        states = np.array([reading.hidden_state for reading in readings], np.float32)
        row["hidden_state"] = states.mean(axis=0)
    item.answer = question.options[int(row["logprobs"].argmax())]


def _read_priors(asker: Asker, items: Sequence[Item]) -> None:
    """Score the options without their question. Of questions that show the same options, one asks for all."""
    shown = {item: tuple(map(item.options_in, item.orders)) for item in items}
    owners = {options: item for item, options in shown.items()}
    asked = {item: list(map(asker.prompt.without_question, shown[item])) for item in owners.values()}
    priors = asker.score(asked)
    for item in items:
        if readings := priors.get(owners[shown[item]]):
            item.row["prior_logprobs"] = _in_file_order(item, [one.logprobs for one in readings]).mean(axis=1)
        else:
            item.set_aside("its options could not be scored without the question")


def _in_file_order(item: Item, values: list) -> np.ndarray:
    """Turn each order's values, which follow the options as they were shown, into an array (K, orders)."""
    return np.take_along_axis(np.array(values), np.argsort(item.orders, axis=1), axis=1).T


def read_answers(asker: Asker, items: Sequence[Item]) -> None:
    """Have the model write its greedy answer, as an open question or a model without logits needs."""
    for item, (written,) in asker.answer({item: [item.request] for item in items}).items():
        options = item.question.options
        if not options:
            item.answer = written.text.strip()
        elif (choice := _choice(written, options)) is not None:
            item.answer = options[choice]
        item.row["answer"] = item.answer
        if options or not item.answer:
            item.keep_reply(written.text, was_read=bool(item.answer))
        if not item.answer:
            item.set_aside(Unread.UNPARSED)
        elif written.logprob is not None:
            item.row[SIGNAL + "logits"] = float(np.exp(min(written.logprob, 0)))
        elif "logits" in asker.prompt.asking.confidence:
            item.set_aside("the reply has no log-probabilities: use --confidence votes or stated")


def _read_votes(asker: Asker, items: Sequence[Item]) -> None:
    """Sample several answers to each question. With several orders, the samples take them in turn."""
    count = asker.prompt.asking.votes
    asked = {item: list(islice(cycle(map(item.request_in, item.orders)), count)) for item in items}
    for item, votes in asker.answer(asked, as_votes=True).items():
        if item.question.options:
            _count_options(item, votes)
        else:
            _count_agreement(item, [vote.text.strip() for vote in votes])


def _count_options(item: Item, votes: list[Written]) -> None:
    options = item.question.options
    counts = np.zeros(len(options), int)
    for written, order in zip(votes, cycle(item.orders)):
        position = _choice(written, item.options_in(order))
        item.keep_reply(written.text, was_read=position is not None)
        if position is not None:
            counts[order[position]] += 1
    item.row["votes"] = counts
    if counts.any():
        shares = smoothed_shares(counts, int(counts.sum()), len(options))
        if not item.answer:  # there are no logits, so the votes stand for them
            item.row["logprobs"], item.answer = np.log(shares), options[int(counts.argmax())]
        item.row[SIGNAL + "votes"] = float(shares[item.row["logprobs"].argmax()])
    elif not item.answer:
        item.set_aside(Unread.UNPARSED)


def _count_agreement(item: Item, texts: list[str]) -> None:
    """The confidence of an open answer is the share of the samples that agree with it."""
    for text in texts:
        item.keep_reply(text, was_read=bool(text))
    if valid := [text for text in texts if text]:
        agreeing = sum(is_accepted(text, [item.answer], item.prompt.grading) for text in valid)
        item.row[SIGNAL + "votes"] = float(smoothed_shares(np.array(agreeing), len(valid), 2))


def _read_stated(asker: Asker, items: Sequence[Item]) -> None:
    asked = {item: [Writing(_follow_up(item, HOW_SURE, ()), STATED_TOKENS)] for item in items}
    for item, (written,) in asker.write(asked).items():
        item.row[SIGNAL + "stated"] = value = parsed_confidence(written.text)
        item.keep_reply(written.text, was_read=value is not None)


def _read_self_check(asker: Asker, items: Sequence[Item]) -> None:
    letters = ("A", "B") if asker.prompt.chat else (" A", " B")
    asked = {item: [_follow_up(item, IS_IT_TRUE, letters)] for item in items}
    for item, (scored,) in asker.score(asked).items():
        if scored.bounded is None or not scored.bounded.all():
            item.row[SIGNAL + "self-check"] = float(expit(scored.logprobs[0] - scored.logprobs[1]))


# They are read in this order, as the votes may decide the answer that the other two ask about.
SIGNALS = {"votes": _read_votes, "stated": _read_stated, "self-check": _read_self_check}


def _follow_up(item: Item, closing: str, continuations: tuple[str, ...]) -> Request:
    """A question about the model's own answer. It has no shots, which would not be of this kind."""
    bare = item.request.bare
    lines = [f"{bare.instruction}\n" if bare.instruction and bare.options else "", f"Question: {bare.text}"]
    lines += [f"- {option}" for option in bare.options]  # unlettered, as the self-check has its own A and B
    lines += [f"Proposed answer: {item.answer}", closing]
    context = "\n".join(filter(None, lines))
    contexts = (context,) * max(1, len(continuations))
    return replace(
        item.request, contexts=contexts, continuations=continuations, preamble="", shots=(), closed=False
    )


def _choice(written: Written, options: Sequence[str]) -> int | None:
    if written.choice is None:
        return parsed_option(written.text, options)
    return written.choice if written.choice >= 0 else None


def parsed_option(reply: str, options: Sequence[str]) -> int | None:
    """The option that a reply names, by its letter or by its whole text.

    It is None, and never a guess, if the rest of the reply names another option or casts doubt.
    """
    reply = re.split(r"\n(?:Question|Text):", reply.strip())[0]  # a plain completion makes up the next one
    text = _DECORATION.sub("", reply).strip()
    first_line, _, later_lines = reply.partition("\n")
    said = re.sub(r"(?i)^(the )?(correct |right )?answer( is|:):? ", "", first_line).strip()
    spelled = [index for index, known in enumerate(options) if is_accepted(said, [known], "match")]
    letter = _OPENING_LETTER.match(text.upper() if len(text) <= 2 else text) or _NAMED_LETTER.search(text)
    index = ord(letter[1]) - ord("A") if letter else len(options)
    rest = text
    # "E. coli" and "A*" are texts. A lone letter is a letter, also where it is another option's text.
    if len(spelled) == 1 and (index >= len(options) or len(options[spelled[0]].strip("().")) > 1):
        index, rest = spelled[0], later_lines
    if index >= len(options):
        return None
    mentions = [re.compile(rf"(?i)(?<!\w){re.escape(known)}(?!\w)") for known in options]
    rest = mentions[index].sub(" ", rest)
    named = {ord(found) - ord("A") for found in _ANY_LETTER.findall(rest)} & set(range(len(options)))
    named |= {other for other, known in enumerate(options) if len(known) > 1 and mentions[other].search(rest)}
    return None if named - {index} or _DOUBT.search(rest) else index


def parsed_confidence(reply: str) -> float | None:
    """The confidence, from 0 to 1, in a reply that was to give a percentage. None if it is unclear."""
    text = _DECORATION.sub("", reply).strip()
    line = next((line for line in text.splitlines() if re.search(r"\d", line)), "")
    labelled = re.search(rf"(?im)(?:confidence|probability)\W*(?:is\s*)?{_NUMBER}.*$", text)
    line = labelled[0] if labelled else line
    if _RANGE.search(line):
        return None
    percentages = set(re.findall(rf"{_NUMBER}\s*(?:%|per ?cent|/ ?100|out of 100)", line))
    bare = re.fullmatch(rf"(?i:(?:confidence|probability)\W*?(?:is\s*)?)?{_NUMBER}\.?", line.strip())
    if len(percentages) == 1:
        value = float(percentages.pop().replace(",", ".")) / 100
    elif percentages or not bare or bare[1] == "1":  # a bare 1 may be one per cent, or certainty
        return None
    else:
        value = float(bare[1].replace(",", "."))
        if bare[1].isdecimal() or value > 1:  # it is no fraction, such as 0.7
            value /= 100
    return value if value <= 1 else None
