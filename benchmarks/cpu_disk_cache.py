"""Measures the time to the first token of a long prompt on a CPU: with an empty kv_cache_dir, and after a restart.

Before each restart the pages are dropped from the system's file cache, so that they are read from the disk.
"""

import os
import random
import tempfile
import time
from pathlib import Path

from common import SMOL_360M, make_parser, random_prompts, spread
from timing import run_batch

from headlong import LLM


def drop_from_file_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=SMOL_360M)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    args, draw, ratios = parser.parse_args(), random.Random(1), []
    for _ in range(args.rounds):
        prompts, runs = random_prompts(draw, 1, args.tokens), []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                with LLM(args.model, device="cpu", kv_cache_dir=folder) as llm:
                    runs.append(run_batch(llm, prompts, [1]))
                    closing = time.perf_counter()
                closing, files = time.perf_counter() - closing, list(Path(folder).glob("*/*/*"))
                for path in files:
                    drop_from_file_cache(path)
                size = sum(path.stat().st_size for path in files)
                print(f"first token in {runs[-1][0]:.2f} s, closed in {closing:.2f} s with {size / 1e6:.0f} MB on disk")
        if runs[0][1] != runs[1][1]:
            raise RuntimeError("the restart changed the token")
        ratios.append(runs[0][0] / runs[1][0])
    print(f"{spread(ratios, 1)} times sooner after a restart")


if __name__ == "__main__":
    main()
