"""The features, and what their pairs mean. `python -m tests.matrix.features` writes the table in docs/features.md."""

import itertools
import re
from pathlib import Path

LEARNED = ("Medusa", "EAGLE", "EAGLE-3", "ReDrafter", "MTP")
DRAFTERS = ("suffix", "lookahead", "caller's draft", "draft model", *LEARNED)
OF_A_REQUEST = (
    "beam search",
    "parallel sampling",
    "LoRA",
    "soft prompts",
    "structured output",
    "thinking budgets",
    "penalties",
    "log-probs",
    "logits processors",
    "streaming",
)
OF_THE_ENGINE = ("prefix caching", "chunked prefill", "preemption", "quantization")
MODELS = ("MLA", "hybrids", "sliding window", "encoder-decoders")
MIXED_MODELS = {("MLA", "hybrids"): "kimi_linear", ("hybrids", "sliding window"): "lfm3"}  # cases that have both
SHARDS = ("tensor parallelism", "pipeline parallelism", "NUMA shards")
FEATURES = (*DRAFTERS, *OF_A_REQUEST, *OF_THE_ENGINE, *MODELS, *SHARDS)
PAIRS = list(itertools.combinations(FEATURES, 2))

TOGETHER, SIDE_BY_SIDE, REFUSED, ONE_OF, NO_MEANING = "●", "○", "✕", "◐", "·"
PAGE = Path(__file__).parents[2] / "docs" / "features.md"


def status(*pair):
    both = set(pair)
    if both <= {"draft model", *LEARNED}:
        return ONE_OF
    if (both <= set(MODELS) and pair not in MIXED_MODELS) or both in ({"MTP", model} for model in MODELS[2:]):
        return NO_MEANING
    if "encoder-decoders" in both and both & set(LEARNED):
        return REFUSED
    return SIDE_BY_SIDE if "beam search" in both and both & set(DRAFTERS) else TOGETHER


def pairs_that_are(*statuses):
    return [pair for pair in PAIRS if status(*pair) in statuses]


def with_table(page):
    rows = [["", *map(str, range(1, len(FEATURES)))], ["---"] * len(FEATURES)]
    for number, feature in enumerate(FEATURES):
        rows.append([f"{number + 1} {feature}", *(status(other, feature) for other in FEATURES[:number])])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?<=-->\n\n)(\|.*\n)+", table, page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
