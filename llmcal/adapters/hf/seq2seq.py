"""Encoder-decoder models: each question is encoded once, whatever its number of options."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from llmcal.adapters.hf.local import LocalAdapter, Pair, Row, distinct_rows
from llmcal.adapters.hf.patches import linears, wrapped


class Seq2SeqAdapter(LocalAdapter):
    def score_pairs(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> np.ndarray:
        totals = np.zeros((len(pairs), len(temperatures)))
        rows = distinct_rows(pairs)
        if not self.share_prefixes:
            for batch in self.batches(rows):
                ids, mask = self.padded([row.context for row in batch])
                self._decode(batch, pairs, temperatures, totals, input_ids=ids, attention_mask=mask)
            return totals
        by_context = defaultdict(list)
        for row in rows:
            by_context[tuple(row.context)].append(row)
        for questions in self.batches([Row(list(context), [], []) for context in by_context]):
            ids, mask = self.padded([question.context for question in questions])
            states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            # Here a row's context is only the number of its question in the batch.
            options = [
                Row([number], row.forced, row.pairs)
                for number, question in enumerate(questions)
                for row in by_context[tuple(question.context)]
            ]
            for batch in self.batches(options):
                self._decode_shared(batch, pairs, temperatures, totals, states, mask)
        return totals

    def _decode_shared(
        self,
        batch: Sequence[Row],
        pairs: Sequence[Pair],
        temperatures: Sequence[float],
        totals: np.ndarray,
        states: Tensor,
        mask: Tensor,
    ) -> None:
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
            self._decode(
                batch, pairs, temperatures, totals, encoder_outputs=encoded, attention_mask=mask[owners]
            )

    def _decode(
        self,
        batch: Sequence[Row],
        pairs: Sequence[Pair],
        temperatures: Sequence[float],
        totals: np.ndarray,
        **inputs: Any,
    ) -> None:
        ids, mask = self.padded([[self.start_token, *row.forced] for row in batch])
        padding = (mask == 0).sum(dim=1).tolist()
        self.read_batch(batch, padding, pairs, temperatures, totals, decoder_input_ids=ids, **inputs)

    @property
    def start_token(self) -> int:
        sources = self.model.config, self.model.generation_config
        tokens = [getattr(source, "decoder_start_token_id", None) for source in sources]
        return next(
            token for token in [*tokens, self.model.generation_config.bos_token_id] if token is not None
        )
