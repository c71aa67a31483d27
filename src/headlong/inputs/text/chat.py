"""Chat templates. They are written for transformers, so they get the same Jinja dialect and variables here."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headlong.inputs.text.answers.probes import TEXT
from headlong.inputs.text.answers.response_template import ResponseTemplate, read_response_template
from headlong.inputs.text.answers.style import ChatStyle, learn_style
from headlong.inputs.text.attachments import IMAGE_PARTS, Attachments, join_parts
from headlong.inputs.text.tiktoken import KIMI_CLASS
from headlong.loader.files import NAMED_TEMPLATES, read_json
from headlong.types.errors import ModelError, OptionError, RequestError

Message: TypeAlias = dict[str, Any]

# Marks where a continued message ends. Its space shows whether the template trims.
_CUT = "\ue000cut here\ue000 "
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = (*IMAGE_PARTS, "input_audio", "audio_url", "video_url")
_SOME_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
}
# A variable may choose among formats if it has such a name, and a short value.
_SETTING, _MAX_SETTING = re.compile("tool|call|format|effort"), 32


class ChatTemplate:
    """A model's template. If it is missing or broken, only `render` fails, so plain completions still work."""

    def __init__(
        self, folder: Path | None, config: Mapping[str, Any], named_tokens: Mapping[str, str], given: str | None = None
    ) -> None:
        """A `given` template takes the place of the folder's."""
        self.replaced_by = functools.lru_cache(maxsize=8)(functools.partial(ChatTemplate, None, config, named_tokens))
        """The template of the same model that has this text instead."""
        self._defaults = {"tools": None, "documents": None, **named_tokens}
        self._sources: dict[str, str] = {}
        self._response_template: ResponseTemplate | None = None
        self._takes_system: dict[tuple[bool, bool], tuple[bool, bool]] = {}
        self._learn = functools.lru_cache(maxsize=32)(self._learn_style)
        self._why_missing = "the model has no chat template; send a plain prompt, or start with a chat_template"
        self._fault = ""
        self._sorts_tools = config.get("tokenizer_class") == KIMI_CLASS  # as that class does
        try:
            self._sources = {"default": given} if given is not None else _read_sources(folder, config) if folder else {}
        except ModelError as error:
            self._why_missing = str(error)
        try:
            if (spec := config.get("response_template")) is not None:
                self._response_template = read_response_template(spec)
        except ValueError as error:
            self._fault = str(error)

    def style(self, *, tools: bool, variables: Mapping[str, Any] | None = None) -> ChatStyle:
        """How the model writes its answers. Some templates have several formats, among which a variable chooses."""
        known = self.variables(tools=tools) if self.has_source(tools=tools) else ()
        settings = [each for each in (variables or {}).items() if each[0] in known and _may_choose(*each)]
        return self._learn(tools, tuple(sorted(settings)))

    def find_warning(self) -> str | None:
        """What a user should know at start-up about tool calls with this model."""
        if not self.has_source(tools=True):
            return None
        if not self._response_template and not self._fault and "tool" not in self.source(tools=True):
            return None
        style = self.style(tools=True)
        if style.is_replaced:
            return "The model's chat template does not show how to call a tool, so tools are described in plain words"
        if style.problem:
            refused = "that need a grammar for their calls" if style.reads_calls else "with tools"
            return f"Requests {refused} will be refused, as {style.problem}"
        return None

    def has_source(self, *, tools: bool) -> bool:
        return "default" in self._sources or (tools and "tool_use" in self._sources)

    def source(self, *, tools: bool) -> str:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            unnamed = f"the model has no default chat template, only {', '.join(map(str, self._sources))}"
            raise RequestError("messages", f"cannot be used: {unnamed if self._sources else self._why_missing}")
        return self._sources[name]

    def variables(self, *, tools: bool) -> frozenset[str]:
        """The names that the template reads."""
        return _find_variables(self.source(tools=tools))

    def takes_system(self, *, tools: bool, goes_on: bool) -> tuple[bool, bool]:
        """Whether the template renders a system message at the start of a chat, and whether it renders a later one.

        The chat `goes_on` if it may end in another message than a user's, where Mistral Nemo's drops the first. A later
        one must stay in its place: at the top it would replace the first, or spoil the cached prefix.
        """
        if (tools, goes_on) not in self._takes_system:
            user, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": TEXT}
            system, rest = {"role": "system", "content": _CUT}, [answer] * goes_on
            variables = {"add_generation_prompt": True, "tools": [_SOME_TOOL] if tools else None}

            def writes(*messages: Message, after: str = "") -> bool:
                with contextlib.suppress(RequestError):
                    text = self._run(list(messages), variables)
                    return _CUT.rstrip() in text[text.find(after) :]
                return False

            # If the template drops a user's message too, folding would not help.
            first = writes(system, user, *rest) or not writes(user | {"content": _CUT}, *rest)
            later = writes(user, answer, system, user, after=TEXT)
            self._takes_system[tools, goes_on] = first, later
        return self._takes_system[tools, goes_on]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        fit: Callable[[Message], Message] | None = None,
        attachments: Attachments | None = None,
    ) -> str:
        """As in transformers, `continue_final_message` among the variables leaves the last message open.

        `fit` has the last word on each of the assistant's messages.
        """
        checked = check_messages(messages)

        def run() -> str:
            fitted = [fit(each) if fit and each["role"] == "assistant" else each for each in checked]
            write = functools.partial(self._run, variables=variables)
            return attachments.render(fitted, write) if attachments else write(fitted)

        if not variables.get("continue_final_message"):
            return run()
        if variables["continue_final_message"] not in (True, "content"):  # transformers takes any field's name
            raise RequestError("continue_final_message", "can continue only the content of a message")
        if variables.get("add_generation_prompt"):
            raise RequestError("continue_final_message", "cannot be combined with add_generation_prompt")
        checked[-1]["content"] += _CUT
        text, found, rest = run().rpartition(_CUT.rstrip())
        if not found:
            raise RequestError("messages", "cannot be continued: the model's chat template leaves out the last one")
        return text if rest.startswith(" ") else text.rstrip()

    def _learn_style(self, tools: bool, settings: tuple[tuple[str, Any], ...]) -> ChatStyle:
        source = self.source(tools=tools) if self.has_source(tools=tools) else ""

        def render(messages: list[Message], variables: Mapping[str, Any]) -> str:
            return self._run(messages, {**dict(settings), **variables}, source)

        style = learn_style(render, source, self._response_template, tools=tools)
        eos = filter(None, [self._defaults.get("eos_token")])
        described = dataclasses.replace(style.described, endings=(*style.described.endings, *eos))
        if self._fault:
            return dataclasses.replace(style, described=dataclasses.replace(described, calls=None), problem=self._fault)
        return dataclasses.replace(style, described=described)

    def _run(self, messages: list[Message], variables: Mapping[str, Any], source: str | None = None) -> str:
        context = {**self._defaults, **variables, "messages": messages}
        source = self.source(tools=context["tools"] is not None) if source is None else source
        if self._sorts_tools:
            context["tools"] = json.loads(to_json(context["tools"], sort_keys=True))
        try:
            try:
                return _compile(source).render(context)
            except (TypeError, jinja2.UndefinedError):
                return _compile(source).render(_with_assumed_variables(context))
        except jinja2.TemplateSyntaxError as error:
            problem = f"cannot be used: line {error.lineno} of the model's chat template is invalid: {error.message}"
            raise RequestError("messages", problem) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError("messages", f"were refused by the model's chat template: {error}") from None


