"""Small chat templates, one for each way in which models write an answer."""

from headlong.inputs.text.chat import ChatTemplate


def chat(answer, *, opening="<|assistant|>", prompt="", ending="<|stop|>", tools="{{ tools | tojson if tools }}"):
    """`answer` renders the assistant's message `m`."""
    return (
        f"{tools}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{opening}{answer}{ending}"
        "{% else %}<|{{ m.role }}|>{{ m.content }}<|stop|>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{opening}{prompt}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def calls(each, before="", between="", after=""):
    """`each` renders the call `c` of the function `f`."""
    return (
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{{% if loop.first %}}{before}{{% else %}}{between}"
        f"{{% endif %}}{each}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}"
    )


def pairs(each, between="", order="items"):
    return (
        f"{{% for k, v in f.arguments | {order} %}}{{% if not loop.first %}}{between}{{% endif %}}{each}{{% endfor %}}"
    )


def thought(opener, closer, field="m.reasoning_content"):
    return f"{{% if {field} %}}{opener}{{{{ {field} }}}}{closer}{{% endif %}}"


def refuse(condition):
    return f"{{{{ raise_exception('refused') if {condition} }}}}"


TEXT, NAME, JSON = "{{ m.content }}", "{{ f.name }}", "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
THINK = thought("<think>\n", "\n</think>\n\n")
HERMES = calls("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n")
SHORT_IDS = refuse("c.id | length != 9")
BRACKETS = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(x) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ELEMENTS = (
    "{% macro show(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k, x in v | items %}<|x|><{{ k }}>{{ show(x) }}<|x|></{{ k }}>{% endfor %}"
    "{% elif v is sequence %}{% for x in v %}<|x|><li>{{ show(x) }}<|x|></li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "hermes": chat(THINK + TEXT + HERMES),
    "llama": chat(
        refuse("m.tool_calls | length > 1")
        + "{{ m.content if not m.tool_calls }}"
        + calls(f'{{"name": "{NAME}", "parameters": {JSON}}}')
    ),
    "mistral list": chat(
        TEXT
        + calls(
            f'{SHORT_IDS}{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ c.id }}}}"}}', "[TOOL_CALLS][", ", ", "]"
        )
    ),
    "mistral": chat(TEXT + calls(f"{SHORT_IDS}[TOOL_CALLS]{NAME}[ARGS]{JSON}")),
    "xml": chat(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
        + TEXT
        + calls(
            f"<tool_call>\n<function={NAME}>\n"
            + pairs(f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
        ),
        prompt="<think>\n",
    ),
    "bare name": chat(
        thought("<ponder>", "</ponder>")
        + TEXT
        + calls(f"<use>{NAME}" + pairs("<k>{{ k }}</k><v>{{ v }}</v>") + "</use>")
    ),
    "typed": chat(
        TEXT
        + calls(
            f'<run tool="{NAME}" n="{{{{ loop.index }}}}">'
            + pairs(f'<arg key="{{{{ k }}}}" text="{{{{ v is string | tojson }}}}">{VALUE}</arg>')
            + "</run>",
            "<runs>",
            "\n",
            "</runs>",
        )
    ),
    "python": chat(
        TEXT + calls(f"{NAME}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")", "<|do|>[", ", ", "]<|done|>")
    ),
    "brackets": BRACKETS
    + chat(
        thought("<|aside>idea\n", "\n<aside|>")
        + TEXT
        + calls(f"<|ask>call:{NAME}{{{{ '{{' }}}}" + pairs("{{ k }}:{{ show(v) }}", ",", "dictsort") + "}<ask|>")
    ),
    "elements": ELEMENTS + chat(TEXT + calls(f'<|x|><run tool="{NAME}">{{{{ show(f.arguments) }}}}<|x|></run>')),
    "named ids": chat(TEXT + calls(f"<|call|>{{{{ c.id }}}}<|with|>{JSON}<|called|>", "<|calls|>", "", "<|all|>")),
    "wrapped": chat(
        thought("<|plan|>", "<|planned|>")
        + "{% if m.content %}<|say|>{{ m.content }}<|said|>{% endif %}"
        + calls(
            f'{{"call_id": "{{{{ loop.index0 }}}}", "tool": "{NAME}", "input": {JSON}}}', "<|act|>[", ", ", "]<|acted|>"
        )
    ),
    "harmony": chat(
        refuse("m.tool_calls and m.content and m.thinking")
        + thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "m.thinking")
        + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        + f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
        + "{% else %}<|channel|>final<|message|>{{ m.content }}<|stop|>{% endif %}",
        opening="<|start|>assistant",
        ending="",
    ),
}
UNREADABLE = chat(TEXT + calls(f"<call>{JSON} for {NAME}</call>"))
PLAIN = chat(TEXT, tools="")


def describe(name):
    return ChatTemplate(None, {}, {}, TEMPLATES[name]).style(tools=True).described
