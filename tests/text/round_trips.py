"""Checks of a chat template's format. transformers renders each answer, which must then parse and fit its grammar."""

import contextlib
import json
import random
import re

import jsonschema
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from headlong.inputs.text.answers.messages import without_ending
from headlong.inputs.text.answers.parser import join_pieces
from headlong.inputs.text.chat import ChatTemplate
from headlong.inputs.text.chat_prompt import ChatOptions, count_common
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.markup import MarkupTracker
from headlong.inputs.text.tokenizer import Tokenizer
from tests.text.grammars import Grammars

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
THINKING = {"enable_thinking": True, "thinking": True}
CODE = """  if a < b && c > "d":\n\tprint('it\\'s', x="\\n", end='é')  # <b>{[1]}</b> </parameter></v></arg>\n"""
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "digits": {"type": "string"},
    "lines": {"type": "array", "items": {"type": "string"}},
    "options": {
        "type": "object",
        "properties": {"deep": {"type": "boolean"}},
        "additionalProperties": {"type": "number"},
    },
    "ratio": {"type": "number"},
    "safe": {"type": "boolean"},
}
ARGUMENTS = {
    "code": CODE,
    "count": -7,
    "digits": "042",
    "lines": ["a, b", "7"],
    "options": {"deep": False},
    "ratio": 0.25,
    "safe": True,
}
ASKED = [{"role": "user", "content": "Go ahead"}]


def tool(name, properties, **fields):
    properties = {key: {"description": "A value", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters, **fields}}


TOOLS = [tool("run_code", PROPERTIES), tool("run", {})]


