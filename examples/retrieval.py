"""Finds the passage that answers a question: an embedder shortlists, and a reranker chooses."""

import numpy as np

from headlong import LLM

PASSAGES = [
    "Bees keep warm in winter by huddling around their queen and shivering.",
    "Honey keeps for years, because it holds too little water for microbes.",
    "Wasps die off in winter, except for their young queens.",
    "The ferry stays in the harbour when the wind is above force seven.",
    "Members of the library may borrow twelve books for three weeks.",
]
QUESTIONS = ["How does a hive survive the cold?", "Does the boat sail in a storm?"]

with LLM("sentence-transformers/all-MiniLM-L6-v2") as embedder, LLM("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    index = np.array([result.outputs.embedding for result in embedder.embed(PASSAGES)])
    for question, result in zip(QUESTIONS, embedder.embed(QUESTIONS), strict=True):
        cosines = index @ result.outputs.embedding  # this model's vectors have a length of 1
        shortlist = [PASSAGES[number] for number in np.argsort(-cosines)[:3]]
        scores = [each.outputs.score for each in reranker.score(question, shortlist)]
        print(f"{question}\n  {shortlist[np.argmax(scores)]}")
