"""Seconds from the end of `import torch` to a first token, and the peak memory of a prompt of 512, in a new process.

Run it more than once, so that the model's files are in the system's cache. For a Hub id, the time includes asking the
Hub whether they are current.
"""

import argparse
import importlib
import resource
import sys
import time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    args = parser.parse_args()

    importlib.import_module("torch")
    began = time.perf_counter()
    from headlong import LLM, SamplingParams

    with LLM(args.model, device="cpu", quantization=args.quantization) as llm:
        llm.generate(["The capital of France is"], SamplingParams(max_tokens=1), use_tqdm=False)
        seconds = time.perf_counter() - began
        llm.generate([list(range(512))], SamplingParams(max_tokens=16, ignore_eos=True), use_tqdm=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"first token after {seconds:.2f} s, peak memory {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
