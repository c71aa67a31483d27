"""Measures SmolVLM's time to the first token on a CPU, beside transformers, both in float32.

Each side gets a JPEG file's bytes and a question, so decoding and resizing count. Every round has a new picture, which
no cache holds, and the sides take turns. They must choose the same token.

The last line holds, as JSON, the median seconds, and the median of transformers' time over ours.
"""

import io
import json
import os
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
import transformers
from common import interleave, make_parser
from PIL import Image

from headlong import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_chat(width: int, height: int, seed: int) -> list[dict]:
    """Its picture has smooth patches of colour, and so about the size of a photograph."""
    patches = np.random.default_rng(seed).integers(0, 256, (height // 16, width // 16, 3), dtype=np.uint8)
    Image.fromarray(patches).resize((width, height)).save(file := io.BytesIO(), "JPEG", quality=90)
    parts = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "Describe this picture."}]
    return [{"role": "user", "content": parts}]


def transformers_side(llm: LLM, settings: dict) -> Callable[[list[dict]], list[int]]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(llm.folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llm.folder)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(llm.folder, **settings)
    length = json.loads((llm.folder / "processor_config.json").read_text())["image_seq_len"]
    processor = transformers.Idefics3Processor(images, tokenizer, length)

    @torch.inference_mode()
    def run(chat: list[dict]) -> list[int]:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = processor(
            text=text, images=[Image.open(io.BytesIO(chat[0]["content"][0]["image"]))], return_tensors="pt"
        )
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()

    return run


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--longest-edge", type=int, default=2048, help="which the tiles of 512 pixels cover")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()

    settings, params = {"size": {"longest_edge": args.longest_edge}}, SamplingParams(max_tokens=1, temperature=0)
    options = {"device": "cpu", "dtype": "float32", "threads": args.threads, "enable_prefix_caching": False}
    with LLM(MODEL, mm_processor_kwargs=settings, **options) as llm:

        def ours(chat: list[dict]) -> list[int]:
            [result] = llm.chat(chat, params, use_tqdm=False)
            return result.prompt_token_ids + result.outputs[0].token_ids

        def timed(run: Callable[[list[dict]], list[int]], outputs: list[list[int]]) -> Callable[[], float]:
            def measure() -> float:
                chat, began = make_chat(*args.size, seed=len(outputs)), time.perf_counter()
                outputs.append(run(chat))
                return time.perf_counter() - began

            measure()  # to warm up
            return measure

        got, wanted = [], []
        sides = timed(ours, got), timed(transformers_side(llm, settings), wanted)
        own, theirs, ratios = interleave(*sides, args.rounds, swap=True)
    if got != wanted:
        raise RuntimeError("the two sides gave different tokens")
    result = {"hardware": llm.info.hardware, "threads": args.threads, "prompt_tokens": len(got[0]) - 1}
    seconds = {"headlong": round(median(own), 3), "transformers": round(median(theirs), 3)}
    print(json.dumps(result | {"seconds": seconds, "ratio": round(median(ratios), 2)}))


if __name__ == "__main__":
    main()