def _with_assumed_variables(context: dict[str, Any]) -> dict[str, Any]:
    """Some templates take a list of tools for granted, and FireFunction's wants them as text, with the date."""
    tools = context["tools"] or []
    functions = to_json([tool.get("function") for tool in tools], indent=4)
    return {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")} | context | {"tools": tools}


def _may_choose(name: str, value: object) -> bool:
    return bool(_SETTING.search(name)) and isinstance(value, bool | str) and len(str(value)) <= _MAX_SETTING


def read_given_template(given: str) -> str:
    """The text of the option `chat_template`, which is a file's path or the text itself."""
    try:
        source = given if "{{" in given or "{%" in given else _read_template_file(Path(given).expanduser())
        _compile(source)
    except ModelError as error:
        raise OptionError(f"chat_template is neither a template nor a file that holds one: {error}") from None
    except jinja2.TemplateSyntaxError as error:
        raise OptionError(f"chat_template is invalid in line {error.lineno}: {error.message}") from None
    return source


def _read_template_file(path: Path) -> str:
    source = read_json(path).get("chat_template") if path.suffix == ".json" else _read_source(path)
    if not isinstance(source, str) or not ("{{" in source or "{%" in source):
        raise ModelError(f"{path.name} has no Jinja template")
    return source


def _read_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The model's templates by name."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    if sources := {name: _read_source(path) for name, path in paths.items() if path.exists()}:
        return sources
    if (path := folder / "chat_template.json").exists():
        config = read_json(path)
    match config.get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case entries:
            try:
                return {entry["name"]: entry["template"] for entry in entries}
            except (KeyError, TypeError):
                raise ModelError("the model's chat template is neither text nor a list of named templates") from None


def _read_source(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be read: {error}") from None


def check_messages(messages: object, attachments: Attachments | None = None) -> list[Message]:
    """Returns copies, each with a string as its content. Images move to `attachments`, if it takes them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages", "must be a non-empty list")
    checked = []
    for index, message in enumerate(messages):
        if hasattr(message, "model_dump"):  # a reply from OpenAI's client, put back into the history
            message = message.model_dump()
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError("messages", f"must each be an object with a string role, and message {index} is not")
        # Templates ask `"tool_calls" in message`, so a null field must look like an absent one.
        fields = {name: value for name, value in message.items() if value is not None}
        text, thought = _read_content(fields.get("content"), fields["role"], index, attachments)
        if thought and not any(name in fields for name in _REASONING_FIELDS):
            fields["reasoning_content"] = thought
        checked.append(_name_reasoning(fields) | {"content": text})
    return checked


def _name_reasoning(message: Message) -> Message:
    """Copies the reasoning, which clients send under three names, to the two that templates read."""
    reasoning = next((message[name] for name in _REASONING_FIELDS if name in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _read_content(content: object, role: str, index: int, attachments: Attachments | None) -> tuple[str, str]:
    """The text, and the reasoning that came as parts."""
    if isinstance(content, str):
        return content, ""
    if content is None and role in ("assistant", "tool", "function"):  # it only calls tools, or the tool gave nothing
        return "", ""
    parts = content if isinstance(content, list | tuple) else [content]
    if role in ("tool", "function") and not any(_is_part(part) for part in parts):
        try:
            return to_json(content), ""
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError("messages", f"have a result that is not JSON in message {index}: {error}") from None
    if not isinstance(content, list | tuple | Mapping):
        raise RequestError("messages", f"must each have a string or a list as content, and message {index} does not")
    texts, thoughts = [], []
    part: Any
    for part in parts:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:  # only the server that encrypted it can read it
                pass
            case {"type": str(kind)} if attachments and attachments.takes(kind):
                texts.append(attachments.add(part, index))
            case {"type": str(kind)} if kind not in (*_TEXT_PARTS, "refusal"):
                takes = "text and images" if attachments and attachments.takes("image") else "text"
                raise RequestError(
                    "messages", f"can hold only {takes}, and message {index} has a part of type {kind[:64]!r}"
                )
            case _:
                raise RequestError("messages", f'need parts like {{"type": "text", "text": "..."}} in message {index}')
    return join_parts(texts), "\n".join(thoughts)


def _is_part(value: object) -> bool:
    """Tells the parts of a tool's result from a JSON value that happens to be a list."""
    match value:
        case {"type": kind, "text": _} if kind in _TEXT_PARTS:
            return True
        case {"type": "file", "file": _}:
            return True
        case {"type": kind}:
            return kind in _MEDIA_PARTS
    return False


@functools.cache
def _environment() -> jinja2.Environment:
    # The optimizer would fold a list into a constant, which is then not the template's own.
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag], optimized=False
    )
    environment.filters["tojson"] = _dump
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
    return environment


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> jinja2.Template:
    return _environment().from_string(source)


@functools.lru_cache(maxsize=64)
def _find_variables(source: str) -> frozenset[str]:
    try:
        return frozenset(meta.find_undeclared_variables(_environment().parse(source)))
    except jinja2.TemplateSyntaxError:  # which rendering reports
        return frozenset()


class _OwnList(list[Any]):
    """A list that the template made itself."""


class _Compiler(CodeGenerator):
    def visit_List(self, node: nodes.List, frame: Frame) -> None:
        self.write("environment.own_list(")
        super().visit_List(node, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template cannot change what it is given. But llama.cpp's, and so GGUF files', use their own lists as queues."""

    code_generator_class = _Compiler
    own_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _dump(value: object, *args: Any, **options: Any) -> str:
    """Filters such as `map` give iterators."""
    return to_json(list(value) if isinstance(value, Iterator) else value, *args, **options)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
