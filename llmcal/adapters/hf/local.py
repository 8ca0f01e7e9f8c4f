"""What all local adapters share: the identity of a loaded model, and the way from requests to replies.

Encoder-decoder models need little more, so their adapter is here too.
"""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from math import inf
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from llmcal.adapters.contract import Failed, Scored, Writing, Written
from llmcal.adapters.hf.generating import Generator
from llmcal.adapters.hf.passes import (
    LOGITS_PER_PASS_TOKEN,
    Inputs,
    Job,
    Pair,
    Passes,
    Row,
    context_window,
    needs_whole_prompts,
    question_row,
)
from llmcal.adapters.hf.patches import (
    inner_tensors,
    linears,
    offloaded_value,
    prepare_process,
    scoring_mode,
    wrapped,
)
from llmcal.adapters.hf.prompting import Encoded, Encoder
from llmcal.errors import LlmcalError, warn
from llmcal.record.files import digest
from llmcal.record.prompts import Request, StatesRequest
from llmcal.record.provenance import Provenance

SAMPLED = 4096  # values of each tensor go into a fingerprint


@dataclass(eq=False, repr=False)
class LoadedModel:
    """What every local adapter starts from."""

    model: Any
    tokenizer: Any
    given_name: str | None = None
    revision: str | None = None
    max_length: int | None = None
    length_cap: int | None = None  # stands in for max_length, if the model has room for it
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        self.name = self.given_name or self.model.config.name_or_path or type(self.model).__name__
        self.config = self.model.config.get_text_config()
        self.dtype = str(self.model.dtype).removeprefix("torch.")
        self.passes = Passes(self.model, self.name)
        self.limit = 0  # each adapter sets the most tokens that a prompt may have
        self.opening: list[int] = []  # the tokens that start every prompt

    def require_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            advice = "its weights may be damaged" if self.dtype == "float32" else "use --dtype float32"
            raise LlmcalError(f"{self.name} gave NaN or infinite logits in {self.dtype}: {advice}")

    @cached_property
    def identity(self) -> Provenance:
        """Identify the weights, in any dtype, and everything else that shapes the model's scores."""
        model, tokenizer = self.model, self.tokenizer
        ignored = ("transformers_version", "use_cache", "dtype")
        config = {key: value for key, value in model.config.to_diff_dict().items() if key not in ignored}
        layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]  # PEFT's
        adapters = [(m.active_adapters, m.disable_adapters, getattr(m, "scaling", None)) for m in layers]
        vocabulary = tokenizer.get_vocab()
        tokenising = vocabulary, tokenizer.chat_template, self.opening
        settings = {
            # Version 1 stored only this digest of the other four, and its runs resume by it.
            "setup": digest([config, adapters, tokenising, self.limit]),
            "config": digest([_without_dtypes(config), adapters]),
            "tokenizer": digest([vocabulary, self.opening]),
            "chat_template": digest(tokenizer.chat_template),
            "max_length": self.limit,
        }
        versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
        # Offloading splits tied weights into two tensors, which must still count once.
        is_offloaded = any(parameter.is_meta for parameter in model.parameters())
        tied = tuple(model.all_tied_weights_keys) if is_offloaded else ()
        parameters = {key: parameter for key, parameter in model.named_parameters() if not key.endswith(tied)}
        return Provenance(
            self.name,
            self.revision,
            checksum(_loaded(model, parameters)),
            self.dtype,
            fingerprints=_fingerprints(_loaded(model, model.state_dict())),  # some keep weights in buffers
            settings=settings,
            details={"device": self.passes.device.type, "versions": versions},
        )


