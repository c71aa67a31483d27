"""Trains each kind of learned drafter for SmolLM2-135M-Instruct on this CPU, and measures it on unseen chat questions.

The model writes its own training prompts; the questions here were written for this benchmark. A drafter that FOLDER
already holds is not trained again. Decoding is greedy unless a temperature is given, and answers that loop would
flatter any drafter, so they are left out.

  best guess    how often a draft of one token is accepted
  commonest     how often the commonest token of these very answers would be
  tokens/step   with speculate="draft", and trees as large as the governor finds that they pay; then with 16 nodes
  speed-up      in wall time over speculate="suffix", from the first token to the last: alone, and then as one of
                the sources of speculate="auto". The engines take each question in turn, and must give the same tokens
"""

import argparse
import contextlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

from cpu_speculation import decoding_seconds, loops
from prompts import CHAT_QUESTIONS

from headlong import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = ["medusa", "redrafter", "eagle", "eagle3"]


def train(kind: str, minutes: int, folder: Path) -> Path:
    output = folder / f"{kind}-{minutes}"
    if not (output / "config.json").exists():
        command = "train-drafter", MODEL, "--kind", kind, "--output", output, "--minutes", minutes, "--device", "cpu"
        subprocess.run([sys.executable, "-m", "headlong", *map(str, command)], check=True)
    return output


def ask(engines: dict[str, LLM], params: SamplingParams) -> tuple[dict[str, Counter[str]], Counter[int]]:
    """Each engine's totals, and how often each token came where one could be drafted."""
    totals, tokens = {name: Counter[str]() for name in engines}, Counter[int]()
    for number, question in enumerate(CHAT_QUESTIONS):
        runs, answers = {}, set()
        for name, llm in list(engines.items())[:: (-1) ** number]:
            before, outputs = llm.stats(), llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
            after, answer = llm.stats(), outputs[0].outputs[0].token_ids
            answers.add(tuple(answer))
            runs[name] = {
                "seconds": decoding_seconds(outputs),
                "tokens": len(answer) - 1,
                "drafted": after.draft_tokens - before.draft_tokens,
                "accepted": after.accepted_tokens - before.accepted_tokens,
            }
        if len(answers) > 1:
            raise RuntimeError("speculation changed an answer")
        if not loops(answer):
            tokens.update(answer[1:])
            for name, run in runs.items():
                totals[name].update(run, answers=1)
    return totals, tokens


def measure(drafter: Path, params: SamplingParams) -> str:
    learned = {"speculate": "draft", "draft_model": drafter}
    settings = {
        "suffix": {"speculate": "suffix"},
        "alone": learned,
        "auto": learned | {"speculate": "auto"},
        "one": learned | {"num_speculative_tokens": 1},
        "tree": learned | {"num_speculative_tokens": 16},
    }
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(LLM(MODEL, device="cpu", **own)) for name, own in settings.items()}
        totals, tokens = ask(engines, params)
    best, commonest = totals["one"]["accepted"] / totals["one"]["drafted"], max(tokens.values()) / tokens.total()
    steps = [own["tokens"] / (own["tokens"] - own["accepted"]) for own in (totals["alone"], totals["tree"])]
    gains = [totals["suffix"]["seconds"] / totals[name]["seconds"] for name in ("alone", "auto")]
    figures = f"{best:12.1%}{commonest:11.1%}" + "".join(f"{value:7.2f}" for value in steps + gains)
    return f"{figures}   ({tokens.total()} tokens in {totals['one']['answers']} answers)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the drafters are kept")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()

    drafters = {kind: train(kind, args.minutes, args.folder) for kind in args.kinds}
    params = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature, seed=0)
    print(f"{'':12}best guess  commonest   tokens/step      speed-up")
    for kind, drafter in drafters.items():
        print(f"{kind:10}{measure(drafter, params)}", flush=True)


if __name__ == "__main__":
    main()
