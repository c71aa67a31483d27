"""Compares the server with the offline engine on a GPU, with random bfloat16 weights in a Llama's shape.

  offline, served   output tokens/s for 256 requests of 128 tokens in and 256 out, all at once; the median of 3 runs.
                    Served requests are streamed from /v1/completions, each on a connection of its own.
  gap_ms            the longest wait between two events of 16 streams: alone, and while a prompt of 1 MB is sent

The tokenizer spells every token as a word, so each has text to stream. The last line holds all figures as JSON.
"""

import argparse
import asyncio
import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import tokenizers
from gpu_throughput import LLAMA_3, OPTIONS, SHAPES, WORKLOADS, tokens_per_s

from headlong import LLM

STREAMS, INPUT_LEN, OUTPUT_LEN = 256, 128, 256


def save_model(folder: Path, shape: str) -> None:
    (folder / "config.json").write_text(json.dumps(LLAMA_3 | SHAPES[shape]))
    words = {f"▁w{id}": id for id in range(LLAMA_3["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))


async def post(port: int, body: dict[str, Any]) -> tuple[bytes, list[float]]:
    """The whole reply, and when each piece of it came. It parses nothing, so that the client is not the bottleneck."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    payload = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Length: {len(payload)}\r\n\r\n"
    writer.write(head.encode() + payload)
    pieces, times = [], []
    while piece := await reader.read(2**16):
        pieces.append(piece)
        times.append(time.perf_counter())
    writer.close()
    return b"".join(pieces), times


async def stream(port: int, draw: random.Random) -> list[float]:
    body = {"prompt": draw.choices(range(10_000), k=INPUT_LEN), "max_tokens": OUTPUT_LEN, "temperature": 0}
    reply, times = await post(
        port, body | {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    )
    if b'"completion_tokens":%d' % OUTPUT_LEN not in reply:
        raise RuntimeError(f"a stream ended early: {reply[-300:]!r}")
    return times


async def served_tokens_per_s(port: int, draw: random.Random) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(stream(port, draw) for _ in range(STREAMS)))
    return STREAMS * OUTPUT_LEN / (time.perf_counter() - began)


async def longest_gap_ms(port: int, draw: random.Random, *, disturbed: bool) -> float:
    streams = asyncio.gather(*(stream(port, draw) for _ in range(16)))
    await asyncio.sleep(0.3)  # until all are decoding
    began = time.perf_counter()
    if disturbed:
        reply, _ = await post(port, {"prompt": "w17 " * 2**18})
        if b" 400 " not in reply[:15] or streams.done():
            raise RuntimeError(f"the long prompt was not refused while the streams ran: {reply[:300]!r}")
    return 1000 * max(late - early for times in await streams for early, late in pairwise(times) if early > began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    args = parser.parse_args()

    draw = random.Random(1)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items() if not isinstance(value, bool)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), args.shape)
        with LLM(folder, **OPTIONS) as llm:
            figures = {"hardware": llm.info.hardware, "offline": round(tokens_per_s(llm, WORKLOADS["batch_256"], draw))}
        command = [sys.executable, "-m", "headlong", "serve", folder, "--port=0", "--no-enable-prefix-caching", *flags]
        with tempfile.TemporaryFile("a+") as log, subprocess.Popen(command, stderr=log) as server:
            try:
                port = wait_for_port(server, log)
                gc.disable()  # a collection in this process would show as a gap
                figures["served"] = round(median(asyncio.run(served_tokens_per_s(port, draw)) for _ in range(3)))
                figures["gap_ms"] = [
                    round(asyncio.run(longest_gap_ms(port, draw, disturbed=d)), 1) for d in (False, True)
                ]
            finally:
                server.terminate()
    print(json.dumps(figures | {"ratio": round(figures["served"] / figures["offline"], 3)}))


def wait_for_port(server: subprocess.Popen[bytes], log: Any) -> int:
    while True:
        ended = server.poll() is not None
        log.seek(0)
        text = log.read()
        for line in text.splitlines():
            if '"url"' in line:
                return int(json.loads(line)["url"].rpartition(":")[2])
        if ended:
            sys.exit(text)
        time.sleep(0.2)


if __name__ == "__main__":
    main()