def make_tokenizer(source, markers="special", config=None):
    """Of bytes. What looks like a marker in the template is a special token, an added one, or only text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    found = re.findall(
        r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c|\]<\]\w+\[>\[", source
    )
    if markers != "text":
        backend.add_tokens([tokenizers.AddedToken(each, special=markers == "special") for each in dict.fromkeys(found)])
    tokenizer = Tokenizer(backend, ChatTemplate(None, config or {}, TOKENS, source), None)
    tokenizer.grammars = Grammars(tokenizer, backend.get_vocab_size())
    return tokenizer


def converse(tokenizer, messages=ASKED, **options):
    return Conversation(
        tokenizer, messages, ChatOptions(**{"chat_template_kwargs": THINKING, "tools": TOOLS} | options)
    )


def as_calls(calls, spell=dict, named=False):
    return [
        {
            "id": f"functions.{name}:{index}" if named else f"abcd0000{index}",
            "type": "function",
            "function": {"name": name, "arguments": spell(arguments)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]


def render_answer(source, calls=(), content="", thought=""):
    """The prompt and what follows it, as transformers renders them. None if the template leaves a part out."""

    def render(messages, **options):
        return render_jinja_template([messages], TOOLS, chat_template=source, **TOKENS, **THINKING, **options)[0][0]

    shapes = [
        (content or empty, spell, named) for named in (0, 1) for spell in (dict, json.dumps) for empty in ("", None)
    ]
    for text, spell, named in shapes:
        answer = {"role": "assistant", "content": text, "reasoning_content": thought}
        answer |= {"thinking": thought, "reasoning": thought} if thought else {}
        with contextlib.suppress(Exception):
            prompt = render(ASKED, add_generation_prompt=True)
            whole = render([*ASKED, answer | ({"tool_calls": as_calls(calls, spell, named)} if calls else {})])
            start = count_common(prompt, whole)
            if start < len(prompt):  # back to the start of the marker in which they part
                start -= len(re.search(r"(<[^<>]*)?\Z", prompt[:start])[0])
            if all(word in whole[start:] for word in (content, thought, *(name for name, _ in calls))):
                # A generation prompt may open the thought with words that a past turn lacks.
                opens = thought and whole[start:].startswith(thought) and "</" not in prompt[start:]
                return prompt if opens else prompt[:start], whole[start:]
    return None


def cuts(text):
    """Whole, by the character, in two at every place, and at random."""
    yield [text]
    yield list(text)
    yield from ([text[:at], text[at:]] for at in range(1, len(text)))
    generator = random.Random(0)
    for _ in range(10):
        places = sorted(generator.choices(range(len(text) + 1), k=len(text) // 4))
        yield [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def read(parser, parts):
    pieces = [*(piece for part in parts for piece in parser.push(part)), *parser.push("", last=True)]
    return join_pieces(pieces)


def check_parsing(tokenizer, rendered, calls=(), content="", thought="", every=1):
    """`every` thins out the cuts."""
    prompt, output = rendered
    functions = [{"type": "function", "function": {"name": name, "arguments": each}} for name, each in calls]
    expected = {"role": "assistant", "thinking": thought, "content": content, "tool_calls": functions}
    parsed = tokenizer.parse_response(output, prefix=prompt, tools=TOOLS)
    assert json.dumps(parsed, sort_keys=True) == json.dumps({k: v for k, v in expected.items() if v}, sort_keys=True)

    chat = converse(tokenizer)
    style, text = chat.style, without_ending(output, chat.style.described)
    first = None
    for index, parts in enumerate(cuts(text)):
        if index < 2 or index % every == 0:
            found = read(style.new_parser(chat.tools.functions, style.find_opening(prompt), prompt), parts)
            first = first or found
            assert found == first, parts
    assert (first[0].strip(), first[1].strip()) == (thought, content)
    assert [(name, json.loads(arguments)) for name, arguments in first[2]] == list(calls)


def check_markup(tokenizer, rendered, content):
    """Stop strings count in the content, and nowhere else."""
    chat, (prompt, output) = converse(tokenizer), rendered
    chat.opening = chat.style.find_opening(prompt)
    chat.thinking = chat.opening.thinking
    tracker = MarkupTracker(chat.markup)
    runs = [run for char in without_ending(output, chat.style.described) for run in tracker.push(char)]
    assert "".join(text for text, is_content in [*runs, tracker.flush()] if is_content).strip() == content


def allows(tokenizer, grammar, text, prefix=""):
    state = tokenizer.grammars.start("grammar", grammar, prefix)
    for token in tokenizer.encode(text):
        if not state.masks(None)[-1][token // 8] >> token % 8 & 1:
            return False
        state.push(token)
    state.masks(None)
    return state.satisfied


def check_grammar(tokenizer, choice, calls, render=render_answer):
    """The grammar allows a call as the template writes it, and none with a wrong name."""
    source, chat = (
        tokenizer.chat_template.source(tools=True),
        converse(tokenizer, tools=[*TOOLS, tool("more", {}, strict=True)], tool_choice=choice),
    )
    prompt, output = render(source, calls, thought="Hm") or render(source, calls)
    if prompt != chat.text:  # a past turn begins otherwise than a new one
        chat.opening = chat.style.find_opening(prompt)
    grammar, text = chat.grammar(), without_ending(output, chat.style.described)
    assert allows(tokenizer, grammar, text), text
    assert not allows(tokenizer, grammar, text.replace("run_code", "run_coda"))


def wander(tokenizer, grammar, seed):
    """A random text of the grammar. It prefers markers and punctuation, so that it soon ends."""
    generator, state, ids = random.Random(seed), tokenizer.grammars.start("grammar", grammar), []
    liked = {*tokenizer.added_ids.values(), *tokenizer.encode('<>/"]},\na1')}
    plain = set(tokenizer.encode("".join(map(chr, range(32, 127))) + "\n"))
    while True:
        mask = int.from_bytes(state.masks(None)[-1], "little")
        options = [token for token in range(mask.bit_length()) if mask >> token & 1]
        if state.satisfied and (not options or generator.random() < 0.3):
            return tokenizer.decode(ids, skip_special_tokens=False)
        if len(ids) > 1500:
            return None
        options = [each for each in options if each in plain or each in liked] or options
        ids += generator.choices(options, [40 if each in liked else 1 for each in options])
        state.push(ids[-1])


def check_forced_calls(tokenizer, seeds):
    """Whatever a strict tool's grammar allows is parsed as calls that fit the schema."""
    properties = {
        "unit": {"enum": ["C", "F", 7]},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 2, "minItems": 1},
        "near": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
            "additionalProperties": False,
        },
    }
    strict = tool("look", properties, strict=True)
    chat = converse(tokenizer, tools=[strict], tool_choice="required", chat_template_kwargs={"enable_thinking": False})
    chat.may_think = False  # or most of the text would be a thought
    texts = list(filter(None, (wander(tokenizer, chat.grammar(), seed) for seed in seeds)))
    assert texts
    for text in texts:
        message = chat.read_message(text)
        assert message["content"] is None, text
        for call in message["tool_calls"]:
            jsonschema.validate(json.loads(call["function"]["arguments"]), strict["function"]["parameters"])


