"""Edits some code with speculation and without. The answer is the same, in fewer steps."""

from headlong import LLM, SamplingParams

TASK = """\
Add a docstring to this function:

def mean_length(words):
    total = 0
    for word in words:
        total += len(word)
    return total / len(words)
"""
MESSAGES = [{"role": "user", "content": TASK}]

# Without num_speculative_tokens, the engine times its steps and runs only the drafts that pay.
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", num_speculative_tokens=8) as llm:
    answers = []
    for speculate in ("off", "suffix"):
        before = llm.stats()
        [result] = llm.chat(MESSAGES, SamplingParams(max_tokens=96, temperature=0, speculate=speculate))
        after = llm.stats()
        answers.append(result.outputs[0].text)
        drafted, accepted = after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens
        print(f"{speculate}: {after.steps - before.steps} steps, and {accepted} of {drafted} draft tokens were right")

print(f"Same answer: {answers[0] == answers[1]}\n{answers[0]}")
