import os
import subprocess
import sys

import pytest

H100_SHARED_MEMORY = 227 * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")
def test_the_triton_kernels_compile_for_an_h100(pytestconfig):
    """The interpreter runs code that the compiler refuses."""
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", "90", "bfloat16"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    names, needs = zip(*map(str.split, run.stdout.splitlines()), strict=True)
    assert {"_attend_tiles", "_branch", "_find_bands", "_integer_row", "_tiles", "_move_cells", "_multiply"} <= set(
        names
    )
    assert max(map(int, needs)) <= H100_SHARED_MEMORY
