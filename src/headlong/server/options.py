"""A server's own options. Each field is at once a keyword, a command-line flag and its help text."""

# ruff: noqa: RUF009 (`option` returns a field)

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from headlong.types.options import Count, Options, option
from headlong.types.sampling import MAX_LOGPROBS

Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=86400)]
PortNumber: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]
Allowance: TypeAlias = Annotated[int, Meta(ge=0)]
Keys: TypeAlias = list[Annotated[str, Meta(pattern=r"\S")]]
HostName: TypeAlias = Annotated[str, Meta(pattern=r"^[^\s/,]+$")]


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", "Address to listen on.")
    port: PortNumber = option(8000, "Port to listen on; 0 takes a free one.")
    metrics_port: PortNumber | None = option(None, "A second port, which serves the metrics and nothing else.")
    api_key: Keys | None = option(
        None,
        "Require one of these keys as a bearer token; by default HEADLONG_API_KEY, VLLM_API_KEY and LLAMA_API_KEY.",
    )
    api_key_file: str | None = option(None, "A file of further keys, one to a line.")
    served_model_name: str | None = option(None, "The model's name in the API; by default MODEL.")
    allowed_origins: list[str] | None = option(None, "Origins whose pages may call the server (CORS); * is any.")
    allowed_hosts: list[HostName] | None = option(
        None, "Host names to answer to, besides addresses and local names; *.example.com and * match many."
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "info logs each request, without its text."
    )
    drain_seconds: Seconds = option(30, "How long open requests may take to finish after Ctrl-C or SIGTERM.")
    stall_seconds: Seconds = option(60, "/health fails once the engine has had work for this long without a step.")
    slow_reader_seconds: Annotated[float, Meta(gt=0, le=86400)] = option(
        60, "A client that reads nothing of its reply for this long is dropped."
    )
    slow_sender_seconds: Annotated[float, Meta(gt=0, le=86400)] = option(
        20, "A client whose headers take this long, or whose upload stalls for this long, is dropped."
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "priority lets requests set their priority: an integer, lower first."
    )
    share_system_prompts: bool = option(
        False, "Let the users of one API key share the cached pages of a system prompt and tools."
    )

    max_concurrent_requests: Count = option(16384, "Most requests to generate that may be open at once.")
    max_body_bytes: Count = option(8 * 2**20, "Largest request body.")  # about a million tokens, as text or as ids
    max_audio_bytes: Count = option(25 * 2**20, "Largest request body on a speech model's audio routes.")
    max_audio_seconds: Count = option(2 * 3600, "Longest audio in one request.")
    max_nesting: Annotated[int, Meta(gt=0, le=400)] = option(128, "Deepest nesting of a request's JSON.")
    max_prompts: Count = option(2048, "Most prompts in one request.")
    max_n: Count = option(128, "Largest n and best_of.")
    max_beam_width: Count = option(64, "Largest beam_width.")
    max_sequences: Count = option(4096, "Most samples or beams in one request, over all of its prompts.")
    max_reply_tokens: Count = option(
        2**21, "Most tokens, with their alternatives, that one reply echoes or gives log-probs for."
    )
    max_stop_sequences: Allowance = option(64, "Most stop strings in a request.")
    max_stop_length: Count = option(1024, "Most characters in a stop string.")
    max_grammar_bytes: Allowance = option(256 * 2**10, "Largest JSON schema, regex, grammar or list of choices.")
    max_stored_bytes: Allowance = option(
        256 * 2**20, "Memory for the responses that /v1/responses stores; 0 stores none."
    )

    max_input_tokens: Count | None = option(None, "Longest prompt on TGI's routes; by default what the context holds.")
    max_best_of: Count | None = option(None, "Largest best_of on TGI's routes; by default max_n.")
    max_top_n_tokens: Allowance = option(MAX_LOGPROBS, "Largest top_n_tokens on TGI's routes.")
    watermark_gamma: Annotated[float, Meta(gt=0, lt=1)] = option(0.5, "Share of tokens that TGI's watermark favours.")
    watermark_delta: Annotated[float, Meta(ge=0, le=1000)] = option(2.0, "What the watermark adds to their logits.")
