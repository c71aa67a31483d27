"""Embeds passages of mixed length with all-MiniLM-L6-v2 on a CPU, beside sentence-transformers and ONNX Runtime.

All compute in float32, and each is timed from the texts to their normalized vectors. A passage has 1 to 11 sentences.
The peers sort the passages by length, and first try each batch size on a fifth of them to keep the fastest.

The sides then take turns in each round. The last line holds, as JSON, the median seconds, the medians of each peer's
time over ours, and how far its vectors are from ours. It needs `pip install sentence-transformers onnxruntime`.
"""

import argparse
import functools
import json
import os
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any, TypeAlias

import numpy as np
import torch
from common import make_parser
from huggingface_hub import hf_hub_download
from prompts import BEES, FERRY
from tokenizers import Tokenizer

from headlong import LLM

Embed: TypeAlias = Callable[..., Any]  # from texts, and for a peer a batch size, to their vectors

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_LENGTH = 256
SENTENCES = [sentence.rstrip(".") + "." for text in (FERRY, BEES) for sentence in text.split(". ")]


def sentence_transformers(threads: int) -> Embed:
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)


def onnx_runtime(threads: int) -> Embed:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)

    def embed(texts: list[str], size: int) -> Any:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(texts)), key=lambda index: -len(tokens[index])), [None] * len(texts)
        for batch in (order[first : first + size] for first in range(0, len(order), size)):
            ids, mask = np.zeros((2, len(batch), len(tokens[batch[0]])), np.int64)
            for row, index in enumerate(batch):
                ids[row, : len(tokens[index])], mask[row, : len(tokens[index])] = tokens[index], 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            for index, states in zip(batch, session.run(None, inputs)[0], strict=True):
                total = states[: len(tokens[index])].sum(0)
                vectors[index] = total / np.linalg.norm(total)
        return vectors

    return embed


PEERS = {"sentence_transformers": sentence_transformers, "onnx_runtime": onnx_runtime}


def timed(embed: Embed, texts: list[str]) -> tuple[float, Any]:
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, np.array(vectors)


def fastest_size(peer: str, embed: Embed, texts: list[str], sizes: list[int]) -> int:
    embed(texts[: sizes[0]], sizes[0])  # or the first size would pay for reading the weights
    seconds = {size: timed(functools.partial(embed, size=size), texts)[0] for size in sizes}
    print(peer, "by batch size:", {size: round(value, 2) for size, value in seconds.items()}, flush=True)
    return min(seconds, key=seconds.__getitem__)


def measure(llm: LLM, args: argparse.Namespace) -> dict[str, Any]:
    draw = random.Random(0)
    texts = [" ".join(draw.choices(SENTENCES, k=draw.randint(1, 11))) for _ in range(args.passages)]

    def ours(texts: list[str]) -> Any:
        return [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False, truncate_prompt_tokens=MAX_LENGTH)]

    ours(texts[:8])
    sides, sizes, before = {"headlong": ours}, {}, llm.stats().prompt_tokens
    for peer in args.peers:
        embed = PEERS[peer](args.threads)
        sizes[peer] = fastest_size(peer, embed, texts[::5], args.batch_sizes)
        sides[peer] = functools.partial(embed, size=sizes[peer])
    rounds, vectors = [], {}
    for _ in range(args.rounds):
        rounds.append(seconds := {})
        for side, embed in sides.items():
            seconds[side], vectors[side] = timed(embed, texts)
        print({side: round(value, 2) for side, value in seconds.items()}, flush=True)
    return {
        "hardware": llm.info.hardware,
        "passages": len(texts),
        "tokens": (llm.stats().prompt_tokens - before) // args.rounds,
        "batch_sizes": sizes,
        "seconds": {side: round(median(each[side] for each in rounds), 2) for side in sides},
        "ratios": {peer: round(median(each[peer] / each["headlong"] for each in rounds), 2) for peer in args.peers},
        "largest_differences": {peer: float(abs(vectors[peer] - vectors["headlong"]).max()) for peer in args.peers},
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8, 32], help="for the peers to try")
    args = parser.parse_args()
    with LLM(MODEL, device="cpu", dtype="float32", threads=args.threads) as llm:
        print(json.dumps(measure(llm, args)))


if __name__ == "__main__":
    main()
