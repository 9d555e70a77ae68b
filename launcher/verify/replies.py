"""An engine's reply to a check, streamed or not, as one value. Pure."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.storage import Json

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_THOUGHTS = re.compile(r"\s*(<think>|\[THINK\]|<\|channel\|>)")


@dataclass
class Reply:
    status: int
    raw: str
    document: Json = field(default_factory=dict)  # A stream has none.
    text: str = ""
    reasoning: str = ""
    tool: str = ""
    arguments: str = ""
    finish: str = ""
    ids: list[int] = field(default_factory=list)
    is_error: bool = False

    @classmethod
    def parse(cls, status: int, raw: str) -> "Reply":
        reply = cls(status, raw, is_error=status != 200)
        events = re.findall(r"^data: ?(\{.*)", raw, re.MULTILINE) if raw.lstrip().startswith(("data:", ":")) else None
        with suppress(*_MALFORMED):
            for event in events or ():
                reply._add(json.loads(event))
            if events is None:
                reply.document = dict(json.loads(raw))
                reply._add(reply.document)
        return reply

    def _add(self, document: Json) -> None:
        self.is_error |= bool(document.get("error")) or document.get("object") == "error"
        for choice in document.get("choices", ())[:1]:
            message = choice.get("message") or choice.get("delta") or {}
            self.text += choice.get("text") or message.get("content") or ""
            self.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
            self.finish = choice.get("finish_reason") or self.finish
            self.ids += choice.get("token_ids") or ()
            for call in message.get("tool_calls") or ():
                self.tool = self.tool or call["function"].get("name") or ""
                self.arguments += call["function"].get("arguments") or ""

    @property
    def is_cut(self) -> bool:
        return self.finish == "length"

    @property
    def is_still_thinking(self) -> bool:
        return self.is_cut and bool(self.reasoning or _THOUGHTS.match(self.text))

    @property
    def said(self) -> str:
        """Return what the model has said, or the whole reply where that is no generated text."""
        if self.is_error or not (self.finish or self.text or self.tool):
            return self.raw
        return self.text + (f"{self.tool}({self.arguments})" if self.tool else "")

    def in_words(self) -> str:
        if self.is_error:
            found = re.search(r'"message": ?"((?:[^"\\]|\\.)+)', self.raw)
            return f"error {self.status}: {' '.join((found[1] if found else self.raw).split())}"
        return json.dumps(self.said or self.reasoning, ensure_ascii=False)
