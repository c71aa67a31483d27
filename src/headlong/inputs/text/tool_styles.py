"""The ways in which models write tool calls."""

import hashlib
import re
import secrets
from dataclasses import dataclass

MISTRAL_ID, MISTRAL_ARGUMENTS = "[CALL_ID]", "[ARGS]"
LLAMA_TAG = "<|python_tag|>"


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    opener: str
    """The marker that opens a call. Without one, calls can only begin the answer."""
    closer: str = ""
    arguments_key: str | None = "arguments"
    """A call is a JSON object with this key and `name`. None means the bare name, then `[ARGS]`."""
    listed: bool = False
    """One opener is followed by a JSON list of all the calls."""
    short_ids: bool = False
    """The template insists on ids of nine letters and digits."""

    @property
    def markers(self) -> list[str]:
        """What the parser must be able to see in the text."""
        inner = [] if self.arguments_key else [MISTRAL_ID, MISTRAL_ARGUMENTS]
        return [marker for marker in (self.opener, self.closer, *inner) if marker]

    def new_id(self) -> str:
        return self.fit_id(f"call_{secrets.token_hex(12)}")

    def fit_id(self, call_id: str) -> str:
        if not self.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


HERMES = ToolStyle(opener="<tool_call>", closer="</tool_call>")
LLAMA = ToolStyle(opener="", arguments_key="parameters")
MISTRAL_LIST = ToolStyle(opener="[TOOL_CALLS]", listed=True, short_ids=True)
MISTRAL = ToolStyle(opener="[TOOL_CALLS]", arguments_key=None, short_ids=True)


def detect_style(template: str) -> ToolStyle | None:
    """None if a chat template knows no tools, or has a style of its own."""
    if "tools" not in template or "tool_calls" not in template:
        return None
    if MISTRAL.opener in template:
        return MISTRAL if MISTRAL_ARGUMENTS in template else MISTRAL_LIST
    if HERMES.opener in template:  # Qwen3-Coder and GLM put XML between the same tags
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA if "ipython" in template and '"parameters"' in template else None
