"""Encoder-decoder models: each question is encoded once, whatever its number of options."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from llmcal.adapters.hf.job import Job, Row, question_row
from llmcal.adapters.hf.local import LocalAdapter
from llmcal.adapters.hf.patches import linears, wrapped


class Seq2SeqAdapter(LocalAdapter):
    def run(self, job: Job) -> None:
        if job.states_only or not self.share_prefixes:
            for batch in self.passes.batches(job.rows()):
                ids, mask = self.passes.padded([row.context for row in batch])
                with self.passes.watching(job, [question_row([row]) for row in batch]):
                    self._decode(job, batch, input_ids=ids, attention_mask=mask)
            return
        by_context = defaultdict(list)
        for row in job.rows():
            by_context[tuple(row.context)].append(row)
        for asked in self.passes.batches([question_row(rows) for rows in by_context.values()]):
            ids, mask = self.passes.padded([row.context for row in asked])
            with self.passes.watching(job, asked):
                states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            # Here a row's context is only the number of its question in the batch.
            options = [
                Row([number], row.forced, row.pairs)
                for number, question in enumerate(asked)
                for row in by_context[tuple(question.context)]
            ]
            for batch in self.passes.batches(options):
                self._decode_shared(job, batch, states, mask)

    def _decode_shared(self, job: Job, batch: Sequence[Row], states: Tensor, mask: Tensor) -> None:
        owners = torch.tensor([row.context[0] for row in batch])
        used, copies = owners.unique(return_inverse=True)
        repeated = states[owners]  # (rows, L, d)

        def project_once(original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            # Cross-attention's keys and values are the same for every option of a question.
            return original(states[used])[copies] if x is repeated else original(x)

        with ExitStack() as stack:
            for layer in linears(self.model.get_decoder()) if len(used) < len(batch) else ():
                stack.enter_context(wrapped(layer, project_once))
            encoded = BaseModelOutput(last_hidden_state=repeated)
            self._decode(job, batch, encoder_outputs=encoded, attention_mask=mask[owners])

    def _decode(self, job: Job, batch: Sequence[Row], **prompts: Any) -> None:
        ids, mask = self.passes.padded([[self._start_token, *row.forced] for row in batch])
        self.passes.read(job, batch, mask, decoder_input_ids=ids, use_cache=False, **prompts)

    @property
    def _start_token(self) -> int:
        for source in (self.model.config, self.model.generation_config):
            if (token := getattr(source, "decoder_start_token_id", None)) is not None:
                return token
        return self.model.generation_config.bos_token_id