class LocalAdapter(LoadedModel, ABC):
    """A language model, causal or seq2seq."""

    def __post_init__(self) -> None:
        super().__post_init__()
        seq2seq = self.model.config.is_encoder_decoder
        self.encoder = Encoder(self.tokenizer, self._length_limit(), seq2seq=seq2seq)
        self.limit, self.opening = self.encoder.max_length, self.encoder.opening
        if self.share_prefixes and needs_whole_prompts(self.model):
            self.share_prefixes = False
            warn(f"{self.name} is scored on the slower plain path: its PEFT adapter needs each prompt whole")
        if self.passes.device.type == "cpu":
            prepare_process()
            self._scratch = torch.empty(self.passes.tokens * LOGITS_PER_PASS_TOKEN, dtype=torch.float32)
            # A chunk is some tens of seconds of work.
            self.chunk_size = int(np.clip(1e10 / self.model.num_parameters(), 8, 64))
        else:
            self._scratch, self.chunk_size = None, 512

    @abstractmethod
    def run(self, job: Job) -> None:
        """Fill in each pair's log-probability under each temperature, and the watched pairs' summaries."""

    @property
    def path(self) -> str:
        return "shared prefixes" if self.share_prefixes else "plain"

    def provenance(self) -> Provenance:
        return replace(self.identity, raw=True, details=self.identity.details | {"path": self.path})

    def answer_place(self, request: Request) -> str | None:
        return self.encoder.framer.template(request.chat_args).answer_place if request.chat else None

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        encoded = self.encoder.encode(requests)
        live = [(requests[index], one) for index, one in enumerate(encoded) if isinstance(one, Encoded)]
        with scoring_mode(self.model, self._scratch):
            replies = iter(self.passes.within_memory(partial(self._replies, sampling_temperatures), live))
        for index, one in enumerate(encoded):
            yield index, one if isinstance(one, Failed) else next(replies)

    def write(self, writings: Sequence[Writing]) -> Iterator[tuple[int, Written | Failed]]:
        return Generator(self.model, self.encoder, self.passes).write(writings)

    def _length_limit(self) -> int:
        asked, window = self.max_length, context_window(self.config, self.tokenizer)
        # T5's relative positions go on past the length that it was trained on.
        most = inf if hasattr(self.config, "relative_attention_num_buckets") else window
        if asked and asked > most:
            raise LlmcalError(f"--max-length is {asked}, but {self.name} takes {most} tokens at most")
        return asked or int(min(self.length_cap or window, most))

    def _replies(self, grid: Sequence[float], asked: list[tuple[Request, Encoded]]) -> list[Scored]:
        pairs = [_pairs(request, encoded) for request, encoded in asked]
        temperatures = list(dict.fromkeys([1.0, *grid]))
        job = Job(list(chain(*pairs)), temperatures)
        self.run(job)
        self.require_finite(job.totals[:, 0])
        columns = [temperatures.index(temperature) for temperature in grid]
        firsts = accumulate(map(len, pairs[:-1]), initial=0)  # each question's first pair
        replies = []
        for (request, one), first in zip(asked, firsts, strict=True):
            values = job.totals[first : first + len(one.contexts)]
            if isinstance(request, StatesRequest):  # no option was scored, so all are equally likely
                values = np.full((len(one.contexts), len(temperatures)), -np.log(len(one.contexts)))
            state = job.summaries[first].ravel() if first in job.summaries else None
            scored = Scored(values[:, 0], values[:, columns] if columns else None, hidden_state=state)
            replies.append(replace(scored, shots_dropped=one.shots_dropped, truncated=one.truncated))
        return replies


def _pairs(request: Request, encoded: Encoded) -> list[Pair]:
    """The first option's pair stands for the question in its hidden states."""
    options = zip(encoded.contexts, encoded.continuations, strict=True)
    first, *others = (Pair(*option, encoded.question_start) for option in options)
    if isinstance(request, StatesRequest):  # a pair's last token is no input, so this runs the context alone
        return [replace(first, continuation=first.continuation[:1], watched=True)]
    return [replace(first, watched=request.hidden_states), *others]


