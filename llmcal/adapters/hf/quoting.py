"""Keep special tokens in users' text from being read as special."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from llmcal.errors import LlmcalError
from llmcal.record.request import Request

# Put inside a special token, it hides that from the tokenizer, which takes it out again before it splits.
MARK = "\ue000"


class QuotingTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        template = str(tokenizer.chat_template or "")
        self.special = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1
            and (token.special or (token.content[0] in "<[" and token.content in template))
        }
        longest_first = sorted(self.special, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def quoted(self, text: str, kept: str = "") -> str:
        """Marks each special token in the text, but for those that `kept` holds too."""
        return self._pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + MARK + m[0][1:], text)

    def quoted_request(self, request: Request) -> Request:
        """Special tokens that the task's own templates write stay special, outside the user's words."""
        texts = [request.preamble, *request.contexts, *request.continuations, *sum(request.shots, ())]
        if not any(map(self._pattern.search, set(texts))):
            return request
        words = [request.bare.question, *request.bare.options, *request.bare.context.values()]

        def quoted(text: str) -> str:
            for part in filter(self._pattern.search, words):
                text = text.replace(part, self.quoted(part))
            return self.quoted(text, kept=request.markup)

        return replace(
            request,
            preamble=quoted(request.preamble),
            contexts=tuple(map(quoted, request.contexts)),
            continuations=tuple(map(quoted, request.continuations)),
            shots=tuple((quoted(ask), quoted(reply)) for ask, reply in request.shots),
        )

    def ids(self, texts: list[str]) -> list[list[int]]:
        if not any(MARK in text for text in texts):
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._unmarking.encode_batch(texts, add_special_tokens=False)]

    @cached_property
    def _unmarking(self) -> Tokenizer:
        """A copy that finds special tokens first, and takes the marks out after that."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise LlmcalError("it holds a special token, which this model's tokenizer cannot keep as text")
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        spec["normalizer"] = {
            "type": "Sequence",
            "normalizers": [unmark, *filter(None, [spec["normalizer"]])],
        }
        spec["truncation"] = spec["padding"] = None
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self.special
        if spec["model"]["type"] == "Unigram":  # which has the special tokens among its own pieces
            pieces = spec["model"]["vocab"]
            spec["model"]["vocab"] = [
                [piece, -1e6 if piece in self.special else score] for piece, score in pieces
            ]
        return Tokenizer.from_str(json.dumps(spec))
