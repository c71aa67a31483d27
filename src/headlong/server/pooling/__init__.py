"""The routes of embedders, rerankers and classifiers: OpenAI's, Cohere's, Jina's and vLLM's."""
