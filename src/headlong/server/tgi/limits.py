"""TGI's limits, as they work out for one server."""

from dataclasses import dataclass
from typing import Self

from headlong.server.service import Service
from headlong.types.sampling import MAX_LOGPROBS


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Named as in /info."""

    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int
    max_input_tokens: int
    max_total_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int

    @classmethod
    def of(cls, service: Service) -> Self:
        options, engine = service.options, service.llm.info.limits
        return cls(
            max_concurrent_requests=options.max_concurrent_requests,
            max_best_of=min(options.max_best_of or options.max_n, options.max_n),
            max_stop_sequences=options.max_stop_sequences,
            max_top_n_tokens=min(options.max_top_n_tokens, MAX_LOGPROBS),
            max_client_batch_size=options.max_prompts,
            max_input_tokens=min(options.max_input_tokens or engine.max_model_len, engine.max_model_len - 1),
            max_total_tokens=engine.max_model_len,
            max_batch_total_tokens=max(engine.cache_tokens, engine.max_model_len),
            max_batch_size=engine.max_num_seqs,
        )