def check_histories(tokenizer):
    """Each renders, and loses no result and no system message."""

    def turn(*names, **fields):
        calls = [
            {"id": f"toolu_{name}", "function": {"name": "run_code", "arguments": f'{{"code": "{name}"}}'}}
            for name in names
        ]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"{name} went well"}
            for name, call in zip(names, calls, strict=True)
        ]
        return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]

    broken = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "run", "arguments": '{"cut'}}]}
    user, system = {"role": "user", "content": "And again"}, {"role": "system", "content": "Be brief"}
    answered = {"role": "assistant", "content": "Done", "reasoning_content": "So it is"}
    histories = [
        turn("first", "second"),
        [*turn("first", content=""), *turn("second", content="One more", reasoning_content="Hm")],
        [*turn("first", reasoning="Hm"), answered, user, *turn("second")],
        [system, *turn("first", "second"), user, user],
        [{"role": "assistant", "content": "", "reasoning_content": "Cut"}, user, answered, *turn("first", "second")],
        [broken, {"role": "tool", "tool_call_id": "1", "content": "Invalid"}, *turn("first", "second")],
    ]
    rule, reminder = ({"role": "system", "content": words} for words in ("Be kind", "Be quick"))
    agents = converse(tokenizer, [system, rule, *ASKED, reminder, *turn("first")]).text
    assert agents.index("Be brief") < agents.index("Be kind") < agents.index("Go ahead") < agents.index("Be quick")
    assert "Be brief" in converse(tokenizer, [system]).text
    terse = {"name": "run_code", "parameters": {"type": "object", "properties": {"code": {"type": "string"}}}}
    for history in histories:
        for options in ({}, {"tools": [terse]}, {"tool_choice": "none"}):
            text = converse(tokenizer, [*ASKED, *history], **options).text
            assert text.count("first went well") == text.count("second went well") == 1, text
            assert text.count("first") >= 2 and text.count("second") >= 2, text


def check_schemas(tokenizer):
    """Those that Pydantic, Zod and OpenAI's strict mode write are all listed."""
    schemas = [
        {"type": ["string", "null"]},
        {"type": ["string", "integer", "null"]},
        {"type": "integer", "enum": [1, 2], "default": 1},
        {"type": "string", "enum": ["a"], "default": None},
        {"oneOf": [{"type": "string"}, {"type": "integer"}], "default": 3},
        {"type": "object"},
        {"type": "object", "additionalProperties": {"type": ["number", "null"]}},
    ]
    for properties in [*({"wanted": each} for each in schemas), {"wanted": {"type": "string"}, "other": True}]:
        asked = {"name": "ask", "parameters": {"type": "object", "properties": properties}}
        assert "wanted" in converse(tokenizer, tools=[asked]).text
    assert "idle" in converse(tokenizer, tools=[{"name": "idle", "parameters": {"type": "object"}}]).text
