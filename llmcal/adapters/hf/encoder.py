"""Sentence encoders, such as e5 or MiniLM, and plain encoders, such as BERT.

An encoder reads the bare text. Its hidden state is the mean over the tokens of some middle layers, followed
by the model's own embedding. An option's score is the similarity of that embedding to the option's own.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.contract import Failed, Scored, Traits
from llmcal.adapters.hf.local import LoadedModel, checksum
from llmcal.adapters.hf.passes import WATCHED_LAYERS, Row, context_window
from llmcal.adapters.hf.patches import prepare_process, replaced, scoring_mode
from llmcal.errors import LlmcalError, first_few
from llmcal.record.files import digest
from llmcal.record.prompts import Request
from llmcal.record.provenance import Provenance

SIMILARITY_SCALE = 20.0  # turns cosines into logits; sentence-transformers trains with the same factor

# Each takes one text's token states (L, d), and the tokens' positions (L, 1), counted from 1.
POOLINGS = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(dim=0),
    "mean": lambda states, _: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: (states * positions).sum(dim=0) / positions.sum(),
    "lasttoken": lambda states, _: states[-1],
}
ACTIVATIONS = {kind.__name__: kind() for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


@dataclass(frozen=True)
class Stage:
    """One module of a sentence-transformers model."""

    kind: str
    config: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def activation(self) -> str:
        return self.config.get("activation_function", "Tanh").rpartition(".")[2]

    @property
    def can_follow_pooling(self) -> bool:
        is_plain_dense = self.kind == "Dense" and not self.config.get("use_residual")
        return self.kind in ("Normalize", "Dropout") or (is_plain_dense and self.activation in ACTIVATIONS)

    def __call__(self, embeddings: Tensor) -> Tensor:
        if self.kind == "Dense":
            layer = {name.removeprefix("linear."): part.float().cpu() for name, part in self.weights.items()}
            return ACTIVATIONS[self.activation](nn.functional.linear(embeddings, **layer))
        return nn.functional.normalize(embeddings) if self.kind == "Normalize" else embeddings


@dataclass(frozen=True)
class Embedding:
    """How a model makes one vector of a text. The defaults are those of a plain encoder."""

    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    prompt: str = ""
    lower_case: bool = False
    width: int | None = None  # only so many of the embedding's first values count
    max_length: int | None = None
    stages: tuple[Stage, ...] = ()  # those after the pooling

    @classmethod
    def of(cls, stages: Sequence[Stage], settings: dict[str, Any]) -> "Embedding":
        """Read a sentence-transformers model's modules, and its config_sentence_transformers.json."""
        kinds, reading = [stage.kind for stage in stages], stages[0].config
        if "message" in reading.get("modality_config", ()) or reading.get("processing_kwargs"):
            kinds[0] += " with a chat template or other processing"
        if kinds[:2] != ["Transformer", "Pooling"] or not all(one.can_follow_pooling for one in stages[2:]):
            raise LlmcalError(
                f"llmcal cannot run an encoder with these modules: {first_few(kinds, 10)}. Encode the texts "
                "with sentence-transformers, and pass the result to llmcal.Scores.from_embeddings"
            )
        pooling = stages[1].config
        # Older models have a switch for each pooling, such as pooling_mode_cls_token.
        switched_on = {
            key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
            for key, value in pooling.items()
            if value is True
        }
        older = [name for name in POOLINGS if name.removesuffix("_tokens") in switched_on]
        poolings = pooling.get("pooling_mode") or older or "mean"
        return cls(
            poolings=(poolings,) if isinstance(poolings, str) else tuple(poolings),
            pools_prompt=pooling.get("include_prompt", True),
            prompt=(settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or "",
            lower_case=reading.get("do_lower_case", False),
            width=settings.get("truncate_dim"),
            max_length=reading.get("max_seq_length"),
            stages=tuple(stages[2:]),
        )

    @classmethod
    def of_loaded(cls, model: Any) -> "Embedding":
        """Read a loaded `SentenceTransformer`."""
        stages = [Stage(type(one).__name__, one.get_config_dict(), one.state_dict()) for one in model]
        return cls.of(stages, vars(model))

    def pooled(self, texts: Sequence[Tensor], prompt_tokens: int) -> Tensor:
        """Return the embeddings (B, width), given each text's token states (L, d) in the last layer."""
        start = 0 if self.pools_prompt else prompt_tokens
        rows = []
        for states in texts:
            positions = torch.arange(1, len(states) + 1)[:, None]
            parts = [POOLINGS[name](states[start:], positions[start:]) for name in self.poolings]
            rows.append(torch.cat(parts))
        embeddings = torch.stack(rows)
        for stage in self.stages:
            embeddings = stage(embeddings)
        return embeddings[:, : self.width]


@dataclass(frozen=True)
class Embedded:
    state: np.ndarray  # it ends with the embedding
    embedding: np.ndarray
    truncated: bool


@dataclass(eq=False, repr=False)
class EncoderAdapter(LoadedModel):
    embedding: Embedding = field(default_factory=Embedding)
    traits = Traits(gives_grid=False, is_encoder=True)
    chunk_size = 512  # among so many texts, those of a batch are of nearly one length

    def __post_init__(self) -> None:
        super().__post_init__()
        window = min(context_window(self.config, self.tokenizer), int(self.tokenizer.model_max_length))
        own = self.embedding.max_length or window
        self.limit = min(max(own, window), self.max_length or self.length_cap or own)
        self._labels: dict[tuple[tuple[str, ...], str], np.ndarray] = {}  # their embeddings (K, width)
        prepare_process()

    def provenance(self) -> Provenance:
        return self._provenance

    @cached_property
    def _provenance(self) -> Provenance:
        # BERT's pooler is never read, and is random where a checkpoint lacks it.
        with replaced(self.model, "pooler", None) if hasattr(self.model, "pooler") else nullcontext():
            identity = self.identity
        how = self.embedding
        stages = [(stage.kind, checksum(v for _, v in sorted(stage.weights.items()))) for stage in how.stages]
        made = digest([how.poolings, how.pools_prompt, how.prompt, how.width, stages])
        return replace(identity, settings=identity.settings | {"embedding": made})

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        for instruction, group in groupby(enumerate(requests), lambda pair: pair[1].bare.instruction):
            asked = dict(group)
            embedded = self.embed([request.bare.text for request in asked.values()], instruction)
            for (index, request), one in zip(asked.items(), embedded, strict=True):
                if isinstance(one, Failed):
                    yield index, one
                    continue
                state = one.state.astype(np.float16)  # as it is stored
                logprobs = self.similarities(state, request)
                yield index, Scored(logprobs, truncated=one.truncated, hidden_state=state)

    def similarities(self, state: np.ndarray, request: Request) -> np.ndarray:
        key = request.bare.options, request.bare.instruction
        if key not in self._labels:
            names = [one.embedding for one in self.embed(*key) if isinstance(one, Embedded)]
            self._labels[key] = _unit(np.array(names))
        labels = self._labels[key]
        logits = SIMILARITY_SCALE * (labels @ _unit(state[-labels.shape[1] :]))
        return logits - np.logaddexp.reduce(logits)

    def embed(self, texts: Sequence[str], instruction: str = "") -> list[Embedded | Failed]:
        """An instruction takes the place of the model's own prompt."""
        prompt = instruction.rstrip() + " " if instruction else self.embedding.prompt
        with scoring_mode(self.model):
            return self.passes.within_memory(partial(self._run, prompt), list(texts))

    def _run(self, prompt: str, texts: list[str]) -> list[Embedded]:
        encoded = self._tokens([prompt + text for text in texts], self.limit + 1)  # one more shows a cut
        is_long = [len(ids) > self.limit for ids in encoded]
        for index in np.flatnonzero(is_long):
            [encoded[index]] = self._tokens([prompt + texts[index]], self.limit)
        prompt_tokens = 0
        if prompt and not self.embedding.pools_prompt:
            [ids] = self._tokens([prompt], self.limit)
            prompt_tokens = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        results = {}
        for batch in self.passes.batches([Row(ids, [], [index]) for index, ids in enumerate(encoded)]):
            means, embeddings = self._forward([row.context for row in batch], prompt_tokens)
            states = np.hstack([means, embeddings])
            self.require_finite(states)
            for row, state in zip(batch, states, strict=True):
                results[row.pairs[0]] = Embedded(state, state[means.shape[1] :], is_long[row.pairs[0]])
        return [results[index] for index in range(len(texts))]

    def _tokens(self, texts: list[str], limit: int) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self.embedding.lower_case else texts
        return self.tokenizer(texts, split_special_tokens=True, truncation=True, max_length=limit).input_ids

    def _forward(self, texts: list[list[int]], prompt_tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the middle layers' means (B, layers * d), and the embeddings."""
        inputs = self.passes.padded(texts)
        output, mask = self.model(**inputs, output_hidden_states=True), inputs["attention_mask"]
        depth = len(output.hidden_states) - 1
        middle = np.unique(np.linspace(depth / 3, depth, WATCHED_LAYERS).round())[:-1]
        states = torch.stack([output.hidden_states[int(layer)] for layer in middle], dim=2).float()
        # Each token's state is scaled to one size, so that a few huge ones do not rule the mean.
        states = nn.functional.rms_norm(states, states.shape[-1:]).flatten(2)  # (B, L, layers * d)
        shares = (mask / mask.sum(dim=1, keepdim=True)).to(states.device)
        last = output.last_hidden_state.float().cpu()
        unpadded = [row[: len(text)] for row, text in zip(last, texts, strict=True)]
        means = torch.bmm(shares[:, None], states)[:, 0]
        return means.cpu().numpy(), self.embedding.pooled(unpadded, prompt_tokens).numpy()


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(float)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
