"""From a forward pass to the log-probabilities of chosen tokens."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.hf.patches import wrapped

CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**19, 2**26  # of one softmax; the first stays in a CPU's cache
SMALLEST_EXPONENT = -80.0  # below this exp() is denormal: slow, and too small to count


def logits_at(model: nn.Module, rows: Sequence[int], columns: Sequence[int], **inputs: Any) -> Tensor:
    """Run the model, and compute logits (m, V) only at the m places (rows[i], columns[i]).

    The model still calls its own output layer, so its soft cap or logit scale applies. Columns count
    back from the end (-1 is the last token), because prompt tuning adds tokens at the start.
    """
    selected = False
    where = torch.tensor(rows, dtype=torch.long), torch.tensor(columns, dtype=torch.long)

    def select(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        nonlocal selected
        selected = hidden.ndim == 3
        return forward(hidden[where][None] if selected else hidden)

    head = model.get_output_embeddings()
    with wrapped(head, select) if head is not None else nullcontext():
        logits = model(**inputs).logits
    return (logits[0] if selected else logits[where]).float()


def token_logprobs(
    logits: Tensor, rows: Sequence[int], tokens: Sequence[int], temperatures: Sequence[float]
) -> np.ndarray:
    """(reads, G): log P(tokens[i]) under softmax(logits[rows[i]] / temperature). 0 is greedy."""
    index, wanted = (torch.tensor(x, dtype=torch.long, device=logits.device) for x in (rows, tokens))
    top = logits.amax(dim=1, keepdim=True)
    gaps = logits[index, wanted] - top[index, 0]
    step = max(1, (CPU_ELEMENTS if logits.is_cpu else ACCELERATOR_ELEMENTS) // logits.shape[1])
    columns = []
    for temperature in temperatures:
        if temperature == 0:
            columns.append((logits.argmax(dim=1)[index] == wanted).float().log())
            continue
        totals = [
            (part - peak).div_(temperature).clamp_(min=SMALLEST_EXPONENT).exp_().sum(dim=1)
            for part, peak in zip(logits.split(step), top.split(step), strict=True)
        ]
        columns.append(gaps / temperature - torch.cat(totals).log()[index])
    return torch.stack(columns, dim=1).cpu().numpy().astype(float)
