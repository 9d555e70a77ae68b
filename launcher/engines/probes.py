"""For each kind of model, the smallest request that makes it compute; and what its answer says of it. Pure."""

import io
import wave
from dataclasses import dataclass, field
from typing import Any

SAMPLE_PROMPT, SAMPLE_TOKENS = "Count on: one, two, three,", 8
_VARIED = 4  # No near tie turns a sample with this many distinct tokens into one token throughout.


@dataclass(frozen=True)
class Probe:
    """A request that makes one kind of model compute."""

    path: str
    result: str  # This key of the answer holds what the model computed.
    body: dict[str, Any] = field(default_factory=dict)
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    """What a probe got back. A sound one is stored, to compare later ones with."""

    text: str = ""
    tokens: int = 0
    ids: tuple[int, ...] = ()  # Not every engine tells the ids.
    has_nan: bool = False

    @property
    def is_suspect(self) -> bool:
        """NaN logits make the sampler choose token 0, which is `!` in most vocabularies."""
        return self.has_nan or self.ids[-1:] == (0,) or self.text.rstrip().endswith("!")

    @property
    def is_varied(self) -> bool:
        return len(set(self.ids or self.text.split())) >= _VARIED


def _silence() -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    return file.getvalue()


_ONE_TOKEN = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
TEXT = Probe("/v1/completions", "choices", {"prompt": "One, two,", **_ONE_TOKEN})
EMBEDDING = Probe("/v1/embeddings", "embedding", {"input": "Hello"})
RERANK = Probe("/v1/rerank", "(?:relevance_)?score", {"query": "Hello", "documents": ["Hello"]})
HEALTH = Probe("/health", "")  # This is for a kind of model that we do not know.
# Tried in this order.
KINDS = (
    TEXT,
    EMBEDDING,
    RERANK,
    Probe("/classify", "probs", {"input": "Hello"}),
    Probe("/pooling", "data", {"input": "Hello"}),
    Probe("/v1/audio/transcriptions", "text", {"max_completion_tokens": 1}, {"file": ("silence.wav", _silence())}),
    Probe(TEXT.path, TEXT.result, {"prompt": [1, 2], **_ONE_TOKEN}),  # An engine without a tokenizer takes only ids.
)
