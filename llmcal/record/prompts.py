"""A task's prompt format, the users' templates in it, and the request that it makes of each question."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from string import ascii_uppercase as LETTERS
from typing import Any, Self

from jinja2 import StrictUndefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import digest

MAX_OPTIONS = 1000
ALL_ORDERS = len(LETTERS)  # no lettered question has more rotations
OWN_VARIABLES = frozenset({"question", "options", "letters", "subject", "instruction", "labels"})

Context = Mapping[str, Any]  # a question's other columns, by name
Texts = tuple[str, ...]  # one for each option

# Users' templates run in a sandbox.
SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: "" if value is None else value,  # a null is nothing, not "None"
)
compiled = cache(SANDBOX.from_string)

# Stored runs resume by the digest of these fields, so the list never changes.
DIGESTED = ("contexts", "continuations", "preamble", "shots", "chat", "chat_args", "closed")

# For a model that has no thinking mode of its own: what comes before its reasoning, and after it.
STEPS_OPENING, STEPS_CLOSING = "Let's think step by step.", "\n\nAnswer:"
STEPS_STOPS = ("\nAnswer:", "\nQuestion:", "\nText:")


@dataclass(frozen=True)
class Bare:
    """The user's own words, with no prompt around them: what a classifier takes."""

    question: str = ""
    options: tuple[str, ...] = ()
    context: dict[str, str] = field(default_factory=dict)  # by column
    instruction: str = ""

    @property
    def text(self) -> str:
        return context_lines(self.context) + self.question


@dataclass(frozen=True)
class Request:
    """One question as a model sees it.

    Option i is the pair (contexts[i], continuations[i]). An open question has only a context.
    """

    contexts: tuple[str, ...]
    continuations: tuple[str, ...]
    preamble: str = ""
    shots: tuple[tuple[str, str], ...] = ()  # (context, continuation)
    chat: bool = False
    chat_args: dict[str, Any] = field(default_factory=dict)
    closed: bool = False  # score the end of the answer too: one option is a prefix of another
    shot_separator: str = "\n\n"
    bare: Bare = Bare()
    markup: str = ""  # the prompt's templates: only special tokens that are written there stay special
    thought: str | None = None  # the model's reasoning, which comes before its answer
    hidden_states: bool = False  # reply with a summary of them too

    def text(self, context: str, shots: int) -> str:
        examples = "".join(ask + reply + self.shot_separator for ask, reply in self.shots[:shots])
        return self.preamble + examples + context

    def messages(self, context: str, shots: int) -> list[dict[str, str]]:
        turns = [text for shot in self.shots[:shots] for text in shot] + [context]
        # Not every chat template has a system role.
        turns[0] = self.preamble + turns[0]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]

    def digest(self) -> str:
        return digest({name: getattr(self, name) for name in DIGESTED})


@dataclass(frozen=True)
class StatesRequest(Request):
    """Only the hidden states of its reply are read, so an adapter need not score its options."""

    states_only: bool = True  # a journal goes by a request's fields, and must tell its reply from a whole one


def context_lines(context: dict[str, Any]) -> str:
    """Each column that is not empty, on a line under its name: `Passage: …`."""
    return "".join(
        f"{name.replace('_', ' ').capitalize()}: {text}\n" for name, text in context.items() if text
    )


class Listed(str):
    """The options in a template: `{{ options }}` lists them all, and `{{ options[0] }}` is the first."""

    options: Sequence[str]

    @classmethod
    def of(cls, options: Sequence[str], text: str) -> Self:
        listed = cls(text)
        listed.options = options
        return listed

    def __getitem__(self, index: Any) -> Any:
        return self.options[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.options)

    def __len__(self) -> int:
        return len(self.options)


@cache
def variables(source: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(SANDBOX.parse(source)))


def render(source: str, values: Mapping[str, Any]) -> str:
    try:
        return compiled(source).render(values)
    except Exception as error:  # a user's template can raise anything
        raise LlmcalError(f"the template {source!r} fails: {first_line(error)}") from error


