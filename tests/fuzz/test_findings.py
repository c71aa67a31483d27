"""What the fuzzers have found."""

import pytest

from headlong import RequestError
from headlong.inputs.text.chat_prompt import ChatOptions
from headlong.inputs.text.conversation import Conversation
from headlong.inputs.text.tokenizer import Tokenizer
from tests.text.grammars import Grammars


@pytest.mark.parametrize("pattern", ["\\", "a\\", "a\\\\\\"])
def test_a_regex_that_ends_in_a_lone_backslash_is_refused(tiny_model, pattern):
    tokenizer = Tokenizer.load(tiny_model)
    chat = Conversation(tokenizer, [{"role": "user", "content": "a"}], ChatOptions(tools=[{"name": "f"}]))
    for read in (Grammars(tokenizer, 301).start, lambda *asked: chat.grammar(asked)):
        assert read("regex", pattern + "\\")
        with pytest.raises(RequestError, match="regex does not compile: it ends in a lone backslash"):
            read("regex", pattern)
