"""Downloads, against a mock of the Hub on loopback."""

import hashlib
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from headlong import LLM, LoRARequest, RequestError
from headlong.api.client import find_files
from headlong.api.memory import Memory
from headlong.loader.files import download_adapter, locate_model
from headlong.types.errors import ModelError, OptionError
from headlong.types.options import EngineOptions

COMMIT, NEWER = "c" * 40, "d" * 40
SMALL = {
    "config.json": "{}",
    "generation_config.json": "defaults",
    "processor_config.json": "features",
    "tokenizer.json": "tokens",
    "tokenizer_config.json": "names",
    "additional_chat_templates/tool_use.jinja": "tools",
}
CLUTTER = dict.fromkeys(["onnx/model.safetensors", "consolidated.safetensors", "pytorch_model.bin"], "clutter")
CLUTTER |= {"tiktoken.model": "clutter beside a tokenizer.json", "modeling_own.py": "code"}
CLUTTER |= dict.fromkeys(["vocab.json", "merges.txt"], "clutter beside a tokenizer.json")
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})}
SHARDS = {**INDEX, "1.safetensors": "one", "2.safetensors": "two"}
MTP_APART = {"model.safetensors": "weights", "model_mtp.safetensors": "layer"}
MTP_APART |= {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", MTP_APART, strict=True))})}
PARTS = ["Q8_0/big-00001-of-00002.gguf", "Q8_0/big-00002-of-00002.gguf"]
TAGGED = [
    *(f"m-{tag}.gguf" for tag in ("BF16", "Q4_K", "Q4_K_M", "Q4_K_M-old", "UD-Q4_K_M", "UD-Q4_K_XL", "mtp-Q5_0")),
    *("m.q3_k_s.GGUF", "m_q4_1.gguf", "old/m-Q4_K.gguf"),
    *(f"m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
    *("IQ4_XS/model.gguf", "3b-Q6_K.gguf", "7b-Q6_K.gguf", "torn-Q5_K_S-00002-of-00002.gguf", *PARTS),
    *("mmproj-F16.gguf", "m-mmproj-Q8_0.gguf", "imatrix-Q8_0.gguf", "mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf"),
]
SIZES = {"1.safetensors": 9 * 10**9, "2.safetensors": 7 * 10**9, "m-BF16.gguf": 16 * 10**9}  # as they are listed
REPOS = {
    "org/tagged": dict.fromkeys(TAGGED, "weights"),
    "org/lone": dict.fromkeys(["m-Q5_K_M.gguf", "mmproj-Q8_0.gguf"], "weights"),
    "org/single": {**SMALL, **CLUTTER, "model.safetensors": "weights"},
    "org/sharded": SMALL | CLUTTER | SHARDS,
    "org/large": SMALL | SHARDS | {"config.json": '{"dtype": "bfloat16", "num_experts": 8}'},
    "org/mtp": SMALL | MTP_APART,
    "org/kimi": dict.fromkeys(["config.json", "tiktoken.model"], "{}"),
    "org/bart": dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors"], "{}"),
    "org/torn": SMALL | INDEX,
    "org/pickled": SMALL | CLUTTER,
    "org/opt": dict.fromkeys(["config.json", "vocab.json", "merges.txt", "pytorch_model.bin", "tf_model.h5"], "{}"),
    "org/quantized": {"model.gguf": "weights"} | dict.fromkeys(PARTS, "part"),
    "org/described": SMALL | {"model.gguf": "weights", PARTS[0]: "part"},
    "org/gated": SMALL | SHARDS,
    "org/lora": dict.fromkeys(["adapter_config.json", "adapter_model.bin", "chat_template.jinja", "README.md"], "{}"),
    "org/adapter": {"adapter_config.json": "{}"},
}


class HubHandler(BaseHTTPRequestHandler):
    """Answers /api/models/REPO[/revision/REVISION], /api/models/REPO/tree/REVISION and /REPO/resolve/REVISION/FILE."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        owner, name, *rest = path.removeprefix("/api/models").split("/")[1:]
        repo, revision = f"{owner}/{name}", rest[1] if rest else "main"
        self.commit = {"main": self.server.main, "v1": COMMIT}.get(revision, revision)
        if faults := next(
            (left for end, left in self.server.faults.items() if f"{self.command} {path}".endswith(end)), 0
        ):
            self.reply(faults.pop())
        elif repo not in REPOS:
            self.reply(404, error="RepoNotFound")
        elif self.commit not in (COMMIT, NEWER):
            self.reply(404, error="RevisionNotFound")
        elif "/tree/" in path:
            self.reply(200, json.dumps([{"type": "file", "path": file, "size": 1, "oid": "0"} for file in REPOS[repo]]))
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file, "size": self.server.list_size(file)} for file in REPOS[repo]]
            self.reply(200, json.dumps({"id": repo, "sha": self.commit, "siblings": siblings}))
        elif repo == "org/gated":
            self.reply(403, error="GatedRepo")
        else:
            self.reply(200, REPOS[repo]["/".join(rest[2:])] + " " * (self.commit == NEWER))

    do_HEAD = do_GET

    def reply(self, status, body="", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.main = COMMIT
        self.faults = {}  # by the end of "METHOD path", the statuses to answer with first
        self.waits = []
        self.list_size = lambda file: SIZES.get(file, 1)

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the Hub's client at the mock and at an empty cache. Waits only move the clock."""
    server, clock = Hub(), time.monotonic
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    fake = SimpleNamespace(
        **vars(time) | {"sleep": server.waits.append, "monotonic": lambda: clock() + sum(server.waits)}
    )
    for module in ("headlong.loader.hub", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", fake)
    yield server
    server.stop()


def test_older_files_are_fetched_where_there_are_no_newer(hub):
    folder = locate_model("org/opt", None, weights=True)
    assert {path.name for path in folder.iterdir()} == REPOS["org/opt"].keys() - {"tf_model.h5"}


def test_only_a_lora_request_may_name_an_adapter_on_the_hub(hub, tiny_model, tmp_path):
    with LLM(tiny_model, device="cpu", threads=1, download_dir=str(tmp_path / "mine")) as llm:
        with pytest.raises(RequestError, match="neither a registered adapter nor a folder"):
            llm.get_tokenizer("org/lora")
        assert llm.get_tokenizer(LoRARequest("a", 1, "org/lora")).chat_template.source(tools=False) == "{}"
        with pytest.raises(RequestError, match=r"org/adapter has no adapter_model\.safetensors"):
            llm.generate("a", lora_request=LoRARequest("b", 2, "org/adapter"))
    assert list(tmp_path.glob("mine/**/adapter_model.bin"))


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("headlong")]


@pytest.mark.parametrize(
    ("model", "memory", "problem"),
    [
        ("org/large", Memory(10**10, []), r"16.0 GB, and 10.0 GB of memory .* quantization=int8 \(8.5 GB\), or quant"),
        (
            "org/large",
            Memory(10**11, [4 * 10**9] * 8),
            "3.7 GB of GPU .* Try tensor_parallel_size=8, or cpu_experts, or d",
        ),
        ("org/tagged:BF16", Memory(10**10, []), "16.0 GB.* Try a smaller model"),
    ],
)
def test_weights_that_cannot_fit_are_not_downloaded(hub, monkeypatch, tmp_path, model, memory, problem):
    monkeypatch.setattr(Memory, "measure", lambda cards: memory)
    with pytest.raises(OptionError, match=problem):
        find_files(model, EngineOptions())
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.gguf")]
    assert find_files(model, EngineOptions(quantization="int4", tensor_parallel_size=2))[0].exists()


def test_sizes_that_a_mirror_does_not_list_are_asked_for(hub, monkeypatch, tmp_path):
    hub.list_size = lambda file: None
    monkeypatch.setattr(Memory, "measure", lambda cards: Memory(5, []))  # the two shards have three bytes each
    with pytest.raises(OptionError, match="does not fit"):
        find_files("org/large", EngineOptions())
    assert not [*tmp_path.rglob("*.safetensors")]


def test_all_that_the_options_name_goes_to_download_dir_and_is_logged(hub, tmp_path, caplog, capfd):
    given = {"tokenizer": "org/pickled", "draft_model": "org/bart", "lora_modules": {"a": "org/lora"}}
    with caplog.at_level(logging.INFO, "headlong"):
        folder, options = find_files(
            "org/single", EngineOptions(download_dir=str(tmp_path / "own"), hf_token="t", **given)
        )
    for path in (folder, options.tokenizer, options.draft_model, options.lora_modules["a"]):
        assert Path(path).is_relative_to(tmp_path / "own") and any(Path(path).iterdir())
    assert not (tmp_path / "cache").exists() and options.hf_token is None
    assert sum(line.startswith("Downloading org/") for line in said(caplog)) == 4
    assert "\r" not in capfd.readouterr().err  # no progress bar, as this is no terminal
    hub.stop()
    assert find_files("org/single", EngineOptions(download_dir=str(tmp_path / "own")))[0] == folder


def test_code_is_downloaded_when_it_is_trusted(hub):
    assert not (locate_model("org/single", None, weights=False) / "modeling_own.py").exists()
    assert (locate_model("org/single", None, weights=False, code=True) / "modeling_own.py").exists()


def test_a_tiktoken_model_is_downloaded_if_there_is_no_tokenizer_json(hub):
    assert (locate_model("org/kimi", None, weights=False) / "tiktoken.model").exists()


@pytest.mark.parametrize(
    ("repo", "weights", "extra"),
    [
        ("org/single", False, []),
        ("org/single", True, ["model.safetensors"]),
        ("org/sharded", True, SHARDS),
        ("org/mtp", True, MTP_APART),
    ],
)
def test_only_needed_files_are_downloaded_and_then_found_offline(hub, capfd, repo, weights, extra):
    folder = locate_model(repo, None, weights=weights)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == {*SMALL, *extra}
    capfd.readouterr()
    assert locate_model(repo, None, weights=weights) == folder
    assert capfd.readouterr() == ("", "")
    hub.stop()
    assert locate_model(repo, None, weights=weights) == locate_model(repo, COMMIT, weights=weights) == folder


@pytest.mark.parametrize(
    ("name", "fetched"),
    [
        ("org/quantized/model.gguf", ["model.gguf"]),
        ("hf.co/org/quantized/model.gguf", ["model.gguf"]),
        (f"org/quantized/{PARTS[0]}", PARTS),
        (f"org/quantized/{PARTS[1]}", PARTS),
        ("org/tagged:q8_0", PARTS),
        ("org/tagged:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("huggingface.co/org/tagged:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("hf.co/org/tagged", ["m-Q4_K_M.gguf"]),
        ("org/quantized:latest", PARTS),
        ("org/lone:latest", ["m-Q5_K_M.gguf"]),
    ],
)
def test_a_gguf_file_is_downloaded_with_its_parts_and_then_found_offline(hub, name, fetched):
    path = locate_model(name, None, weights=True)
    snapshot = next(folder for folder in path.parents if folder.name == COMMIT)
    assert path == snapshot / fetched[0]
    assert set(snapshot.rglob("*.gguf")) == {snapshot / name for name in fetched}
    hub.stop()
    assert locate_model(name, None, weights=True) == path
    (snapshot / fetched[-1]).unlink()
    with pytest.raises(ModelError, match="cannot be reached"):
        locate_model(name, None, weights=True)


def test_offline_no_other_quantization_stands_in_for_a_tag(hub):
    locate_model("org/tagged:UD-Q4_K_M", None, weights=True)
    hub.stop()
    with pytest.raises(ModelError, match="no whole copy"):
        locate_model("org/tagged:Q4_K_M", None, weights=True)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k", "m-Q4_K.gguf"),
        ("Q4_K_M-old", "m-Q4_K_M-old.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("ud-q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("Q3_K_S", "m.q3_k_s.GGUF"),
        ("Q4_1", "m_q4_1.gguf"),
        ("Q5_0", "m-mtp-Q5_0.gguf"),
        ("IQ4_XS", "IQ4_XS/model.gguf"),
        ("7b-Q6_K", "7b-Q6_K.gguf"),
        ("m-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
    ],
)
def test_a_tag_names_one_file_in_a_folder_too(tmp_path, tag, file):
    for name in TAGGED:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert locate_model(f"{tmp_path}:{tag}", None, weights=True) == tmp_path / file


def test_a_partial_download_is_not_used_offline(hub):
    (locate_model("org/sharded", None, weights=True) / "2.safetensors").unlink()
    hub.stop()
    for repo in ("org/sharded", "org/single"):
        with pytest.raises(ModelError, match="cannot be reached"):
            locate_model(repo, None, weights=True)


def test_offline_mode_is_quiet_with_a_copy_and_named_without(hub, monkeypatch, caplog):
    folder = locate_model("org/sharded", None, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_model("org/sharded", None, weights=True) == folder and not said(caplog)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        locate_model("org/single", None, weights=True)


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("", None, "empty"),
        ("./absent", None, "does not exist"),
        (Path("org/single"), None, "does not exist"),
        ("empty", None, "has no config.json"),
        ("drafter", None, "training has not finished; repeat its `headlong train-drafter`"),
        ("org/adapter", None, "an adapter, which goes in lora_modules"),
        ("local", "main", "local folder"),
        ("local/config.json", None, "is a file"),
        ("absent.gguf", None, "does not exist"),
        ("model.gguf", "main", "local file"),
        (".", None, "no config.json; name one of its GGUF files, as in ./model.gguf"),
        ("org/unknown", None, "neither a folder nor a model"),
        ("org/bad--name", None, "neither a folder nor a model"),
        ("org/gated", None, "is gated"),
        ("org/single", "v9", "no revision 'v9'"),
        ("org/quantized", None, "as in org/quantized:Q8_0: Q8_0, model.gguf$"),
        ("org/lone:Q8_0", None, "no GGUF model with the tag Q8_0.*as in org/lone:Q5_K_M: Q5_K_M$"),
        ("org/tagged:F16", None, "tag F16.*org/tagged:Q8_0: 3b-Q6_K.gguf, 7b-Q6_K.gguf, IQ4_XS, Q8_0, .*UD-Q4_K_XL"),
        ("org/tagged:Q6_K", None, "could be any of 3b-Q6_K.gguf, 7b-Q6_K.gguf; name one, as in org/tagged/3b"),
        ("org/tagged:Q5_K_S", None, "has no torn-Q5_K_S-00001-of-00002.gguf"),
        ("org/tagged:Q4_K_M", "v9", "no revision 'v9'"),
        ("org/single:Q4_K_M", None, "has no GGUF model"),
        ("org/unknown:Q4_K_M", None, "neither a folder nor a model"),
        ("local:Q4_K_M", "main", "local folder"),
        ("org/described", None, "has no model.safetensors.*GGUF files.*model.gguf"),
        ("org/quantized/other.gguf", None, "has no other.gguf.*model.gguf"),
        (f"org/described/{PARTS[0]}", None, f"has no {PARTS[1]}"),
        ("org/unknown/model.gguf", None, "not a local file; org/unknown is neither"),
        ("org/kimi", None, "has no model.safetensors.*nor a pytorch_model.bin"),
        ("org/torn", None, "lacks 1.safetensors"),
    ],
)
def test_failures_name_their_cause_in_one_line(hub, tmp_path, monkeypatch, model, revision, cause):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("drafter/unfinished").mkdir(parents=True)
    Path("local").mkdir()
    Path("local/config.json").touch()
    Path("model.gguf").touch()
    with pytest.raises(ModelError, match=cause) as caught:
        locate_model(model, revision, weights=True)
    assert "\n" not in str(caught.value)


def test_pickles_that_are_refused_are_not_downloaded(hub):
    with pytest.raises(ModelError, match=r"org/pickled has pickled weights \(pytorch_model.bin\)"):
        locate_model("org/pickled", None, weights=True, pickles=False)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.bin"))
    assert (locate_model("org/single", None, weights=True, pickles=False) / "model.safetensors").exists()


KINDS = {
    "folder": ("org/sharded", {"weights": True}, "2.safetensors"),
    "small file": ("org/single", {"weights": True}, "generation_config.json"),
    "dummy": ("org/single", {"weights": False}, "generation_config.json"),
    "drafter": ("org/pickled", {"weights": True, "drafter": True}, "pytorch_model.bin"),
    "gguf": (f"org/quantized/{PARTS[0]}", {"weights": True}, PARTS[1]),
    "gguf by tag": ("org/tagged:Q8_0", {"weights": True}, PARTS[1]),
}
each_kind = pytest.mark.parametrize(("model", "keywords", "file"), KINDS.values(), ids=KINDS)


@each_kind
def test_a_folder_that_lacks_a_file_is_never_used(hub, monkeypatch, model, keywords, file):
    hub.faults[file] = [500] * 1000
    with pytest.raises(ModelError, match=f"no whole copy.*{file} with status 500"):
        locate_model(model, None, **keywords)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, COMMIT):
        with pytest.raises(ModelError, match="no whole copy"):
            locate_model(model, revision, **keywords)


@each_kind
def test_a_failed_update_leaves_the_older_copy_in_use(hub, monkeypatch, caplog, model, keywords, file):
    older = locate_model(model, None, **keywords)
    hub.main, hub.faults[file] = NEWER, [503] * 1000
    assert locate_model(model, None, **keywords) == older
    assert said(caplog)[-1].endswith(f"status 503; using the cached copy of commit {COMMIT[:12]}")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate_model(model, None, **keywords) == older
        assert [ref.read_text() for ref in Path(constants.HF_HUB_CACHE).glob("*/refs/main")] == [COMMIT]
    hub.faults.clear()
    assert NEWER in (newer := locate_model(model, None, **keywords)).parts
    hub.stop()
    assert locate_model(model, None, **keywords) == newer


def test_the_older_copy_is_found_after_the_branch_moved_for_other_files(hub):
    older = locate_model("org/single", None, weights=True)
    hub.main = NEWER
    assert locate_model("org/single", None, weights=False).name == NEWER
    hub.stop()
    assert locate_model("org/single", None, weights=True) == older


def test_an_adapter_comes_with_its_template(hub):
    names = {path.name for path in download_adapter("org/lora", None).iterdir()}
    assert names == {"adapter_config.json", "adapter_model.bin", "chat_template.jinja"}
    with pytest.raises(ModelError, match=r"has no adapter_model\.safetensors"):
        download_adapter("org/adapter", None)


def test_one_revision_never_stands_in_for_another(hub):
    locate_model("org/single", "v1", weights=True)
    hub.main = NEWER
    locate_model("org/single", None, weights=False)
    hub.stop()
    for revision in (None, NEWER, "v2"):
        with pytest.raises(ModelError, match="no whole copy"):
            locate_model("org/single", revision, weights=True)


def test_a_copy_without_a_listing_needs_its_tokenizer(hub):
    for name in ("config.json", "model.safetensors"):
        folder = Path(huggingface_hub.hf_hub_download("org/single", name)).parent
    hub.faults["/api/models/org/single"] = [403]
    with pytest.raises(ModelError, match="no whole copy"):
        locate_model("org/single", None, weights=True)
    assert (locate_model("org/single", None, weights=True) / "tokenizer.json").exists()
    hub.stop()
    assert locate_model("org/single", None, weights=True) == folder


def test_a_mirror_need_not_serve_listings(hub):
    hub.faults[f"/tree/{COMMIT}"] = [404] * 1000
    folder = locate_model("org/sharded", None, weights=True)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == {*SMALL, *SHARDS}
    hub.stop()
    assert locate_model("org/sharded", None, weights=True) == folder


def test_a_copy_that_the_release_cached_is_found_offline(hub, monkeypatch):
    """It fetched file by file, and so recorded neither a listing nor which files the repository lacks."""
    for name in REPOS["org/bart"]:
        folder = Path(huggingface_hub.hf_hub_download("org/bart", name)).parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_model("org/bart", None, weights=True) == folder


@pytest.mark.parametrize("status", [429, 502])
@pytest.mark.parametrize(
    "request_end",
    ["/api/models/org/single", f"/tree/{COMMIT}"]
    + [f"{method} /org/single/resolve/{COMMIT}/model.safetensors" for method in ("HEAD", "GET")]
    + ["HEAD /org/single/resolve/main/config.json"],
)
def test_a_busy_hub_is_asked_again(hub, request_end, status):
    hub.faults[request_end] = [status] * 3
    folder = locate_model("org/single", None, weights=True)
    assert (folder / "model.safetensors").read_text() == "weights"
    assert hub.waits and not hub.faults[request_end]
    hub.stop()
    assert locate_model("org/single", None, weights=True) == folder


@pytest.mark.parametrize("request_end", ["/api/models/org/single", "tokenizer.json"])
@pytest.mark.parametrize(
    ("status", "cause"), [(401, "HF_TOKEN"), (403, "403 .access is denied"), (404, "404 .not found")]
)
def test_a_refusal_is_named_and_not_retried(hub, request_end, status, cause):
    hub.faults[request_end] = [status] * 1000
    with pytest.raises(ModelError, match=cause):
        locate_model("org/single", None, weights=True)
    assert not hub.waits
