"""A chat's prompt, and what that prompt means for the answer. Every interface and protocol goes through it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from headlong.inputs.text.answer import AnswerParser
from headlong.inputs.text.answer_grammar import AnswerGrammar
from headlong.inputs.text.chat_prompt import ChatOptions, ChatPrompt, count_common
from headlong.inputs.text.tokenizer import Tokenizer
from headlong.inputs.text.tool_styles import END_THINK, THINK
from headlong.types.errors import ContextLengthError, RequestError
from headlong.types.requests import GRAMMAR_FIELDS, AdapterSource, Markup, Request, SamplingParams

_BARE_CALLS = ('{"name":', '{"type": "function"')  # how Llama's calls begin, as they have no marker


class Conversation(ChatPrompt):
    def __init__(self, tokenizer: Tokenizer, messages: object, options: ChatOptions, limit: int | None = None) -> None:
        """`limit` is the most tokens that the model takes."""
        super().__init__(tokenizer.chat_template, messages, options)
        self.tokenizer = tokenizer
        self._limit = limit

    @functools.cached_property
    def tokens(self) -> list[int]:
        """The template writes every special token that the model expects, BOS included."""
        return self.tokenizer.encode(self.text, add_special_tokens=False, field="messages", limit=self._limit)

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
        """Gives a request this chat's grammar, answer prefix and markup. Its prompt is left as it is."""
        params = request.params
        asked = [(field, value) for field in GRAMMAR_FIELDS if (value := getattr(params, field)) is not None]
        if len(asked) > 1:
            raise RequestError(asked[1][0], f"cannot be combined with {asked[0][0]}")
        if (grammar := self.grammar(*asked)) is not None:
            fields: dict[str, Any] = dict.fromkeys(GRAMMAR_FIELDS) | {"grammar": grammar}
            params = dataclasses.replace(params, **fields)
        if params.thinking_token_budget is None and self.effort_budget is not None:
            params = dataclasses.replace(params, thinking_token_budget=self.effort_budget)
        markers = self.style.markers if self.tools.functions else []
        if any(self.tokenizer.added_ids.get(marker) in self.tokenizer.special_ids for marker in markers):
            params = dataclasses.replace(params, skip_special_tokens=False)  # or the parser would not see them
        return dataclasses.replace(request, params=params, answer_prefix=self.answer_prefix, markup=self.markup)

    @property
    def markup(self) -> list[Markup]:
        markup = []
        if self.thinking or not self.answer_prefix:
            markup.append(Markup(THINK, END_THINK, leading=True, opened=self.thinking, ending=END_THINK))
        if self.tools.functions and self.style.opener:
            markup.append(Markup(self.style.opener, self.style.closer, opened=bool(self._open_call)))
        elif self.tools.functions and (self._open_call or not self.answer_prefix):
            markup += [Markup(start, "", leading=True, opened=bool(self._open_call)) for start in _BARE_CALLS]
        return markup

    def new_parser(self) -> AnswerParser:
        """A parser for the output. A tool call that the last message began is reported whole."""
        return AnswerParser(
            self.style,
            self.tools.functions,
            thinking=self.thinking,
            answering=bool(self.answer_prefix),
            begun=self._open_call,
        )

    def grammar(self, asked: tuple[str, Any] | None = None) -> str | None:
        """The grammar of the whole output, or None if what is `asked` will do as it is.

        `asked` is one of `GRAMMAR_FIELDS` and its value. It holds for the content, and leaves the model free to think
        first or to call a tool.
        """
        tools = self.tools
        if not tools.need_grammar and not (asked and (tools.functions or self.thinking or self.may_think)):
            return None
        grammar, answers = AnswerGrammar(self.tokenizer, self.answer_prefix), []
        if asked and not tools.required:
            if tools.functions and not self.style.opener:
                raise RequestError(
                    asked[0], "cannot be combined with optional tools, as this model's calls are bare JSON"
                )
            answers.append(grammar.constrained(*asked))
        if functions := list(tools.functions.values()):
            prose = not (asked or tools.required)
            calls = grammar.calls(self.style, functions, several=tools.several, prose=prose)
            answers.append(f"{grammar.preamble(self.style)} {calls}" if tools.required else calls)
        return grammar.finish(answers, thinking=self.thinking, may_think=self.may_think)

    @property
    def _open_call(self) -> str:
        """The end of the answer's prefix, from the start of a tool call that it leaves unfinished."""
        if not self.tools.functions:
            return ""
        prefix, style = self.answer_prefix, self.style
        if not style.opener:
            return prefix if prefix.lstrip().startswith(_BARE_CALLS) else ""
        _, opener, call = prefix.rpartition(style.opener)
        return opener + call if opener and not (style.closer and style.closer in call) else ""
