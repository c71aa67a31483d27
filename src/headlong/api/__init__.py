"""The Python interface: LLM, AsyncLLM and Executor."""
