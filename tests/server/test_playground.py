"""The page in headless Chromium. CHROMIUM names the browser if it is not on PATH."""

import json
import math
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from headlong.server.playground import PAGES
from tests.cli.adapters import save_adapter
from tests.faults.harness import engine_in_a_thread
from tests.server.harness import CHAT, KEY, MODEL, PATIENCE, serve_in_thread

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>&amp;'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=1000 * PATIENCE // 4)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@pytest.fixture
def blank(browser):
    """A tab in which an uncaught error or a breach of the page's policy fails the test."""
    faults = []
    with browser.new_page() as page:
        page.set_default_timeout(1000 * PATIENCE // 4)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert not faults


@pytest.fixture
def page(blank, api):
    return enter(blank, api)


def enter(page, api):
    page.goto(f"{api.url}/playground")
    page.get_by_label("API key").fill(KEY)
    expect(page.locator("#model")).to_have_value(MODEL)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("6")
    return page


def ask(page, text="Hi", wait=True):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    if wait:
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    return sent.value.post_data_json


def force(page, text):
    """Has the real model say `text`."""
    page.route(
        f"**{CHAT}",
        lambda route: route.continue_(post_data=route.request.post_data_json | {"choices": [text], "max_tokens": 99}),
    )


def script(page, *events):
    """Answers in the server's place, with what a small model cannot be made to send."""
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def chunk(*tokens, drafted=False, **delta):
    entries = [{"token": each, "bytes": list(each.encode()), "logprob": -1, "drafted": drafted} for each in tokens]
    return {"choices": [{"delta": delta, "logprobs": {"content": entries}}]}


def test_the_files_need_no_key_and_allow_nothing_from_outside(api):
    for path in PAGES:
        response = api.http.get(path, headers={"Authorization": ""})
        assert response.status_code == 200
        assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")


def test_a_conversation_is_sent_whole_until_it_is_cleared(page, api):
    page.get_by_label("System prompt").fill("Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    answer = api.chat(messages, max_tokens=6).choices[0].message.content
    ask(page)
    assert page.locator(".content").text_content() == answer
    expect(page.locator("footer")).to_contain_text("6 tokens")
    assert ask(page)["messages"] == [*messages, {"role": "assistant", "content": answer}, messages[1]]
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("article")).to_have_count(0)
    assert ask(page)["messages"] == messages


def test_the_controls_reach_the_server_unless_they_are_empty(page):
    values = {"top_p": 0.9, "top_k": 7, "min_p": 0.05, "seed": 3, "repetition_penalty": 1.1, "max_tokens": 2}
    for name, value in (values | {"temperature": ""}).items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_label("Shade tokens").uncheck()
    sent = ask(page)
    assert {name: sent[name] for name in sent.keys() - {"model", "messages", "stream", "stream_options"}} == values
    expect(page.locator("footer")).to_contain_text("2 tokens")
    expect(page.locator(".token")).to_have_count(0)


def test_tokens_show_their_probability_and_alternatives(page, api):
    entries = api.chat(max_tokens=6, logprobs=True, top_logprobs=5).choices[0].logprobs.content
    ask(page)
    tokens, names = page.locator(".token"), page.locator("#alternatives td:first-child")
    doubts = tokens.evaluate_all("all => all.map(each => +each.style.getPropertyValue('--doubt'))")
    assert tokens.all_text_contents() == [entry.token for entry in entries]
    assert doubts == pytest.approx([1 - math.exp(entry.logprob) for entry in entries])

    def listed(entry):
        return [other.token.replace(" ", "·").replace("\n", "\\n") for other in entry.top_logprobs]

    tokens.nth(3).hover()
    assert names.all_text_contents() == listed(entries[3])
    tokens.first.focus()
    page.keyboard.press("ArrowRight")
    assert names.all_text_contents() == listed(entries[1])
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()


def test_a_character_of_several_tokens_is_shown_whole(page):
    force(page, "🦒龘")
    ask(page)
    assert page.locator(".token").all_text_contents() == ["🦒", "龘"]
    page.locator(".token").first.hover()
    assert "".join(page.locator(".chosen td:first-child").all_text_contents()) == r"\xf0\x9f\xa6\x92"


def test_text_stays_text(page):
    force(page, MARKUP)
    ask(page, MARKUP)
    assert page.locator(".question, .content").all_text_contents() == [MARKUP, MARKUP]
    script(page, chunk(MARKUP, reasoning_content=MARKUP), {"error": {"message": MARKUP}})
    ask(page)
    page.locator("details .token").hover()
    assert page.locator("details .token, .answer .error").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator(".chosen td").first.text_content() == MARKUP.replace(" ", "·")
    assert (page.locator("body img, body script").count(), page.title()) == (1, "Headlong playground")


def test_reasoning_is_kept_apart_and_drafts_are_marked(page):
    thinking = [chunk("<think>", "Hm", reasoning_content="Hm"), chunk("</think>", "\n")]
    script(page, *thinking, chunk("think", " so", content="think s"), chunk("!", drafted=True, content="o!"), "[DONE]")
    ask(page)
    assert page.locator("details .token").all_text_contents() == ["Hm"]
    assert page.locator(".content .token").all_text_contents() == ["think", " so", "!"]
    assert page.locator(".token.drafted").all_text_contents() == ["!"]
    assert ask(page)["messages"][1] == {"role": "assistant", "content": "think so!"}


def test_figures_are_live_and_stop_frees_the_engine(page, api):
    endless = {"ignore_eos": True, "max_tokens": None}
    page.route(f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    ask(page, wait=False)
    expect(page.locator("#batch")).to_have_text("1")
    expect(page.locator("#speed")).not_to_have_text("0")
    expect(page.locator(".token").first).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_contain_text("stopped")
    api.wait_for(running=0)
    expect(page.locator("#batch")).to_have_text("0")


def test_each_figure(page):
    stats = {"running": 3, "waiting": 2, "used_pages": 1, "total_pages": 4, "prefix_hit_tokens": 1, "prompt_tokens": 2}
    stats |= {"accepted_tokens": 3, "draft_tokens": 4, "generated_tokens": 0}
    page.route("**/stats", lambda route: route.fulfill(json=stats))
    expect(page.locator("dd")).to_have_text(["0", "3 + 2", "25%", "50%", "75%"])


def test_errors_are_shown_and_the_question_can_be_sent_again(page):
    page.get_by_label("Repetition penalty").fill("0")
    ask(page)
    expect(page.locator(".answer .error")).to_contain_text("repetition_penalty")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    script(page, chunk("Cut", content="Cut"))
    assert len(ask(page)["messages"]) == 1
    expect(page.locator(".answer .error").last).to_contain_text("connection was lost")
    page.get_by_label("API key").fill("wrong-é")
    expect(page.locator("#notice")).to_have_text("The API key is wrong.")
    page.get_by_label("API key").fill(KEY)
    expect(page.locator("#notice")).to_be_hidden()
    page.route("**/stats", lambda route: route.abort())
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")


@engine_in_a_thread()
def test_an_adapter_can_be_chosen(blank, tiny_folder, tmp_path):
    modules = {"<b>": str(save_adapter(tmp_path / "adapter", 128))}
    with serve_in_thread(tiny_folder, load_format="dummy", kv_cache_tokens=256, lora_modules=modules) as api:
        enter(blank, api).locator("#model").select_option(label="<b> (adapter)")
        assert ask(blank)["model"] == "<b>"
        expect(blank.locator("footer")).to_contain_text("6 tokens")


def test_a_narrow_screen_holds_everything(page):
    page.set_viewport_size({"width": 340, "height": 640})
    script(page, chunk("x" * 300, content="x" * 300), "[DONE]")
    ask(page, "y" * 300)
    assert page.evaluate("() => [document.documentElement.scrollWidth, scroller.scrollWidth]") == [340, 340]
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_the_docs_page_lists_the_routes_and_asks_no_other_host(blank, tiny_api):
    asked = []
    blank.on("request", lambda request: asked.append(request.url))
    blank.goto(f"{tiny_api.url}/docs")
    blank.get_by_text("Answer a conversation", exact=True).click()
    expect(blank.get_by_role("button", name="Try it out")).to_be_visible()
    assert all(url.startswith((tiny_api.url, "data:")) for url in asked)
