import pytest

from tests.server.agents.model import OTHER_KEY, save_agent
from tests.server.harness import KEY, serve_in_thread


@pytest.fixture(scope="session")
def agent(tiny_model, tmp_path_factory):
    limits = {"max_body_bytes": 2**16, "max_stored_bytes": 2**18, "max_stop_sequences": 2, "max_grammar_bytes": 2**13}
    folder = save_agent(tiny_model, tmp_path_factory.mktemp("agents"))
    with serve_in_thread(folder, threads=1, api_key=[KEY, OTHER_KEY], **limits) as api:
        yield api


@pytest.fixture
def prompts(agent, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, submit = [], agent.llm.submit

    def spy(request, **options):
        seen.append(agent.llm.get_tokenizer().decode(request.prompt))
        return submit(request, **options)

    monkeypatch.setattr(agent.llm, "submit", spy)
    return seen


@pytest.fixture
def as_chat(agent):
    """The prompt that /v1/chat/completions makes."""
    return lambda **body: agent.http.post("/chat_tokenize", json=body).raise_for_status().json()["templated_text"]
