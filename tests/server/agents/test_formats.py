"""A budget, a forced call and its result, in formats whose thoughts and calls have markers of their own."""

import pytest

from headlong.inputs.text.chat import ChatTemplate
from tests.server.agents.model import CITY
from tests.server.harness import HELLO
from tests.text.templates import TEMPLATES


@pytest.mark.parametrize(("name", "lead"), [("xml", "<"), ("brackets", "<a"), ("wrapped", "p"), ("harmony", "<a")])
def test_a_thought_is_closed_and_goes_back_with_its_call(agent, prompts, monkeypatch, tmp_path, name, lead):
    """The letters of `lead` make the model likely to open a thought."""
    tokenizer = agent.llm.get_tokenizer()
    monkeypatch.setattr(tokenizer, "chat_template", ChatTemplate(tmp_path, {"chat_template": TEMPLATES[name]}, {}))
    body = {
        "messages": HELLO,
        "max_tokens": 250,
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 6},
        "logit_bias": dict.fromkeys(tokenizer.encode("z"), 100) | dict.fromkeys(tokenizer.encode(lead), 20),
    }

    def post(**fields):
        return agent.http.post("/v1/messages", json=body | fields).raise_for_status().json()["content"]

    thought, call = next(blocks for seed in range(20) if (blocks := post(seed=seed))[0]["type"] == "thinking")
    assert (thought["thinking"], call["input"]) == ("zzzzzz", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "sunny"}
    history = [*HELLO, {"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    post(messages=history, max_tokens=1)
    assert prompts[-1].index("zzzzzz") < prompts[-1].rindex("Oslo") < prompts[-1].index("sunny")
