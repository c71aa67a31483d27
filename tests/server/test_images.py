"""Images in every protocol, and what the server may fetch or read for them."""

import base64
import contextlib
import http.server
import threading

import anthropic
import pytest

from tests.server.harness import CHAT, KEY, serve_in_thread
from tests.vision import as_file, as_url, ask, noise, save_vision_model

FIRST, SECOND = noise(40, 56), noise(30, 20, seed=1)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


@contextlib.contextmanager
def image_host(redirects):
    """Serves FIRST, but for the paths that redirect, and lists the paths that it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path in redirects else 404 if self.path == "/gone" else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.send_header("Content-Length", str(2**30 if self.path == "/huge" else len(as_file(FIRST))))
            self.end_headers()
            self.wfile.write(as_file(FIRST))

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    (root / "open").mkdir()
    for name in ("open/a b.png", "secret.png"):
        FIRST.save(root / name)
    (root / "open" / "link.png").symlink_to(root / "secret.png")
    return root


@pytest.fixture(scope="module")
def hosts(root):
    """An allowed host, another, and the paths that the other has been asked for."""
    with image_host({}) as (other, asked), pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        ways = {"/near": "/a", "/far": f"http://{other}/a", "/file": (root / "secret.png").as_uri(), "/loop": "/loop"}
        with image_host(ways) as (allowed, _):
            yield allowed, other, asked


@pytest.fixture(scope="module")
def api(root, hosts):
    allowed = {"allowed_media_domains": [hosts[0]], "allowed_local_media_path": str(root / "open")}
    folder = save_vision_model(root / "model", "qwen3_vl")
    with serve_in_thread(
        folder,
        chat_template=TEMPLATE,
        kv_cache_tokens=2048,
        limit_mm_per_prompt={"image": 9},
        max_body_bytes=2000,
        **allowed,
    ) as api:
        yield api


@pytest.fixture
def sent(api, monkeypatch):
    """The prompts that reach the engine, each with its images' pixels."""
    prompts, submit = [], api.llm._client.submit

    def record(prepared):
        prompts.extend((each.engine_request.prompt, list(each.engine_request.pixels.values())) for each in prepared)
        submit(prepared)

    monkeypatch.setattr(api.llm._client, "submit", record)
    return prompts


def by_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]}]


def test_every_protocol_makes_one_prompt_of_a_question_and_a_tools_screenshot(api, sent):
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    result = ask("Done", SECOND, role="tool") | {"tool_call_id": "a"}
    messages = [ask("See", FIRST), {"role": "assistant", "tool_calls": [call]}, result]
    count = api.chat(messages).usage.prompt_tokens
    assert [(pixels.height, pixels.width) for pixels in sent[0][1]] == [(40, 56), (32, 16)]
    assert api.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == sent[0][0]

    def parts(text, image):
        return [
            {"type": "input_text", "text": text},
            {"type": "input_image", "image_url": as_url(image), "detail": "high"},
        ]

    items = [
        {"role": "user", "content": parts("See", FIRST)},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts("Done", SECOND)},
    ]
    api.openai.responses.create(model=api.model, input=items, max_output_tokens=16)
    assert api.openai.responses.input_tokens.count(model=api.model, input=items).input_tokens == count

    def blocks(text, image):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(as_file(image)).decode()}
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    turns = [
        {"role": "user", "content": blocks("See", FIRST)},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks("Done", SECOND)}]},
    ]
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=api.url, api_key=KEY, max_retries=0, http_client=direct) as client:
        client.messages.create(model=api.model, messages=turns, max_tokens=2)
        assert client.messages.count_tokens(model=api.model, messages=turns).input_tokens == count
    assert sent == [sent[0]] * 3


def test_results_that_come_out_of_order_keep_their_images(api, sent):
    calls = [{"id": id, "function": {"name": "look"}} for id in "ab"]
    results = [ask(image, role="tool") | {"tool_call_id": id} for id, image in zip("ab", (FIRST, SECOND), strict=True)]
    for order in (results, results[::-1]):
        api.chat([ask("See"), {"role": "assistant", "tool_calls": calls}, *order])
    assert sent[0] == sent[1]


def test_what_the_operator_allows_is_read(api, root, hosts, sent):
    data = as_url(FIRST)
    loose = data.replace("+", "-").replace("image/png", "image_jpeg").replace("/", "_").rstrip("=") + "\n"
    urls = [data, loose, f"http://{hosts[0]}/a", f"http://{hosts[0]}/near", (root / "open" / "a b.png").as_uri()]
    for url in urls:
        api.chat(by_url(url))
    assert sent == [sent[0]] * len(urls)


def test_nothing_else_is_read(api, root, hosts):
    allowed, other, asked = hosts
    outside = "not a readable file within"
    for url, words in {
        f"http://{other}/a": "is on a host",
        f"http://{allowed}@{other}/a": "is on a host",
        f"http://{allowed}/far": "is redirected to a host",
        f"http://{allowed}/file": "is redirected to a host",
        f"http://{allowed}/loop": "more than 5 times",
        f"http://{allowed}/gone": "status 404",
        f"http://{allowed}/huge": "64 MiB",
        (root / "secret.png").as_uri(): outside,
        (root / "open" / "link.png").as_uri(): outside,
        f"file://{root}/open/%2e%2e/secret.png": outside,
        f"{root}/open": outside,
        "a\0": outside,
    }.items():
        reply = api.post(CHAT, messages=by_url(url))
        assert reply.status_code == 400 and words in reply.json()["error"]["message"], url
    assert not asked


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": by_url("data:image/png;base64,$$")}, "image 0 is not valid base64"),
        ({"messages": by_url("data:image/png;base64,YWJj")}, "image 0 is not a JPEG"),
        ({"messages": by_url(as_url(FIRST)[:2002])}, "image 0 cannot be read"),
        ({"messages": by_url({"a": 1})}, "image 0 must be"),
        ({"messages": [ask(*[SECOND] * 10)]}, "limit_mm_per_prompt allows 9"),
        ({"messages": [ask("a" * 250, *[FIRST] * 8)]}, "maximum context length is 512"),
        ({"messages": [ask("<|vision_start|><|image_pad|><|vision_end|>", FIRST)]}, "cannot spell"),
        ({"messages": [ask(FIRST)], "truncate_prompt_tokens": 9}, "cannot be combined with images"),
        ({"messages": [ask(FIRST)], "mm_processor_kwargs": {"num_crops": 9}}, "has no 'num_crops'"),
        ({"messages": [ask(FIRST)], "mm_processor_kwargs": {"max_pixels": -1}}, "max_pixels"),
    ],
)
def test_refusals(api, fields, words):
    reply = api.post(CHAT, **fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_only_chats_may_have_the_larger_body(api):
    assert api.post(CHAT, messages=[ask(FIRST)]).status_code == 200
    assert api.post("/v1/completions", prompt=as_url(FIRST)).status_code == 413


def test_a_video_as_frames(api, sent):
    frames = ",".join(as_url(noise(16, 16, seed)).partition(",")[2] for seed in range(3))
    part = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    api.chat([{"role": "user", "content": [part]}])
    assert "<0.2 seconds>" in api.llm.get_tokenizer().decode(sent[0][0])
    assert [len(pixels.data) // (pixels.height * pixels.width * 3) for pixels in sent[0][1]] == [2, 2]


def test_max_pixels_in_a_request(api, sent):
    api.chat([ask(FIRST)], extra_body={"mm_processor_kwargs": {"max_pixels": 600}})
    assert [(pixels.height, pixels.width) for pixels in sent[0][1]] == [(16, 24)]
