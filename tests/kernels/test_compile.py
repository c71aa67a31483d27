import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")


def most_shared_memory(root, capability):
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", capability, "bfloat16"]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    names, needs = zip(*map(str.split, run.stdout.splitlines()), strict=True)
    assert {"attend_tiles", "merge_tiles", "attend_single_rows", "merge_single_rows"} <= set(names)
    assert {"_branch", "_packed_row", "_tiles", "_multiply", "_recur", "_move_log"} <= set(names)
    return max(map(int, needs))


def test_the_triton_kernels_compile_for_an_h100(pytestconfig):
    """The interpreter runs code that the compiler refuses."""
    assert most_shared_memory(pytestconfig.rootpath, "90") <= 227 << 10
