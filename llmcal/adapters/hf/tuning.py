"""Put a PEFT adapter on its base model, with every one of its weights."""

import warnings
from typing import Any

import peft
import torch

from llmcal.adapters.hf.checkpoints import Checkpoint
from llmcal.errors import LlmcalError, first_few

HEADS = ("score.weight", "classifier.weight", "out_proj.weight")


class Tuning:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        weights = peft.load_peft_weights(checkpoint.name, device="cpu", revision=checkpoint.revision)
        self.shapes = {key: tuple(value.shape) for key, value in weights.items()}

    @property
    def is_multimodal(self) -> bool:
        """The class with a vision tower names its text layers otherwise than the causal class does."""
        return any(".language_model." in key for key in self.shapes)

    def head_settings(self, config: Any) -> dict[str, Any]:
        """For loading the base model with a classification head of the adapter's size."""
        if not self.checkpoint.tunes_a_classifier:
            return {}
        sizes = self._rows_of(*HEADS)
        if sizes and min(sizes) != config.num_labels:
            return {"num_labels": min(sizes)}
        return {"id2label": config.id2label, "pad_token_id": config.pad_token_id}

    def supplies(self, key: str) -> bool:
        return any(name.endswith(f".{key}") for name in self.shapes)

    def applied_to(self, model: Any, vocabulary: int) -> Any:
        name, revision = self.checkpoint.name, self.checkpoint.revision
        self._resize(model, vocabulary)
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        config.inference_mode = True
        with warnings.catch_warnings():  # what it would warn of is an error here
            warnings.simplefilter("ignore", UserWarning)
            tuned = peft.get_peft_model(model, config)
            result = tuned.load_adapter(name, "default", revision=revision)
        if stray := [*result.missing_keys, *result.unexpected_keys]:
            raise LlmcalError(
                f"{name} does not match its base model, so a part of the tuning would be dropped: "
                f"{first_few(stray, 3)}"
            )
        return tuned.eval()

    def _rows_of(self, *endings: str) -> list[int]:
        return [shape[0] for key, shape in self.shapes.items() if key.endswith(endings)]

    def _resize(self, model: Any, vocabulary: int) -> None:
        """Tuning may have added tokens."""
        embeddings = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embeddings)
        saved = self._rows_of(f"{path}.weight", f"{path}.base_layer.weight")
        size = saved[0] if saved else embeddings.num_embeddings
        # With trainable_token_indices PEFT saves only the new rows, so the tokenizer gives the size.
        if not saved and (self.checkpoint.adapter or {}).get("trainable_token_indices"):
            size = max(vocabulary, size)
        if size != embeddings.num_embeddings:
            with torch.random.fork_rng():  # the same new rows on every load, so that its checksum holds
                torch.manual_seed(0)
                model.resize_token_embeddings(size, mean_resizing=False)
