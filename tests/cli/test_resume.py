import json
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from headlong import OptionError
from headlong.cli.batch.fingerprints import Setup, identify_line, identify_setup
from headlong.cli.batch.lines import Line
from headlong.cli.batch.output import open_output
from headlong.cli.batch.records import Defaults
from headlong.cli.batch.results import encode, refusal_fields
from headlong.types.options import EngineOptions
from tests.cli.adapters import save_adapter
from tests.server.harness import PATIENCE, wait_until
from tests.tiny import edit_json

PROMPTS = ["one", "twö", "three"]


def result(number, setup=None):
    fields = refusal_fields(['🦒 "}\n\x01', {"a": -1.5e-30}, True], "no") | {"error": None}
    return encode(setup or Setup("m", "o"), Line(number, PROMPTS[number - 1]), fields)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text("\n".join(PROMPTS))
    return tmp_path / "in"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def finish(source, target):
    """Appends the missing results to a file with this content, and returns their numbers."""

    def run(content):
        target.write_bytes(content)
        with open_output(target, source) as output:
            missing = [number for number in (1, 2, 3) if number not in output.earlier.inputs]
            for number in missing:
                output.append(result(number))
        return missing

    return run


def test_a_file_cut_at_any_byte_is_completed(finish, target):
    whole = result(1) + result(2) + result(3)
    for size in range(len(whole) - 1):
        missing = finish(whole[:size])
        assert (target.read_bytes(), len(missing)) == (whole, 3 - whole[: size + 1].count(b"\n"))


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + (result(3) + b"\n \n" + result(1)).replace(b"\n", b"\r\n"),
        (result(1) + result(3)).replace(b"\n", b"\r"),
        result(1) + json.dumps(json.loads(result(3)), sort_keys=True).encode(),
        result(1) + result(3) + result(2)[:50] + b"\r\n\r\n",
        result(1) + result(3) + result(2)[:50] + b"\0" * 99,
        result(1) + result(3)[:-1] + b"\x1a",
        result(1) + result(3).replace(b'"line":3', b'"line":3.0'),
    ],
)
def test_a_file_that_was_saved_again_is_resumed(finish, target, content):
    assert finish(content) == [2]
    assert sorted(json.loads(line)["line"] for line in target.read_bytes().splitlines() if line.strip()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"notes", "is not empty"),
        (b'{"version":1}', "is not empty"),
        (b"\0" * 99, "not a file of results"),
        (result(1) + result(2)[:-2] + b",}\n", "not a result at line 2"),
        (result(1) + b"notes", "not a result at line 2"),
        (result(1)[:-1] + result(2), "is not empty"),
        (result(1)[:50] + b"\n" + result(2), "damaged at line 1"),
        (result(1).replace(b'"version":1', b'"version":2'), "version 2"),
        (result(1).decode().encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_any_other_file_is_left_alone(finish, target, content, problem):
    with pytest.raises(OptionError, match=problem):
        finish(content)
    assert target.read_bytes() == content


def test_a_second_job_is_refused(command, tiny, source, target):
    with open_output(target, source):
        status, _, err = command("generate", *tiny, "--input", source, "--output", target)
    assert (status, "being written by another job" in err) == (1, True)


def test_only_the_same_job_resumes(command, tiny, model, source, target, tmp_path):
    def run(*flags):
        return command("generate", *tiny, "--input", source, "--output", target, "--max-tokens", 2, *flags)

    source.write_text('{"prompt": "a"}\n{"prompt": 5}\n')
    assert run().status == 1
    kept = target.read_bytes()
    tiny[0] = shutil.copytree(model, tmp_path / "moved")
    source.write_bytes(source.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert run("--max-num-seqs", 1) == (1, "", f"{target} has 2 results, of which 1 failed; 0 lines are left.\n")
    assert "other sampling flags" in run("--seed", 1).err
    edit_json(tiny[0] / "config.json", rope_theta=5)
    assert "another model" in run().err
    for other in ('{"prompt": "a"}\n{"prompt": "b"}\n', '{"prompt": "a"}\n'):
        source.write_text(other)
        assert "another input: line 2 " in run().err
    assert target.read_bytes() == kept


def test_weights_and_adapters_are_told_apart_by_content(model, tmp_path):
    def identify(weights, seed):
        (model / "model.safetensors").write_bytes(bytes(2**22) + weights * 2**16 + bytes(2**22))
        adapter = save_adapter(tmp_path / str(len(list(tmp_path.iterdir()))), 64, seed)
        options = EngineOptions(lora_modules={"a": str(adapter)})
        return identify_setup(str(model), options, Defaults("", None, {}), "text").model

    assert identify(b"a", 1) == identify(b"a", 1) not in (identify(b"b", 1), identify(b"a", 2))


def test_fingerprints_stay_what_kept_results_have(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    setup = identify_setup(str(tmp_path), EngineOptions(), Defaults("", None, {"seed": 1}), "text")
    assert (setup.model, setup.options, identify_line(Line(1, "é"))) == ("54b7ed612372", "82303573033a", "fd327df7a50a")


def test_fingerprints_cover_the_layouts_that_change_bits(tmp_path):
    def identify(**layout):
        return identify_setup(
            str(tmp_path), EngineOptions(load_format="dummy", **layout), Defaults("", None, {}), "text"
        )

    (tmp_path / "config.json").write_text("{}")
    assert identify() == identify(numa_shards=1) == identify(pipeline_parallel_size=2)
    assert len({identify(), identify(numa_shards=2), identify(tensor_parallel_size=2)}) == 3


def test_a_job_outlasts_every_kind_of_interruption(tiny, source, target):
    def line(number):
        body = {"prompt": str(number), "max_tokens": 100}
        return (
            {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body} if number % 2 else body
        )

    def run(interrupt=None, **options):
        """Checks that what had been finished is untouched, and returns the exit status and the messages."""
        kept = target.read_bytes().rpartition(b"\n")[0]
        arguments = ["generate", *tiny, "--input", source, "--output", target, "--max-num-seqs", "1"]
        with subprocess.Popen([sys.executable, "-m", "headlong", *arguments], stderr=subprocess.PIPE, **options) as job:
            try:
                if interrupt:
                    wait_until(lambda: target.read_bytes().count(b"\n") > kept.count(b"\n") + 2 or job.poll())
                    interrupt(job)
                err = job.communicate(timeout=PATIENCE)[1].decode()
            finally:
                job.kill()
        assert target.read_bytes().startswith(kept)
        assert "Traceback" not in err
        return job.returncode, err

    def fill_disk(job):
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (target.stat().st_size + 2000,) * 2)

    def kill_engine(job):
        for child in psutil.Process(job.pid).children():
            child.kill()

    source.write_text("".join(json.dumps(line(number)) + "\n" for number in range(200)))
    target.touch()
    assert run(lambda job: job.send_signal(signal.SIGINT))[0] == 130
    assert run(lambda job: job.kill())[0] == -signal.SIGKILL
    assert run(kill_engine)[0] == 1
    assert run(fill_disk)[1].endswith(f"headlong: {target}: File too large\n")
    assert run()[0] == 0
    assert sorted(json.loads(each)["line"] for each in target.read_bytes().splitlines()) == list(range(1, 201))
