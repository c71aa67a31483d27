"""Asks two questions about a picture. The second finds the image in the cache."""

import argparse
from pathlib import Path

from headlong import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", type=Path)
messages = [{"role": "user", "content": [{"type": "image", "image": parser.parse_args().picture}]}]
messages[0]["content"].append({"type": "text", "text": "What is in this picture?"})
params = SamplingParams(max_tokens=24, temperature=0)

# One tile of 512 pixels a side is quick on a CPU. By default the model reads up to 17.
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False}) as llm:
    [first] = llm.chat(messages, params)
    messages += [first.outputs[0].message, {"role": "user", "content": "What is its main colour?"}]
    [second] = llm.chat(messages, params)

for result in (first, second):
    print(
        f"{result.outputs[0].text.strip()} ({result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens cached)"
    )
