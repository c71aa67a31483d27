import dataclasses
import os
import signal
import subprocess
import sys

import pytest

from headlong.cli.main import COMMANDS
from headlong.server.options import ListedModel, ServerOptions
from headlong.types.options import EngineOptions


@pytest.mark.parametrize("arguments", ["--help", "--version", *(f"{name} --help" for name in COMMANDS)])
def test_help_imports_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headlong", *arguments.split()], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "headlong.cli.main" in imported
    assert imported.isdisjoint({"torch", "numpy", "tokenizers", "fastapi", "huggingface_hub", "rich"})


@pytest.mark.parametrize("name", ["serve", "generate", "chat", "bench"])
def test_every_engine_option_is_a_flag_with_its_help(command, name):
    shown = " ".join(command(name, "--help").out.split())
    for field in dataclasses.fields(EngineOptions):
        assert f"--{field.name.replace('_', '-')}" in shown
        assert field.metadata["help"][:20] in shown or (field.name == "seed" and name != "serve")  # it has its own


def test_version(command):
    status, out, _ = command("--version")
    assert (status, out.split()[0]) == (0, "headlong")


def test_defaults_are_not_passed_on(command, served):
    assert command("serve", "m").status == 0
    assert served == [([ListedModel("m")], ServerOptions(host="127.0.0.1", port=8000))]


def test_serve_passes_on_its_flags(command, served):
    command("serve", "m", "--host", "::1", "--port", "0", "--api-key", "k", "--served-model-name", "n")
    assert served == [([ListedModel("m", {}, ["n"])], ServerOptions(host="::1", port=0, api_key=["k"]))]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--api-key a m", ["a"]),
        ("--api-key=a m", ["a"]),
        ("--allowed-origins x y --api-key a m --port 1", ["a"]),
        ("--api-key a b m", ["a", "b"]),
        ("--api-key a m --api-key b", ["a", "b"]),
        ("--served-model-name n m --api-key a b", ["a", "b"]),
        ("--api-key a b --port 1 m", ["a", "b"]),
        ("m --api-key a b,c --api-key d", ["a", "b,c", "d"]),
    ],
)
def test_the_model_may_come_before_or_after_the_keys(command, served, line, keys):
    command("serve", *line.split())
    [([listed], options)] = served
    assert (listed.model, options.api_key) == ("m", keys)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "required: MODEL"),
        (["--api-key", "secret", "--api-key", "secret2"], "required: MODEL"),
        (["m", "--api-key", "secret", ""], "a key cannot be empty"),
    ],
)
def test_a_mistake_among_the_keys_quotes_none(command, served, arguments, problem):
    status, _, err = command("serve", *arguments)
    assert (status, served) == (2, [])
    assert problem in err and "secret" not in err


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--max-model-len 64 --revision 123", {"max_model_len": 64, "revision": "123"}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--lora-modules a=x b=y=z --lora-modules c=x", {"lora_modules": {"a": "x", "b": "y=z", "c": "x"}}),
        ("--max-loras 2 --max-lora-rank 8 --max-cpu-loras 4", {"max_loras": 2, "max_lora_rank": 8, "max_cpu_loras": 4}),
        ("--quantization int8", {"quantization": "int8"}),
        ("--quantization none", {"quantization": None}),
        ("--no-enable-prefix-caching --deterministic", {"enable_prefix_caching": False, "deterministic": True}),
    ],
)
def test_engine_flags_become_typed_keywords(command, served, flags, keywords):
    command("serve", "m", *flags.split())
    assert served[0][0][0].engine == keywords


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--dtype float8", "float8 is not supported; choose from auto, float32"),
        ("--no-such-option 2", "--no-such-option"),
        ("--max-model 64", "--max-model"),
        ("--lora-modules folder", "NAME=PATH"),
        ("--lora-modules a=x a=y", "distinct names"),
        ("--port 70000", "port=70000"),
        ("--max-num-seqs 0", "max_num_seqs=0"),
        ("--gpu-memory-utilization nan", "gpu_memory_utilization=nan"),
    ],
)
def test_a_bad_flag_is_refused_by_name(command, served, flags, named):
    status, _, err = command("serve", "m", *flags.split())
    assert status != 0
    assert named in err
    assert not served


def test_an_expected_error_is_one_line(command, tmp_path):
    assert command("generate", tmp_path, "--prompt", "a") == (1, "", f"headlong: {tmp_path} has no config.json\n")


def test_a_closed_pipe_ends_quietly(tiny):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [sys.executable, "-m", "headlong", "generate", *tiny, "--prompt", "a"]
    done = subprocess.run(arguments, stdout=writing, stderr=subprocess.PIPE, text=True, timeout=120)
    os.close(writing)
    assert done.returncode == 141
    assert done.stderr.splitlines()[-1].startswith("Loaded")


def test_ctrl_c_ends_quietly(command, monkeypatch, tiny):
    monkeypatch.setattr("headlong.Executor.pull", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    status, _, err = command("generate", *tiny, "--prompt", "a")
    assert status == 130
    assert err.splitlines()[-1].startswith("Loaded")
