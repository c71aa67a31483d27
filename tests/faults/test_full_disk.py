"""A batch job whose disk fills up."""

import errno
import io
import json
import os

import pytest

from headlong.cli.batch.output import OutputFile
from headlong.cli.main import main
from tests.faults.harness import engine_in_a_thread

NUM_LINES = 12


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Cramped(io.FileIO):
    """Like a real disk, it takes as much of a write as fits, and refuses only the next."""

    def __init__(self, file, capacity):
        super().__init__(file.fileno(), "ab", closefd=False)
        self._capacity = capacity

    def write(self, content):
        room = self._capacity - os.fstat(self.fileno()).st_size
        return super().write(content[:room]) if room > 0 else no_space()


@pytest.fixture
def job(tiny_model, tmp_path, monkeypatch):
    """Runs the same job on a disk of this many bytes, and returns its exit status."""
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"prompt": f"🦒{n}", "seed": n}) + "\n" for n in range(NUM_LINES)))
    flags = ["--device", "cpu", "--threads", "1", "--max-num-seqs", "2", "--max-tokens", "8"]

    def run(target, capacity=2**30):
        monkeypatch.setattr(
            "headlong.cli.batch.output.OutputFile", lambda path, file: OutputFile(path, Cramped(file, capacity))
        )
        with engine_in_a_thread():
            return main(["generate", str(tiny_model), *flags, "--input", str(source), "--output", str(target)])

    return run


def results(path):
    return sorted(path.read_bytes().splitlines(keepends=True))


def test_a_job_resumes_after_each_full_disk_with_nothing_lost_or_doubled(job, tmp_path, capsys):
    roomy, cramped = tmp_path / "roomy", tmp_path / "cramped"
    assert job(roomy) == 0 and len(results(roomy)) == NUM_LINES
    size, first = roomy.stat().st_size, roomy.read_bytes().index(b"\n")
    kept = b""
    # No room at all, inside a result, just before its newline, just after it, twice in one place, and near the end.
    for capacity in (0, 10, first, first + 1, size // 2, size // 2, size - 2):
        assert job(cramped, capacity) == 1
        assert capsys.readouterr().err.endswith(f"in {cramped}.\nheadlong: {cramped}: No space left on device\n")
        assert cramped.stat().st_size == capacity and cramped.read_bytes().startswith(kept)
        kept = cramped.read_bytes().rpartition(b"\n")[0]
    assert job(cramped) == 0
    assert results(cramped) == results(roomy)


def test_a_disk_that_says_so_only_at_the_end_still_fails_the_job(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "fsync", no_space)
    assert job(tmp_path / "out") == 1
    assert capsys.readouterr().err.endswith(f"headlong: {tmp_path / 'out'}: No space left on device\n")
