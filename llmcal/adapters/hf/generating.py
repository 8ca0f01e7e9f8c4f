"""Have a local model write, through transformers' `generate`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, ParamSpec

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from llmcal.adapters.contract import Failed, Writing, Written, before_stop, logprob_before_stop
from llmcal.adapters.hf.passes import (
    MODEL_ERRORS,
    Inputs,
    Passes,
    input_names,
    needs_whole_prompts,
    without_peft,
)
from llmcal.adapters.hf.patches import evaluating, replaced, scoring_mode, takes_the_usual_cache, wrapped
from llmcal.adapters.hf.prompting import Encoded, Encoder, Ids
from llmcal.errors import LlmcalError, first_line

P = ParamSpec("P")
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
STOP_WITHIN = 16  # tokens; no stop is longer
STRAGGLERS = 0.25  # when no more than this share of a batch is still writing, it goes on without the rest


@dataclass
class Draft:
    """One reply while it is being written."""

    index: int  # of its writing
    writing: Writing
    prompt: Encoded
    stops: tuple[str, ...]
    limit: int  # tokens
    tokens: Ids = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt.contexts[0]) + len(self.tokens)

    @property
    def is_done(self) -> bool:
        return self.ended or len(self.tokens) >= self.limit

    @property
    def shares_prompt(self) -> bool:
        """Samples, and choices among options, go in a batch whose rows all have one prompt."""
        return bool(self.writing.sampling_temperature or self.prompt.continuations)


class Generator:
    def __init__(self, model: Any, encoder: Encoder, passes: Passes) -> None:
        self.model, self.encoder, self.passes, self.tokenizer = model, encoder, passes, encoder.tokenizer
        ends = getattr(model.generation_config, "eos_token_id", None)
        self._ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}
        self._last_pass: dict[tuple[int, ...], Any] = {}  # the model's output, by one prompt's tokens

    def write(self, writings: Sequence[Writing]) -> Iterator[tuple[int, Written | Failed]]:
        """Greedy replies of one length limit are written together, and so are the samples of one prompt."""
        groups: dict[Any, list[Draft]] = defaultdict(list)
        prepared: dict[Any, Draft | Failed] = {}
        for index, writing in enumerate(writings):
            key = writing.request.digest(), writing.request.thought, writing.is_thought, writing.max_tokens
            if key not in prepared:
                prepared[key] = self._draft(writing)
            if isinstance(draft := prepared[key], Failed):
                yield index, draft
                continue
            draft = replace(draft, index=index, writing=writing)
            sampling = key, writing.sampling_temperature, writing.top_k, writing.top_p
            groups[sampling if draft.shares_prompt else draft.limit].append(draft)
        for group in groups.values():
            try:
                with scoring_mode(self.model):
                    written = self.passes.within_memory(self._write_group, group, not group[0].shares_prompt)
            except MODEL_ERRORS as error:
                raise LlmcalError(f"{self.passes.name} fails when it writes: {first_line(error)}") from error
            yield from zip((draft.index for draft in group), written, strict=True)

    def _write_group(self, group: list[Draft]) -> list[Written]:
        drafts = [replace(draft, tokens=[], logprobs=[]) for draft in group]  # a retry starts afresh
        with torch.random.fork_rng():
            torch.manual_seed(drafts[0].writing.seed)
            if not drafts[0].shares_prompt:
                self._greedy(drafts)
            elif drafts[0].limit == 1:
                self._sample_one_token(drafts)
            else:
                self._sample(drafts)
        return [self._written(draft) for draft in drafts]

    def _draft(self, writing: Writing) -> Draft | Failed:
        frame = self.encoder.frame(writing.request, writing.is_thought)
        if writing.request.continuations and not writing.is_thought:
            (prompt,) = self.encoder.encode([writing.request])
            if isinstance(prompt, Failed):
                return prompt
            return Draft(0, writing, prompt, (), max(map(len, prompt.continuations)))
        # A small window keeps at least half of its room for the prompt.
        limit = min(writing.max_tokens, self.encoder.max_length // 2)
        prompt = self.encoder.prompt(frame, limit + (STOP_WITHIN if writing.is_thought else 0))
        stops = frame.thought_stops if writing.is_thought else writing.stops
        return prompt if isinstance(prompt, Failed) else Draft(0, writing, prompt, stops, limit)

    def _greedy(self, drafts: list[Draft]) -> None:
        # Padding before a prompt is harmless only where the model can be told each token's position.
        takes_positions = "position_ids" in input_names(self.model)
        can_pad = self.encoder.seq2seq or (takes_positions and not needs_whole_prompts(self.model))
        waiting = drafts
        while waiting := [draft for draft in waiting if not draft.is_done]:
            waiting.sort(key=lambda draft: draft.length)
            longest = waiting[-1].length
            final_length = longest + waiting[0].limit
            size = max(1, min(2 * self.passes.tokens // longest, self._most_rows(final_length)))
            together = can_pad and final_length <= self.passes.alone_above
            alike = waiting if together else [draft for draft in waiting if draft.length == longest]
            for first in range(0, len(alike), size):
                self._generate(alike[first : first + size], {}, regroup=not self.encoder.seq2seq)

    def _sample(self, drafts: list[Draft]) -> None:
        """These drafts all have the same prompt, which is computed once."""
        prompt = drafts[0].prompt.contexts[0]
        size = self._most_rows(len(prompt) + drafts[0].limit)
        state, argument = None, self.passes.cache_argument
        if argument and len(prompt) > 1 and not (self.encoder.seq2seq or needs_whole_prompts(self.model)):
            state = DynamicCache(config=self.passes.config)
            self.passes.extend(state, [prompt[:-1]])
        for start in range(0, len(drafts), size):
            batch = drafts[start : start + size]
            cache = {} if state is None else {str(argument): self.passes.copied(state, [0] * len(batch))}
            self._generate(batch, cache)

    def _sample_one_token(self, drafts: list[Draft]) -> None:
        """`generate` draws the first sample, and the others are drawn from the same distribution."""
        first, prompt = drafts[0], tuple(drafts[0].prompt.contexts[0])

        def run_once(forward: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
            """A prompt's first logits are the same at every sampling temperature."""
            if prompt not in self._last_pass:
                self._last_pass = {prompt: forward(*args, **kwargs)}
            return self._last_pass[prompt]

        wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        with wrapped(without_peft(self.model), run_once):
            output = self._generate([first], wanted)
        scores = output.scores[0][0]  # (V,) after the sampling temperature, top_k and top_p
        drawn = torch.multinomial(scores.softmax(dim=0), len(drafts), replacement=True).tolist()
        tokens = drawn if first.writing.sampling_temperature else [int(scores.argmax())] * len(drafts)
        logprobs = output.logits[0][0].log_softmax(dim=0)[tokens].tolist()
        for draft, token, logprob in zip(drafts[1:], tokens, logprobs, strict=False):
            self._append(draft, token, logprob)

    def _generate(self, batch: list[Draft], options: Inputs, regroup: bool = False) -> Any:
        """Add to each draft's tokens. With `regroup`, a few that are left may still be unfinished."""
        writing = batch[0].writing
        sequences = [draft.prompt.contexts[0] + draft.tokens for draft in batch]
        # A causal model writes on from the end, so its padding goes before the prompt.
        inputs = self.passes.padded(sequences, "right" if self.encoder.seq2seq else "left")
        latest: list[Tensor] = []  # the log-probabilities (B, V) of the last step, if any draft wants them

        def note_logprobs(_: Tensor, logits: Tensor) -> Tensor:
            if any(draft.writing.wants_logprob for draft in batch):
                latest[:] = [logits.log_softmax(dim=-1)]
            return logits

        def take_tokens(written: Tensor, _scores: Any) -> Tensor:
            tokens = written[:, -1].tolist()
            logprobs = latest[0][range(len(batch)), tokens].tolist() if latest else [0.0] * len(batch)
            for draft, token, logprob in zip(batch, tokens, logprobs, strict=True):
                if not draft.is_done:
                    self._append(draft, token, logprob)
            done = [draft.is_done for draft in batch]
            few_left = regroup and len(batch) >= 8 and done.count(False) <= STRAGGLERS * len(batch)
            return torch.tensor(done, device=written.device) | few_left

        if writing.sampling_temperature:
            options["temperature"] = writing.sampling_temperature
            options |= {"top_k": writing.top_k or 0, "top_p": writing.top_p or 1.0}
        with _neutral(self.model):
            return self.model.generate(
                **inputs,
                max_new_tokens=max(draft.limit - len(draft.tokens) for draft in batch),
                logits_processor=[note_logprobs],
                stopping_criteria=[take_tokens],
                do_sample=bool(writing.sampling_temperature),
                **options,
            )

    def _append(self, draft: Draft, token: int, logprob: float) -> None:
        # An option may end with the end of the turn, which is then one of its own tokens.
        if token not in self._ends or draft.prompt.continuations:
            draft.tokens.append(token)
            draft.logprobs.append(logprob)
        ending = self.tokenizer.decode(draft.tokens[-STOP_WITHIN:]) if draft.stops else ""
        draft.ended = token in self._ends or any(stop in ending for stop in draft.stops)

    def _written(self, draft: Draft) -> Written:
        tokens, prompt = draft.tokens, draft.prompt
        written = partial(Written, truncated=prompt.truncated, shots_dropped=prompt.shots_dropped)
        if options := draft.prompt.continuations:
            choice = next((position for position, ids in enumerate(options) if tokens[: len(ids)] == ids), -1)
            return written(self.tokenizer.decode(tokens), choice=choice)
        # Decoded alone, a first token may lose its leading space.
        anchor = [] if self.encoder.seq2seq else draft.prompt.contexts[0][-1:]
        decode = partial(self.tokenizer.decode, skip_special_tokens=not draft.writing.is_thought)
        skipped = len(decode(anchor))
        text = before_stop(decode(anchor + tokens)[skipped:], draft.stops)
        logprob = None
        if draft.writing.wants_logprob:
            # A character of several tokens belongs to the last of them, so that all of them count.
            so_far = [decode(anchor + tokens[:count]).rstrip("\ufffd") for count in range(len(tokens) + 1)]
            pieces = [now[len(before) :] for before, now in pairwise(so_far)]
            logprob = logprob_before_stop(list(zip(pieces, draft.logprobs, strict=True)), draft.stops)
        text = text.rstrip() if draft.writing.is_thought else text
        return written(text, cut=not draft.ended, logprob=logprob)

    def _most_rows(self, length: int) -> int:
        if not takes_the_usual_cache(self.model):  # RWKV's own state mixes up the rows of a batch
            return 1
        return min(self.passes.reads, self.passes.most_copies(length))


@contextmanager
def _neutral(model: Any) -> Iterator[None]:
    """Keep the model's own generation config, with its top_k or penalties, out of the samples."""
    tokens = {name: getattr(model.generation_config, name, None) for name in SPECIAL_TOKENS}
    tokens["pad_token_id"] = tokens["pad_token_id"] or 0
    with evaluating(model), ExitStack() as stack:  # `evaluating` also clears what the last batch left behind
        # A PEFT wrapper reads its base model's config until it has its own, so the wrapper goes first.
        for owner in (model, without_peft(model)):
            stack.enter_context(replaced(owner, "generation_config", GenerationConfig(**tokens)))
        yield
