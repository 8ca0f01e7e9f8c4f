"""What produced a run's scores, and the one rule for "is this the same model, asked the same way?"

`differences` finds what changed. A `Tolerance` says which changes one purpose can live with.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from llmcal.record.prompts import PromptFormat, stored_fields


@dataclass(frozen=True)
class Provenance:
    """The facts that all of a run's tasks share. Whatever is unknown is None, or left out."""

    model: str | None = None
    revision: str | None = None
    weights: str | None = None  # checksum of the weights as loaded
    dtype: str | None = None
    raw: bool = False  # log-probabilities over the whole vocabulary, not bare logits
    # Checksums by which the same weights are known in another dtype: see `_common_rounding`.
    fingerprints: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # whatever else would change the scores
    columns: dict[str, Any] = field(default_factory=dict)  # the flags that named the user's columns
    details: dict[str, Any] = field(default_factory=dict)  # for the reader only: device, versions
    stopped: dict[str, Any] | None = None  # why the run ended before its last question

    @property
    def is_served(self) -> bool:
        """Whether the scores came from a server that --base-url named."""
        return "base_url" in self.settings

    @property
    def is_encoder(self) -> bool:
        """Whether the hidden states are embeddings. The options' scores are then no probabilities."""
        return "embedding" in self.settings

    def model_label(self) -> str:
        version = self.revision or self.weights
        return (self.model or "an unnamed model") + (f" ({version[:8]})" if version else "")


Prompts = dict[str, PromptFormat | None]  # by task, in the order of the report


def merged(runs: Sequence[Provenance]) -> Provenance:
    """Merge the facts of one run's parts. A detail on which they differ becomes a list of its values."""
    values: dict[str, list[Any]] = {}
    for run in runs:
        for name, value in run.details.items():
            known = values.setdefault(name, [])
            known += [item for item in (value if isinstance(value, list) else [value]) if item not in known]
    details = {name: known[0] if len(known) == 1 else known for name, known in values.items()}
    best_known = max(runs, key=lambda run: len(run.settings))
    stopped = next((run.stopped for run in runs if run.stopped), None)
    return replace(best_known, details=details, stopped=stopped)


def prompts_to_json(prompts: Prompts) -> dict[str, Any]:
    return {task: prompt and asdict(prompt, dict_factory=stored_fields) for task, prompt in prompts.items()}


def prompts_from_json(content: dict[str, Any]) -> Prompts:
    return {task: PromptFormat.from_json(prompt) if prompt else None for task, prompt in content.items()}


CHAT_SETTINGS = ("chat_template", "answer_place")
# A setting that a record lacks is unknown, and is not compared. These two, if it lacks them, were not in use.
UNSET = {"answer_place": None, "extra_body": None}
CHANGES_IN_WORDS = {
    "chat_template": "the chat template has changed",
    "tokenizer": "the tokenizer has changed",
    "config": "the model's config, or its PEFT settings, have changed",
    "embedding": "the encoder's pooling or prompt has changed",
    "base_url": "it belongs to another server",
    "answer_place": (
        "its scores were read at another place in the model's reply. If the model opens a thought or a "
        "channel there, they mean nothing: score it again"
    ),
}


@dataclass(frozen=True)
class Difference:
    kind: str  # "model", "dtype", "unknown", a setting's name, or a field of the prompt format
    text: str


@dataclass(frozen=True)
class Tolerance:
    """The kinds of difference that one purpose accepts. Any other kind is refused."""

    ignored: frozenset[str]
    doubted: frozenset[str]  # these pass, with a warning

    def refusals(self, found: list[Difference]) -> list[str]:
        return [one.text for one in found if one.kind not in self.ignored | self.doubted]

    def doubts(self, found: list[Difference]) -> list[str]:
        return [one.text for one in found if one.kind in self.doubted]


