import io
import json
import signal

import pytest

from headlong import Executor
from tests.cli.adapters import save_adapter


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the engine."""
    submit, seen = Executor.submit, []

    def watch(self, request):
        seen.append(self.get_tokenizer().decode(request.prompt))
        return submit(self, request)

    monkeypatch.setattr(Executor, "submit", watch)
    return seen


@pytest.fixture
def chat(command, tiny, monkeypatch):
    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return command("chat", *tiny, "--seed", 1, *flags)

    return run


def test_history_grows_until_cleared(chat, prompts):
    answer = chat("one\n", "--system", "S", "--max-tokens", 4).out.removesuffix("\n")
    outcome = chat("one\n\ntwo\n/clear\nthree\n", "--system", "S", "--max-tokens", 4)
    assert outcome.status == 0
    assert "Cut off at --max-tokens" in outcome.err
    assert prompts[1:] == ["s:S;u:one;a:", f"s:S;u:one;a:{answer};u:two;a:", "s:S;u:three;a:"]


def test_the_models_settings_apply_unless_a_flag_changes_one(chat, model):
    greedy = chat("one\n", "--temperature", 0, "--max-tokens", 8).out
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 8}))
    assert chat("one\n").out == chat("one\n", "--temperature", 2).out == greedy != chat("one\n", "--top-k", 0).out


def test_an_adapters_template_is_used_and_a_thought_is_not_sent_back_as_content(chat, prompts, tmp_path):
    folder = save_adapter(tmp_path / "lora", 64, 0)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}<think>")
    chat("one\ntwo\n", "--max-tokens", 4, "--lora-modules", f"a={folder}", "--lora", "a")
    assert prompts == ["[one]<think>", "[one][][two]<think>"]


def test_a_full_context_is_explained_and_can_be_cleared(chat, prompts):
    outcome = chat("one\ntwo\n/clear\nthree\n", "--max-model-len", 32)
    assert "The context of 32 tokens is full" in outcome.err
    assert "context length is 32 tokens (max_model_len=32). Say less, or /clear." in outcome.err
    assert prompts == ["u:one;a:", "u:three;a:"]


def test_a_message_that_is_too_long_is_not_kept(chat, prompts):
    chat("long" * 40 + "\nshort\n", "--max-tokens", 1)
    assert prompts == ["u:short;a:"]


def test_ctrl_c_cancels_the_answer_and_the_chat_goes_on(chat, prompts, monkeypatch):
    pull, cancel, cancelled = Executor.pull, Executor.cancel, []

    def interrupted_pull(self, request_id):
        if not cancelled:
            signal.raise_signal(signal.SIGINT)
        return pull(self, request_id)

    monkeypatch.setattr(Executor, "pull", interrupted_pull)
    monkeypatch.setattr(Executor, "cancel", lambda self, id: (cancelled.append(id), cancel(self, id)))
    handler = signal.getsignal(signal.SIGINT)
    assert chat("one\ntwo\n", "--max-tokens", 8).status == 0
    assert (cancelled, len(prompts)) == ([0], 2)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_model_without_a_template_is_refused_at_once(chat, model):
    (model / "tokenizer_config.json").unlink()
    outcome = chat("")
    assert outcome.status == 1
    assert "no chat template" in outcome.err
