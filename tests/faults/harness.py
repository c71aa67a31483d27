"""Ways to reach into an engine that is about to go wrong."""

from unittest import mock

from headlong.api.hosts import ThreadHost
from headlong.inputs.text.tokenizer import Tokenizer


def engine_in_a_thread():
    """An `AsyncLLM` that starts within this runs its engine here, where it starts at once and a test can hold it."""

    def host(folder, options, caller):
        return ThreadHost(folder, options, Tokenizer.load(folder), caller)

    return mock.patch("headlong.api.client.ProcessHost", host)


def only_error(events):
    """The error of a stream, which must be its last event and the only one that ends it."""
    *news, last = events
    assert not any("error" in event or event.get("generated_text") is not None for event in news)
    assert not any(choice["finish_reason"] for event in news for choice in event.get("choices", ()))
    return last["error"]
