"""What produced some scores, and whether two sets of them come from one model."""

from dataclasses import dataclass, field
from typing import Any

from llmcal.record.prompts import PromptFormat


@dataclass(frozen=True)
class Provenance:
    """What produced a task's scores. Whatever is unknown is None."""

    model: str | None = None
    revision: str | None = None
    weights: str | None = None  # checksum of the weights as loaded
    dtype: str | None = None
    prompt: PromptFormat | None = None
    raw: bool = False  # log-probabilities over the whole vocabulary, not bare logits
    top_only: bool = False  # the two columns are (the answer given, any other)
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Provenance":
        prompt = content.get("prompt")
        return cls(**{**content, "prompt": PromptFormat(**prompt) if prompt else None})

    def same_model(self, other: "Provenance") -> bool:
        if self.weights and other.weights and self.dtype == other.dtype:
            return self.weights == other.weights
        revisions = {self.revision, other.revision} - {None}
        return self.model == other.model and len(revisions) < 2

    def model_label(self) -> str:
        version = self.revision or self.weights
        return (self.model or "an unnamed model") + (f" ({version[:8]})" if version else "")
