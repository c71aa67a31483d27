"""Servers on loopback for the tests to talk to."""

import contextlib
import itertools
import json
import socket
import threading
import time
import warnings
from dataclasses import dataclass

import httpx
import openai

from headlong import AsyncLLM
from headlong.server.options import ServerOptions
from headlong.server.port import Port
from headlong.server.run import Server
from headlong.server.service import Service

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "open-sesame"
FRANCE = "The capital of France is"
HELLO = [{"role": "user", "content": "Hi"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE = 120  # seconds; it only turns a hang into a failure


@dataclass
class Api:
    """Clients of one server. Requests are greedy and short unless they say otherwise."""

    url: str
    model: str = MODEL

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def complete(self, prompt=FRANCE, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client's view of this route
            return self.openai.completions.create(**self._body(prompt=prompt, **fields))

    def chat(self, messages=HELLO, **fields):
        return self.openai.chat.completions.create(**self._body(messages=messages, **fields))

    def post(self, route, **fields):
        return self.http.post(route, json=self._body(**_input(route) | fields))

    def send(self, route, **fields):
        """Returns a socket that has sent a request and read nothing."""
        body = json.dumps(self._body(**_input(route) | fields))
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        connection = socket.create_connection((self.http.base_url.host, self.http.base_url.port), PATIENCE)
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        return connection

    def close(self):
        self.http.close()
        self.openai.close()

    def _body(self, **fields):
        return {"model": self.model, "temperature": 0, "max_tokens": 4} | fields


@dataclass(kw_only=True)
class LocalApi(Api):
    """Its server runs in a thread, so that a test can also watch the engine."""

    llm: AsyncLLM

    def wait_for(self, *, running, waiting=0):
        wait_until(lambda: ((stats := self.llm.stats()).running, stats.waiting) == (running, waiting))

    @contextlib.contextmanager
    def bystander(self):
        """A stream that runs all the while must get what it gets alone, past all that it had by the end."""
        fields = {"temperature": 1, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        self.wait_for(running=0)
        before, most = self.llm.stats().generated_tokens, 4000
        with self.complete(max_tokens=most, stream=True, **fields) as stream:
            scores = (score for chunk in stream for score in chunk.choices[0].logprobs.token_logprobs)
            first = next(scores)
            yield
            count = min(self.llm.stats().generated_tokens - before + 8, most)
            got = [first, *itertools.islice(scores, count - 1)]
        assert got == self.complete(max_tokens=count, **fields).choices[0].logprobs.token_logprobs
        self.wait_for(running=0)
        assert self.llm.stats().used_pages == 0


@contextlib.contextmanager
def serve_in_thread(model, **options):
    """Takes the options of the engine and of the server."""
    own = {"api_key": [KEY]} | {name: options.pop(name) for name in ServerOptions.__annotations__ if name in options}
    with contextlib.closing(Port("127.0.0.1", 0)) as port, AsyncLLM(model, device="cpu", **options) as llm:
        server = Server(Service(llm, ServerOptions.parse(own), MODEL), port)
        thread = threading.Thread(target=server.run, args=([port.listen()],))
        thread.start()
        try:
            with contextlib.closing(LocalApi(port.url, llm=llm)) as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def events(response):
    """The JSON events of a stream, which must be well framed and end in [DONE]."""
    assert response.status_code == 200
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    frames = [frame for frame in frames if frame]  # on a busy machine, the first token may be late
    assert all(frame.startswith("data: ") for frame in frames)
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def refusal(response, status=400):
    """The error in a response, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def _input(route):
    return {"messages": HELLO} if route == CHAT else {"prompt": FRANCE}
