import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from headlong.models.files import locate_model, read_json
from headlong.models.generation import read_eos_ids
from headlong.types.errors import ModelError

COMMIT = "c" * 40
SMALL = {"config.json": "{}", "tokenizer.json": "tokens", "additional_chat_templates/tool_use.jinja": "tools"}
CLUTTER = dict.fromkeys(["onnx/model.safetensors", "consolidated.safetensors", "pytorch_model.bin"], "clutter")
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})}
SHARDS = {**INDEX, "1.safetensors": "one", "2.safetensors": "two"}
PARTS = ["Q8_0/big-00001-of-00002.gguf", "Q8_0/big-00002-of-00002.gguf"]
REPOS = {
    "org/single": {**SMALL, **CLUTTER, "model.safetensors": "weights"},
    "org/sharded": SMALL | CLUTTER | SHARDS,
    "org/torn": SMALL | INDEX,
    "org/pickled": SMALL | CLUTTER,
    "org/quantized": {"model.gguf": "weights"} | dict.fromkeys(PARTS, "part"),
    "org/described": SMALL | {"model.gguf": "weights", PARTS[0]: "part"},
    "org/gated": SMALL | SHARDS,
    "org/adapter": {"adapter_config.json": "{}"},
}


class HubHandler(BaseHTTPRequestHandler):
    """Answers /api/models/REPO[/revision/REVISION] and /REPO/resolve/REVISION/FILE."""

    def do_GET(self):
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        repo = f"{owner}/{name}"
        if repo not in REPOS:
            self.reply(404, error="RepoNotFound")
        elif rest and rest[1] not in ("main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in REPOS[repo]]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}))
        elif repo == "org/gated":
            self.reply(403, error="GatedRepo")
        else:
            self.reply(200, REPOS[repo]["/".join(rest[2:])])

    do_HEAD = do_GET

    def reply(self, status, body="", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the Hub client at a local server and an empty cache. Yields a function that takes the server down."""
    server = HTTPServer(("127.0.0.1", 0), HubHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


@pytest.mark.parametrize(
    ("repo", "weights", "extra"),
    [("org/single", False, []), ("org/single", True, ["model.safetensors"]), ("org/sharded", True, SHARDS)],
)
def test_only_needed_files_are_downloaded_and_then_found_offline(hub, capfd, repo, weights, extra):
    folder = locate_model(repo, None, weights=weights)
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == {*SMALL, *extra}
    capfd.readouterr()
    assert locate_model(repo, None, weights=weights) == folder
    hub()
    assert locate_model(repo, None, weights=weights) == locate_model(repo, COMMIT, weights=weights) == folder
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("file", "fetched"), [("model.gguf", ["model.gguf"]), (PARTS[0], PARTS), (PARTS[1], PARTS)])
def test_a_gguf_file_is_downloaded_with_its_parts_and_then_found_offline(hub, file, fetched):
    path = locate_model(f"org/quantized/{file}", None, weights=True)
    snapshot = next(folder for folder in path.parents if folder.name == COMMIT)
    assert path == snapshot / fetched[0]
    assert set(snapshot.rglob("*.gguf")) == {snapshot / name for name in fetched}
    hub()
    assert locate_model(f"org/quantized/{file}", None, weights=True) == path
    (snapshot / fetched[-1]).unlink()
    with pytest.raises(ModelError, match="cannot be reached"):
        locate_model(f"org/quantized/{file}", None, weights=True)


def test_a_partial_download_is_not_used_offline(hub):
    (locate_model("org/sharded", None, weights=True) / "2.safetensors").unlink()
    hub()
    for repo in ("org/sharded", "org/single"):
        with pytest.raises(ModelError, match="cannot be reached"):
            locate_model(repo, None, weights=True)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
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
        ("org/quantized", None, f"as in org/quantized/{PARTS[0]}: {PARTS[0]}, model.gguf$"),
        ("org/described", None, "has no model.safetensors.*GGUF files.*model.gguf"),
        ("org/quantized/other.gguf", None, "has no other.gguf.*model.gguf"),
        (f"org/described/{PARTS[0]}", None, f"has no {PARTS[1]}"),
        ("org/unknown/model.gguf", None, "not a local file; org/unknown is neither"),
        ("org/pickled", None, "has no model.safetensors"),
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


def test_a_folder_whose_only_weights_are_gguf_lists_them_though_it_has_a_config(tmp_path):
    (tmp_path / "config.json").touch()
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ModelError, match=r"has no model\.safetensors.*GGUF files.*model\.gguf"):
        locate_model(tmp_path, None, weights=True)
    assert locate_model(tmp_path, None, weights=False) == tmp_path
    (tmp_path / "pytorch_model.bin").touch()
    assert locate_model(tmp_path, None, weights=True, drafter=True) == tmp_path
    (tmp_path / "model.safetensors").touch()
    assert locate_model(tmp_path, None, weights=True) == tmp_path


def test_a_local_folder_is_used_as_it_is(tmp_path):
    (tmp_path / "config.json").touch()
    assert locate_model(tmp_path, None, weights=True) == locate_model(str(tmp_path), None, weights=False) == tmp_path


def test_read_json_tolerates_a_bom(tmp_path):
    (tmp_path / "a.json").write_text('{"é": 1}', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (b"{", "not valid"), (b"\xff", "not valid"), (b"[]", "JSON object")]
)
def test_read_json_names_the_bad_file(tmp_path, content, cause):
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"a\.json .*{cause}"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize(("model", "generation", "ids"), [(0, [2, 3], {0, 2, 3}), ([1], None, {1}), (None, -1, set())])
def test_eos_ids_come_from_both_configs(tmp_path, model, generation, ids):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": model}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert read_eos_ids(tmp_path) == ids


def test_an_eos_id_must_be_an_integer(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ModelError, match="eos_token_id"):
        read_eos_ids(tmp_path)
