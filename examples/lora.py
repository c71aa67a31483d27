"""Runs one prompt through the base model and through LoRA adapters of it, all in one batch."""

import argparse
from pathlib import Path

from headlong import LLM, Request, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+", type=Path, help=f"Adapters of {MODEL}, as PEFT saves them.")
adapters = {folder.name: str(folder) for folder in parser.parse_args().folders}

with LLM(MODEL, lora_modules=adapters) as llm:
    names = [None, *adapters]
    params = SamplingParams(max_tokens=16, temperature=0)
    results = llm.generate([Request("Once upon a time", params, lora=name) for name in names])

for name, result in zip(names, results, strict=True):
    print(f"{name or 'base'}: {result.outputs[0].text!r}")