class Seq2SeqAdapter(LocalAdapter):
    """Each question is encoded once, whatever its number of options."""

    def run(self, job: Job) -> None:
        if self.share_prefixes:
            self._run_shared(job)
            return
        for batch in self.passes.batches(job.rows()):
            with self.passes.watching(job, [question_row([row]) for row in batch]):
                prompts = self.passes.padded([row.context for row in batch])
                self._decode(job, self._decoder_rows(batch), prompts)

    def _run_shared(self, job: Job) -> None:
        by_context = defaultdict(list)
        for row in job.rows():
            by_context[tuple(row.context)].append(row)
        for asked in self.passes.batches([question_row(rows) for rows in by_context.values()]):
            prompts = self.passes.padded([row.context for row in asked])
            with self.passes.watching(job, asked):
                states = self.model.get_encoder()(**prompts).last_hidden_state
            question_of = {index: number for number, row in enumerate(asked) for index in row.pairs}
            options = chain(*(by_context[tuple(question.context)] for question in asked))
            for batch in self.passes.batches(self._decoder_rows(options)):
                owners = torch.tensor([question_of[row.pairs[0]] for row in batch])
                with self._repeating(states, owners) as encoded:
                    mask = prompts["attention_mask"][owners]
                    self._decode(job, batch, {"encoder_outputs": encoded, "attention_mask": mask})

    @contextmanager
    def _repeating(self, states: Tensor, owners: Tensor) -> Iterator[BaseModelOutput]:
        """Give each option the encoder's states of the question that it belongs to."""
        used, copies = owners.unique(return_inverse=True)
        repeated = states[owners]  # (rows, L, d)

        def project_once(original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            # Cross-attention's keys and values are the same for every option of a question.
            return original(states[used])[copies] if x is repeated else original(x)

        with ExitStack() as stack:
            for layer in linears(self.model.get_decoder()) if len(used) < len(owners) else ():
                stack.enter_context(wrapped(layer, project_once))
            yield BaseModelOutput(last_hidden_state=repeated)

    def _decode(self, job: Job, batch: Sequence[Row], prompts: Inputs) -> None:
        ids = self.passes.padded([row.ids for row in batch])["input_ids"]
        self.passes.read(job, batch, prompts | {"decoder_input_ids": ids})

    def _decoder_rows(self, rows: Iterable[Row]) -> list[Row]:
        """To the decoder, each option's context is the start token alone."""
        start = getattr(self.model.config, "decoder_start_token_id", None)
        if start is None:
            start = self.model.generation_config.decoder_start_token_id
        if start is None:
            start = self.model.generation_config.bos_token_id
        return [replace(row, context=[start]) for row in rows]


def _without_dtypes(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_dtypes(value) for key, value in config.items() if key not in ("dtype", "use_cache")}


def _loaded(model: Any, named: dict[str, Any]) -> Iterator[Any]:
    """Offloaded weights are read one at a time, so that where they lie does not change the identity."""
    for name, value in named.items():
        yield offloaded_value(model, name).to(value.dtype) if getattr(value, "is_meta", False) else value


def _plain(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the ordinary tensors within these values, flattened."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _plain(value)
        elif not isinstance(value, Tensor) or not value.numel():
            continue
        elif (inner := inner_tensors(value)) is not None:
            yield from _plain(inner)
        else:
            yield (value.int_repr() if value.is_quantized else value.detach()).reshape(-1)


def checksum(parameters: Iterable[Tensor]) -> str:
    summed = hashlib.blake2b(digest_size=8)
    for values in _plain(parameters):
        # A wrapping integer sum sees every weight, and is the same on every device.
        kind = {4: torch.int32, 2: torch.int16}.get(values.element_size(), torch.int8)
        bits = values.view(kind)
        sample = bits[:: len(bits) // 64 + 1]
        summed.update(torch.cat([bits.sum(dtype=kind)[None], sample]).cpu().numpy().tobytes())
    return summed.hexdigest()


def _fingerprints(state: Iterable[Any]) -> dict[str, str]:
    """Hash a sample of the weights at each lower precision, so that a model is known in another dtype."""
    sums = {name: hashlib.blake2b(digest_size=8) for name in ("bfloat16", "float16", "signs")}
    for values in _plain(state):
        sample = values[:: len(values) // SAMPLED + 1].cpu().float()
        sums["bfloat16"].update(sample.bfloat16().float().numpy().tobytes())
        sums["float16"].update(sample.half().float().numpy().tobytes())
        sums["signs"].update(sample.signbit().numpy().tobytes())
    return {name: summed.hexdigest() for name, summed in sums.items()}