def option_name(position: int) -> str:
    """A to Z, then AA, AB, as in a spreadsheet."""
    return (option_name(position // 26 - 1) if position >= 26 else "") + LETTERS[position % 26]


def are_positions(names: Sequence[str]) -> bool:
    """Whether options are named only by where they stand: A, B, C, or 0, 1, 2."""
    places = range(len(names))
    return [name.upper() for name in names] in ([option_name(i) for i in places], [str(i) for i in places])


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{option_name(position)}. {option}" for position, option in enumerate(options))


def fold_key(question: str, options: Sequence[str], context: Context | None = None) -> str:
    """Equal for duplicates of a question, whatever their label or the order of their options."""
    text = context_lines(dict(context or {})) + question
    return digest([" ".join(text.split()), sorted(option.strip() for option in options)])


def text_keys(questions: Iterable[str | None]) -> set[str]:
    """Hash the questions' texts alone, as scores, tables and logs all have those in the same form."""
    return {fold_key(text, []) for text in questions if text}


@dataclass(frozen=True)
class Asking:
    """How often each question is put, and what is read from the model."""

    orders: int = 1
    pmi: bool = False
    hidden_states: bool = False
    think: int = 0  # tokens
    confidence: list[str] = field(default_factory=lambda: ["logits"])
    votes: int = 10
    sampling_temperature: float = 1.0  # of the votes
    seed: int = 0
    states_only: bool = False  # read the hidden states and nothing else, which is all that a probe needs


def stored_fields(fields: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A `dict_factory` for `asdict`. Files hold these two fields only where they are set."""
    unset = [("states_only", False), ("lm_eval_shots", None)]
    return dict(pair for pair in fields if pair not in unset)


@dataclass(frozen=True)
class PromptFormat:
    """All that is needed to put a new question to a model in the way that the scored ones were."""

    style: str
    template: str
    description: str = ""
    subject: str = ""
    instruction: str = ""
    labels: list[str] | None = None  # the fixed options of a classification task
    blank: str | None = None  # the mark in the question that each option fills
    close_prefixes: bool = True
    chat: bool = False
    chat_args: dict[str, Any] = field(default_factory=dict)
    shots: list[dict[str, Any]] = field(default_factory=list)  # id, question, options, label, context
    shot_separator: str = "\n\n"
    context_columns: list[str] = field(default_factory=list)
    question_template: str | None = None  # how a task's definition made the question from several columns
    stops: list[str] = field(default_factory=list)  # what ends an open answer
    grading: str = "match"  # of an open answer
    asking: Asking = field(default_factory=Asking)
    lm_eval_shots: int | None = None  # set if lm-evaluation-harness wrote the prompts: their number of shots

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "PromptFormat":
        return cls(**{**content, "asking": Asking(**content.get("asking", {}))})

    def require_own(self) -> None:
        """Refuse to ask questions in a format that only describes the harness's prompts."""
        if self.lm_eval_shots is not None:
            raise LlmcalError(
                "lm-evaluation-harness wrote this task's prompts, so llmcal cannot ask the model in the same "
                "way by itself. Its calibrator applies to scores and logits"
            )

    def request(self, question: str, options: Sequence[str], context: Context | None = None) -> Request:
        context = context or {}
        contexts, continuations = self._pairs(question, options, context)
        key = fold_key(question, options, context)
        nested = any(a != b and b.startswith(a) for a, b in pairwise(sorted(continuations)))
        texts = {name: str(value) for name, value in context.items() if value}
        return Request(
            contexts,
            continuations,
            preamble=self._preamble,
            shots=tuple(shot for shot_key, shot in self._shot_pairs if shot_key != key),
            chat=self.chat,
            chat_args=self.chat_args,
            closed=self.close_prefixes and nested,
            shot_separator=self.shot_separator,
            bare=Bare(question, tuple(options), texts, self.instruction),
            markup=self.description + self.template,
        )

    def without_question(self, options: Sequence[str]) -> Request:
        """A request whose scores are the model's prior over the options, whatever is asked."""
        return self.request("", options, dict.fromkeys(self.context_columns, ""))

    @property
    def _space(self) -> str:
        """What stands between the prompt and an answer."""
        return "" if self.chat or self.template[-1:].isspace() else " "

    def _pairs(self, question: str, options: Sequence[str], context: Context) -> tuple[Texts, Texts]:
        """Each option's context, and each option's continuation."""
        if self.style == "open":
            return (self._prompt(question, Listed.of([], ""), context),), ()
        if self.style == "letter":
            prompt = self._letter_prompt(question, options, context)
            return (prompt,) * len(options), tuple(self._space + letter for letter in LETTERS[: len(options)])
        listed = Listed.of(options, ", ".join(options))
        if self.blank:
            start, blank, ending = question.partition(self.blank)
            if not blank:
                raise LlmcalError(f"the question has no blank ({self.blank}) to fill")
            prompts = tuple(self._prompt(start + option, listed, context) for option in options)
            return prompts, (self._space + ending.strip(),) * len(options)
        prompt = self._prompt(question, listed, context)
        return (prompt,) * len(options), tuple(self._space + option for option in options)

    def _letter_prompt(self, question: str, options: Sequence[str], context: Context) -> str:
        if len(options) > len(LETTERS):
            raise LlmcalError(f"{len(options)} options are too many for letters: use --style cloze")
        prompt = self._prompt(question, Listed.of(options, lettered(options)), context)
        shown = _squeezed(self._preamble + prompt)
        for letter, option in zip(LETTERS, options, strict=False):
            if option not in prompt and _squeezed(option) not in shown:
                raise LlmcalError(
                    f"the prompt lacks the text of option {letter} ({option[:40]!r}), so the model cannot "
                    "know what that letter means: put {{ options }} in letter_prompt"
                )
        return prompt

    def _prompt(self, question: str, options: Listed, context: Context) -> str:
        """Context that the template does not place itself goes before it."""
        unplaced = {name: text for name, text in context.items() if name not in variables(self.template)}
        values = {**context, **self._fixed_values, "question": question, "options": options}
        return context_lines(unplaced) + render(self.template, values)

    @cached_property
    def _fixed_values(self) -> dict[str, Any]:
        return {
            "subject": self.subject,
            "instruction": self.instruction,
            "labels": self.labels,
            "letters": LETTERS,
        }

    @cached_property
    def _preamble(self) -> str:
        return render(self.description, self._fixed_values)

    @cached_property
    def _shot_pairs(self) -> list[tuple[str, tuple[str, str]]]:
        """Each shot's fold key, and its prompt with the right answer."""
        pairs = []
        for shot in self.shots:
            asked = shot["question"], shot["options"], shot.get("context", {})
            contexts, continuations = self._pairs(*asked)
            if self.style == "open":
                pair = contexts[0], self._space + shot["answer"]
            else:
                pair = contexts[shot["label"]], continuations[shot["label"]]
            pairs.append((fold_key(*asked), pair))
        return pairs


def _squeezed(text: str) -> str:
    """A template may change an option's letter case or spacing, and still show it."""
    return "".join(text.casefold().split())
