"""What a caller gets back."""

from headlong.types.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, Logprob, RequestOutput

__all__ = ["BeamSearchOutput", "BeamSearchSequence", "CompletionOutput", "Logprob", "RequestOutput"]
