"""Answers several conversations in one batch, each with settings of its own."""

from headlong import LLM, SamplingParams

QUESTIONS = {
    "What is the capital of France?": SamplingParams(max_tokens=24, temperature=0),
    "Name a colour.": SamplingParams(max_tokens=24, temperature=0.8, seed=1, n=3),
    "What do bees make?": SamplingParams(max_tokens=24, beam_width=4),
    "Is ice hot or cold?": SamplingParams(choices=["hot", "cold"], temperature=0),
}

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(conversations, list(QUESTIONS.values()))

for question, result in zip(QUESTIONS, results, strict=True):
    print(question)
    for output in result.outputs:
        print(f"  {output.text!r} ({output.finish_reason})")
