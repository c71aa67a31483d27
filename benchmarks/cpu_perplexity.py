"""Perplexity of SmolLM2-360M-Instruct in each format, beside llama.cpp's on the same text and by the same method.

The text is cut into chunks of 512 tokens, and the second half of each is scored. By default it is the language
reference that comes with Python (pydoc_data), which differs a little between versions.
"""

import math
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from common import make_parser
from llama_cpp import FOLDER_HELP, FORMATS, Format, run_tool

from headlong import SamplingParams

CHUNK = 512
CASES = {
    "float32": Format("F16", {"dtype": "float32"}),
    **FORMATS,
    "Q4_0": Format("Q4_0", None),
}


def ours(folder: Path, format: Format, text: str, chunks: int) -> float:
    with format.start(folder, enable_prefix_caching=False) as llm:
        tokens = llm.get_tokenizer().encode(text)
        prompts = [tokens[start : start + CHUNK] for start in range(0, len(tokens) - CHUNK + 1, CHUNK)][:chunks]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = range(CHUNK // 2 + 1, CHUNK)
    logprobs = [result.prompt_logprobs[i][result.prompt_token_ids[i]].logprob for result in results for i in scored]
    return math.exp(-sum(logprobs) / len(logprobs))


def theirs(folder: Path, format: Format, text: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        arguments = "-f", file.name, "-c", CHUNK, "--chunks", chunks, "--no-escape"
        lines = run_tool("llama-perplexity", format.file(folder), *arguments)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", "\n".join(lines))[0])


def main() -> None:
    parser = make_parser(__doc__ + FOLDER_HELP)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--ours", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--theirs", nargs="*", choices=FORMATS, default=["int4", "Q4_K_M"])
    args = parser.parse_args()

    text = args.text.read_text() if args.text else "\n".join(topics[name] for name in sorted(topics))
    for name in args.ours:
        print(f"Headlong   {name:10}{ours(args.folder, CASES[name], text, args.chunks):8.3f}", flush=True)
    for format in map(FORMATS.get, args.theirs):
        print(f"llama.cpp  {format.gguf_type:10}{theirs(args.folder, format, text, args.chunks):8.3f}", flush=True)


if __name__ == "__main__":
    main()
