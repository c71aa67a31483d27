"""A chat's prompt, and what that prompt means for the answer. Every interface and protocol goes through it."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Any

from headlong.inputs.text.answers.description import MARKER, NAME, SLOT, CallFormat, trigger
from headlong.inputs.text.answers.grammar import AnswerGrammar
from headlong.inputs.text.answers.messages import as_openai_message
from headlong.inputs.text.answers.parser import Parser
from headlong.inputs.text.attachments import MediaReader
from headlong.inputs.text.chat_prompt import ChatOptions, ChatPrompt, count_common
from headlong.inputs.text.constraints import find_constraint
from headlong.inputs.text.history import shorten_id
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.requests import GRAMMAR_FIELDS, AdapterSource, Markup, Request, SamplingParams


class Conversation(ChatPrompt):
    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: object,
        options: ChatOptions,
        limit: int | None = None,
        images: MediaReader | None = None,
    ) -> None:
        """`limit` is the most tokens that the model takes."""
        super().__init__(tokenizer.chat_template, messages, options, images.placeholders if images else {})
        self.tokenizer = tokenizer
        self._limit = limit
        self.media, self.expanded_text = None, self.text
        """The `multi_modal_data`, and the text with all of its tokens in the place of each placeholder."""
        if images and self.attached:
            self.media = images.read(self.attached, options.mm_processor_kwargs, "messages")
            self.expanded_text = images.expand_text(self.text, self.media)

    @functools.cached_property
    def tokens(self) -> list[int]:
        """The template writes every special token that the model expects, BOS included."""
        return self.tokenizer.encode(self.expanded_text, add_special_tokens=False, field="messages", limit=self._limit)

    def count_shared_tokens(self, prompt: Sequence[int]) -> int:
        """How many leading tokens of `prompt` hold only the system prompt and the tools, and no user's text."""
        try:
            shared = self.tokenizer.encode(self.shared_text(), add_special_tokens=False, limit=self._limit)
        except ContextLengthError:  # then truncation has cut off its start
            return 0
        return count_common(shared, prompt)

    def request(self, params: SamplingParams, lora: AdapterSource | None = None) -> Request:
        return self.apply(Request(self.tokens, params, lora=lora))

    def apply(self, request: Request) -> Request:
        """Gives a request this chat's images, grammar, answer prefix and markup. Its prompt is left as it is."""
        params = request.params
        if (grammar := self.grammar(find_constraint(params))) is not None:
            fields: dict[str, Any] = dict.fromkeys((*GRAMMAR_FIELDS, "structured_outputs")) | {"grammar": grammar}
            params = dataclasses.replace(params, **fields)
        if params.thinking_token_budget is None and self.effort_budget is not None:
            params = dataclasses.replace(params, thinking_token_budget=self.effort_budget)
        markers = self.tokenizer.find_added("\0".join(self.style.described.texts(calls=bool(self.tools.functions))))
        if self.style.response_template or not self.tokenizer.special_ids.isdisjoint(markers.values()):
            params = dataclasses.replace(params, skip_special_tokens=False)  # or the parser would not see them
        return dataclasses.replace(
            request, params=params, answer_prefix=self.answer_prefix, markup=self.markup, multi_modal_data=self.media
        )

    @property
    def markup(self) -> list[Markup]:
        described, written, markup = self.style.described, self.opening.begun, []
        if self.thinking or not self.opening.answering:
            opener, closer = (marker.strip() for marker in described.thought)
            opener = opener.removeprefix(written).lstrip()
            markup.append(Markup(opener, closer, leading=True, opened=self.thinking, ending=closer))
            if described.thinks and not self.thinking:  # a model with nothing to think may write only the closer
                markup.append(Markup(closer[:-1], closer[-1], leading=True))
        # Framing has nothing inside it, so its last character stands for a closer.
        framing = [text.strip() for text in (*described.openers, described.closer, described.epilogue)]
        spans = {text[:-1]: text[-1] for text in framing if len(text) > 1}
        leading = False
        if calls := self._calls:
            leading, closer = calls.is_leading, _closing_marker(calls)
            starts = {} if leading and self.answer_prefix and not self._open_call else self._call_starts(calls)
            spans = dict.fromkeys(starts, closer) | spans
        for opener, closer in spans.items():
            markup.append(Markup(opener, closer, leading, opened=bool(self._open_call.lstrip().startswith(opener))))
            if written and opener.startswith(written) and (rest := opener.removeprefix(written).lstrip()):
                markup.append(Markup(rest, closer, leading=True))
        return markup

    def new_parser(self) -> Parser:
        """A parser for the output. A tool call that the last message began is reported whole."""
        opening = self.opening._replace(begun=self._open_call) if self._open_call else self.opening
        return self.style.new_parser(self.tools.functions, opening, self.text)

    def new_call_id(self) -> str:
        call_id = f"call_{secrets.token_hex(12)}"
        return shorten_id(call_id) if self.style.habits.ids == "short" else call_id

    def read_message(self, text: str) -> dict[str, Any]:
        """A whole output as the message that the server would send."""
        return as_openai_message(self.new_parser().push(text, last=True), self.new_call_id)

    def grammar(self, asked: tuple[str, Any] | None = None) -> str | None:
        """The grammar of the whole output, or None if what is `asked` will do as it is.

        `asked` is one of `GRAMMAR_FIELDS` and its value. It holds for the content, and leaves the model free to think
        first or to call a tool.
        """
        tools, described = self.tools, self.style.described
        is_bare = not (tools.functions or self.thinking or self.may_think or described.openers)
        if not tools.need_grammar and (not asked or is_bare):
            return None
        if tools.functions and not self._calls:
            raise RequestError("tools", f"cannot be forced or held to a schema: {self.style.problem}")
        short_ids = self.style.habits.ids == "short"
        grammar = AnswerGrammar(self.tokenizer, described, tools, self.answer_prefix, short_ids=short_ids)
        return grammar.write(self.opening, asked, may_think=self.may_think)

    @property
    def _calls(self) -> CallFormat | None:
        return self.style.described.calls if self.tools.functions else None

    def _call_starts(self, calls: CallFormat) -> list[str]:
        """The texts by which a call is told from content."""
        described = self.style.described
        triggers = [trigger(head) for head in calls.heads]
        opens_content = any(opener.lstrip().startswith(triggers[0]) for opener in described.openers)
        if not (described.header or calls.is_leading or opens_content):
            return triggers
        starts = [SLOT.split(head)[0].strip().removesuffix(' "') for head in calls.heads]
        is_ambiguous = len(starts[0]) < 2 or any(opener.startswith(starts[0]) for opener in described.openers)
        if is_ambiguous:  # only the name tells
            return [calls.heads[0].partition(NAME)[0].lstrip() + name for name in self.tools.functions]
        return starts

    @functools.cached_property
    def _open_call(self) -> str:
        """The end of the answer's prefix, from the start of a tool call that it leaves unfinished."""
        calls, prefix = self._calls, self.answer_prefix
        if not (calls and prefix):
            return ""
        if calls.is_leading:
            return prefix if prefix.lstrip().startswith(tuple(self._call_starts(calls))) else ""
        _, opener, call = prefix.rpartition(trigger(calls.heads[0]))
        closer = _closing_marker(calls)
        return opener + call if opener and not (closer and closer in call) else ""


def _closing_marker(calls: CallFormat) -> str:
    """What ends the markup that a call's trigger began. Empty if only the end of the output does."""
    marker = next(reversed(MARKER.findall(SLOT.split(calls.tail + calls.closer)[-1])), "")
    frames = calls.pairs.frames if calls.pairs else ()
    inside = [calls.heads[0], *(frame.before + frame.after for frame in frames)]
    if any(trigger(head) != trigger(calls.heads[0]) for head in calls.next_heads[:1]):  # a later call opens nothing
        inside += [calls.tail]
    return "" if any(marker in text for text in inside) else marker
