"""Jobs of several processes, on this host or on two network namespaces, and what they leave behind."""

import contextlib
import ipaddress
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.server.harness import PATIENCE, wait_until

EXACT = {"device": "cpu", "dtype": "float32", "threads": 1, "max_num_seqs": 4}
TENSOR, PIPELINE, NUMA = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"numa_shards": 2}
LAYOUTS = {"tensor": TENSOR, "pipeline": PIPELINE, "both": TENSOR | PIPELINE, "numa": NUMA}
PROMPT, TOKENS, ENDLESS = "Once upon a time", 24, 100_000
NOTICE_SECONDS = 10  # within which a lost rank must be reported
HEADLONG = [sys.executable, "-m", "headlong"]

# It has no main guard. It prints its tokens, and then runs the code that it is given.
SCRIPT = f"""
import json, sys
from headlong import LLM, SamplingParams

def say(**fields):
    print(json.dumps(fields), flush=True)

def run_endlessly():
    [output] = llm.generate("a", SamplingParams(max_tokens={ENDLESS}, speculate="off"))
    say(error=output.error)

folder, options = sys.argv[1], json.loads(sys.argv[2])
with LLM(folder, **options) as llm:
    [output] = llm.generate({PROMPT!r}, SamplingParams(max_tokens={TOKENS}, temperature=0))
    say(tokens=output.outputs[0].token_ids)
    exec(sys.argv[3])
"""


def script(folder, options, then=""):
    return [sys.executable, "-c", SCRIPT, folder, json.dumps(EXACT | options), then]


def flags(options):
    return [word for name, value in (EXACT | options).items() for word in ("--" + name.replace("_", "-"), value)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(processes=2, hosts=1, host=0, address="127.0.0.1", port=None):
    line = f"--nproc-per-node {processes} --nnodes {hosts} --node-rank {host} --master-addr {address} --no-python"
    return [sys.executable, "-m", "torch.distributed.run", "--master-port", port or free_port(), *line.split()]


def mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI's mpirun")
    return ["env", f"MASTER_PORT={free_port()}", "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def workers_of(parent):
    """In order of rank."""
    found = {}
    for child in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "headlong.workers.worker" in (line := child.cmdline()):
                found[json.loads(line[-1])["rank"]] = child
    return [found[rank] for rank in sorted(found)]


def listeners(*processes):
    return [
        each.laddr for process in processes for each in process.net_connections() if each.status == psutil.CONN_LISTEN
    ]


def assert_on_loopback(*processes):
    assert (addresses := listeners(*processes))
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses), addresses


@contextlib.contextmanager
def promptly():
    began = time.monotonic()
    yield
    assert time.monotonic() - began < NOTICE_SECONDS


class Job:
    """A command and its descendants, with a temporary folder of their own."""

    def __init__(self, folder, *command, **variables):
        self.folder = folder
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = psutil.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                env=os.environ | {"TMPDIR": str(folder)} | {name: str(value) for name, value in variables.items()},
            )
        self._seen = {self.process}

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def members(self):
        """Those that are alive, orphans too."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))
        return [process for process in self._seen if is_alive(process)]

    def said(self, key):
        """Waits for a JSON line that has this key."""

        def find():
            alive, lines = self.members(), (self.out + self.err).splitlines(keepends=True)
            entries = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}\n")]
            values = [entry[key] for entry in entries if key in entry]
            assert values or alive, self.err
            return values

        wait_until(find)
        return find()[0]

    def finish(self):
        """Returns the exit status, once nothing is left."""
        deadline = time.monotonic() + PATIENCE
        while members := self.members():
            assert time.monotonic() < deadline, (members, self.err)
            time.sleep(0.05)
        assert not list(self.folder.glob("headlong-*"))
        return self.process.wait()

    def kill(self):
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Network:
    """Two namespaces, with a cable between them and no way out."""

    addresses = "10.77.0.1", "10.77.0.2"

    def __init__(self, stack):
        self._names = [f"headlong-{secrets.token_hex(4)}" for _ in self.addresses]
        try:
            for name in self._names:
                _ip(f"netns add {name}")
                stack.callback(_ip, f"netns delete {name}")
            _ip(f"-n {self._names[0]} link add cable type veth peer name cable netns {self._names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2, and the right to make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(self._names, self.addresses, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                _ip(f"-n {name} {command}")

    def torchrun(self, host, processes=1):
        return ["ip", "netns", "exec", self._names[host], *torchrun(processes, 2, host, self.addresses[0], 29500)]

    def unplug(self):
        _ip(f"-n {self._names[1]} link set cable down")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)