APPLYING = Tolerance(  # a calibrator, to new scores
    ignored=frozenset({"dtype", "base_url", "pmi", "hidden_states", "seed"}),
    # A model's config also changes with the version of transformers.
    doubted=frozenset({"unknown", "max_length", "config"}),
)
POOLING = Tolerance(  # several files of scores
    ignored=frozenset({"base_url"}),
    doubted=frozenset({"unknown", "max_length", "config", "dtype"}),
)


def differences(stored: Provenance, current: Provenance, chat: bool) -> list[Difference]:
    """How the model differs from the stored one. Scores that name no model cannot be checked."""
    if not stored.model or not current.model:
        return []
    found = _weights(stored, current)
    if stored.dtype and current.dtype and stored.dtype != current.dtype:
        found.append(Difference("dtype", f"{stored.dtype} against {current.dtype}"))
    if stored.settings and current.settings:
        found += _settings(stored.settings, current.settings, chat)
    return found


def prompt_differences(stored: PromptFormat, current: PromptFormat) -> list[Difference]:
    """How two formats differ, leaving aside the subject, the user's columns and which the shots are."""
    old, new = _way_of_asking(stored), _way_of_asking(current)
    return [_changed(name, old[name], new[name]) for name in old if old[name] != new[name]]


def _way_of_asking(prompt: PromptFormat) -> dict[str, Any]:
    values = {field.name: getattr(prompt, field.name) for field in fields(prompt)}
    values |= asdict(prompt.asking) | {"shots": len(prompt.shots)}
    left_aside = ("subject", "question_template", "asking", "states_only")
    return {name: value for name, value in values.items() if name not in left_aside}


def _weights(stored: Provenance, current: Provenance) -> list[Difference]:
    other = [Difference("model", f"it belongs to {stored.model_label()}, not to {current.model_label()}")]
    verdicts = []
    if stored.weights and current.weights and stored.dtype == current.dtype:
        verdicts.append(stored.weights == current.weights)
    if stored.fingerprints and current.fingerprints:
        rounding = _common_rounding(stored.dtype, current.dtype)
        verdicts.append(stored.fingerprints[rounding] == current.fingerprints[rounding])
    if verdicts:
        return [] if all(verdicts) else other
    if stored.model != current.model or len({stored.revision, current.revision} - {None}) > 1:
        return other
    if stored.weights and current.weights and not (stored.revision and current.revision):
        doubt = f"the stored checksum is of {stored.dtype} weights, and cannot show whether they have changed"
        return [Difference("unknown", doubt)]
    return []


def _common_rounding(first: str | None, second: str | None) -> str:
    """Name the fingerprint that the same weights would share in these two dtypes.

    One is taken after rounding to each 16-bit dtype, and one from the signs, which no rounding changes.
    """
    narrow = {first, second} & {"bfloat16", "float16"}
    if len(narrow) == 2:
        return "signs"
    return "float16" if "float16" in narrow else "bfloat16"


def _settings(stored: dict[str, Any], current: dict[str, Any], chat: bool) -> list[Difference]:
    old, new = UNSET | stored, UNSET | current
    names = [name for name in old if name in new and name != "setup" and (chat or name not in CHAT_SETTINGS)]
    found = [_changed(name, old[name], new[name]) for name in names if old[name] != new[name]]
    # `setup` is one digest of several other settings, and cannot be taken apart. It speaks only where a
    # record lacks those settings, and none that it has explains the change.
    itemised = "tokenizer" in old and "tokenizer" in new
    explained = any(one.kind in ("max_length", "base_url", "top_logprobs") for one in found)
    if not itemised and not explained and old.get("setup") != new.get("setup"):
        found.append(Difference("unknown", "the model's config, tokenizer or chat template has changed"))
    return found


def _changed(name: str, old: Any, new: Any) -> Difference:
    values = f"{name} {json.dumps(old)[:60]} against {json.dumps(new)[:60]}"
    return Difference(name, CHANGES_IN_WORDS.get(name, values))
