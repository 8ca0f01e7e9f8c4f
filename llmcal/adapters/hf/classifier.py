"""Models with a classification head: over their own labels, or an NLI model over any."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax
from torch import nn

from llmcal.adapters.contract import Failed, Scored
from llmcal.adapters.hf.local import LoadedModel
from llmcal.adapters.hf.passes import context_window, joined, tapping, without_peft
from llmcal.adapters.hf.patches import evaluating, in_float32, linears
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.prompts import Bare, Request
from llmcal.record.provenance import Provenance

HYPOTHESIS = "This example is {}."  # as in transformers' own pipeline

Texts = tuple[str] | tuple[str, str]


def head_labels(config: Any) -> list[str]:
    """A head with a single output gives the log-odds of class 1."""
    if config.num_labels <= 1:
        return ["0", "1"]
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def entailment(labels: list[str]) -> int | None:
    return next((index for index, label in enumerate(labels) if label.lower().startswith("entail")), None)


def labels_for_file(config: Any, written: list[str]) -> list[str] | None:
    """Return the head's labels, or None if an NLI model is to classify into the file's own labels."""
    labels = head_labels(config)
    known = {label.casefold() for label in labels}
    unknown = [text for text in written if text.casefold() not in known]
    if not all(text.isdecimal() for text in unknown):
        if _are_unnamed(labels):
            raise LlmcalError(
                f"the model's config does not name its {len(labels)} labels. Give them with --labels, in the "
                "order of its outputs"
            )
        return labels if entailment(labels) is None else None
    if unknown and not _are_unnamed(labels):
        numbered = labels
        if "0" in written or str(len(labels)) in written:  # or the user has to say where the numbers start
            numbered = [f"{at} = {name}" for at, name in enumerate(labels, 0 if "0" in written else 1)]
        warn(
            f"the file's numbers are read in the order of the model's labels: {first_few(numbered, 20)}. "
            "If the file numbers them otherwise, list their names in its order with --labels"
        )
    return labels


class ClassifierAdapter(LoadedModel):
    chunk_size = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        config = self.model.config
        if config.problem_type in ("multi_label_classification", "regression") and config.num_labels > 1:
            raise LlmcalError(f"{self.name} scores each label apart, and does not choose one of them")
        self.labels = head_labels(config)
        window = min(context_window(self.config, self.tokenizer), int(self.tokenizer.model_max_length))
        self.limit = min(window, self.max_length or self.length_cap or window)

    def provenance(self) -> Provenance:
        return replace(self.identity, details=self.identity.details | {"head": first_few(self.labels, 10)})

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        if any(request.shots or request.chat for request in requests):
            raise LlmcalError(
                f"{self.name} is a classifier, which takes no prompt: leave out --shots and --chat"
            )
        plans = [plan(request.bare, self.labels, self.name) for request in requests]
        inputs = list(dict.fromkeys(texts for asked, _ in plans for texts in asked))
        watch = any(request.hidden_states for request in requests)
        with evaluating(self.model), in_float32(_output_layers(self.model)):
            results = self.passes.within_memory(lambda some: self._run(some, watch), inputs)
        outputs: dict[Texts, Any] = dict(zip(inputs, results, strict=True))
        for index, (asked, classes) in enumerate(plans):
            if failures := [outputs[texts] for texts in asked if isinstance(outputs[texts], Failed)]:
                yield index, failures[0]
                continue
            parts = [outputs[texts] for texts in asked]
            logits = np.concatenate([part.logprobs[classes] for part in parts])
            self.require_finite(logits)
            summary = np.mean([part.hidden_state for part in parts], axis=0) if watch else None
            truncated = any(part.truncated for part in parts)
            yield index, Scored(log_softmax(logits), truncated=truncated, hidden_state=summary)

    def _run(self, inputs: list[Texts], watch: bool) -> list[Scored]:
        """Score each input alone. The scores are the logits of all of the head's labels."""
        encode = partial(self.tokenizer, split_special_tokens=True, verbose=False)
        encoded = {texts: encode(*texts) for texts in inputs}
        cut = {texts for texts in inputs if len(encoded[texts].input_ids) > self.limit}
        for texts in cut:
            encoded[texts] = encode(*texts, truncation=True, max_length=self.limit)
        waiting = sorted(inputs, key=lambda texts: -len(encoded[texts].input_ids))
        # Without a padding token, a model cannot tell where a row of a batch ends.
        pad_token = self.tokenizer.pad_token_id
        can_pad = pad_token is not None and pad_token == self.config.pad_token_id
        outputs = {}
        while waiting:
            size = max(1, self.passes.tokens // len(encoded[waiting[0]].input_ids)) if can_pad else 1
            batch, waiting = waiting[:size], waiting[size:]
            rows = [encoded[texts] for texts in batch]
            tensors = self.tokenizer.pad(rows, padding=can_pad, padding_side="right", return_tensors="pt")
            with tapping(self.model, self.config.num_hidden_layers, watch) as tapped:
                logits = self.model(**tensors.to(self.passes.device)).logits.float().cpu()
            if logits.shape[1] == 1:
                logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
            states = joined(tapped, tensors.input_ids.shape[1]) if watch else None
            for row, texts in enumerate(batch):
                summary = None
                if states is not None:
                    tokens = states[row, : len(rows[row].input_ids)]
                    summary = np.concatenate([tokens[-1], tokens.mean(axis=0)])
                values = logits[row].numpy().astype(float)
                outputs[texts] = Scored(values, truncated=texts in cut, hidden_state=summary)
        return [outputs[texts] for texts in inputs]


def _output_layers(model: Any) -> list[nn.Linear]:
    """The linear layers outside the backbone that give one value for each label."""
    head = set(linears(model)) - set(without_peft(model).base_model.modules())
    return [layer for layer in head if layer.out_features == model.config.num_labels != layer.in_features]


def plan(bare: Bare, labels: list[str], name: str) -> tuple[list[Texts], list[int]]:
    """The inputs for one question, and the outputs that hold its options' logits."""
    known = [label.casefold() for label in labels]
    options = [option.casefold() for option in bare.options]
    context = "\n".join(bare.context.values())
    texts: Texts = (context, bare.question) if context else (bare.question,)
    if set(options) <= set(known):
        return [texts], [known.index(option) for option in options]
    if (index := entailment(labels)) is not None:
        hypothesis = bare.instruction if "{}" in bare.instruction else HYPOTHESIS
        return [("\n".join(texts), hypothesis.replace("{}", option)) for option in bare.options], [index]
    if _are_unnamed(labels) and len(options) == len(labels):
        return [texts], list(range(len(labels)))
    raise LlmcalError(f"{name} classifies into {first_few(labels, 10)}, not into {first_few(bare.options)}")


def _are_unnamed(labels: list[str]) -> bool:
    return all(re.fullmatch(r"(LABEL_)?\d+", label) for label in labels)
