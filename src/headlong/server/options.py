"""A server's own options. Each field is at once a keyword, a command-line flag and its help text."""

# ruff: noqa: RUF009 (`option` returns a field)

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

from msgspec import Meta

from headlong.types.conventions import idle, refused
from headlong.types.errors import OptionError
from headlong.types.options import Count, Options, option
from headlong.types.sampling import MAX_LOGPROBS

Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=86400)]
PortNumber: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]
Allowance: TypeAlias = Annotated[int, Meta(ge=0)]
Keys: TypeAlias = list[Annotated[str, Meta(pattern=r"\S")]]
HostName: TypeAlias = Annotated[str, Meta(pattern=r"^[^\s/,]+$")]


class ListedModel(NamedTuple):
    model: str
    engine: Mapping[str, Any] = {}  # keywords
    names: Sequence[str] = ()  # in the API; by default `model`
    folder: Path | None = None  # once it has been found

    @property
    def all_names(self) -> Sequence[str]:
        return self.names or [self.model]

    @property
    def adapters(self) -> list[str]:
        return list(self.engine.get("lora_modules") or ())


# vLLM's.
_CONVENTIONS = {
    **idle(
        bool,
        """enable_auto_tool_choice enable_prompt_tokens_details enable_request_id_headers enable_log_requests
        disable_log_requests enable_log_outputs disable_uvicorn_access_log enable_server_load_tracking log_error_stack
        enable_tokenizer_info_endpoint enable_offline_docs disable_fastapi_docs disable_frontend_multiprocessing
        trust_request_chat_template enable_log_deltas enable_per_request_metrics enable_flash_late_interaction""",
    ),
    **idle(
        str,
        """tool_call_parser tool_parser_plugin --tool-call-parser-plugin chat_template_content_format api_server_count
        -asc uvicorn_log_level max_log_len log_config_file disable_access_log_for_endpoints
        h11_max_incomplete_event_size h11_max_header_count fingerprint_mode fingerprint_value""",
    ),
    **refused(bool, "return_tokens_as_token_ids", "set it in each request"),
    **refused(bool, "enable_force_include_usage", "set include_usage in each request's stream_options"),
    **refused(bool, "exclude_tools_when_tool_choice_none", "leave the tools out of such a request"),
    **refused(bool, "enable_ssl_refresh", "restart the server when its certificate changes"),
    **refused(bool, "headless", "for several hosts, start the same command on each with torchrun or mpirun"),
    **refused(bool, "grpc tokens_only", "use the HTTP routes; /v1/completions takes token ids"),
    **refused(bool, "omni", "only models that generate text are served"),
    **refused(str, "response_role", "a reply's role is always assistant", "assistant"),
    **refused(str, "tool_server", "the server runs no tools; the client must"),
    **refused(str, "middleware", "no outside code runs in the server; put it in a proxy"),
    **refused(list[str], "allowed_methods allowed_headers", "an allowed origin may use any; leave it out", ["*"]),
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    conventions: ClassVar = _CONVENTIONS

    host: str = option("127.0.0.1", "Address to listen on.")
    port: PortNumber = option(8000, "Port to listen on; 0 takes a free one.")
    uds: str | None = option(None, "A Unix socket to listen on, in place of the host and port.")
    ssl_certfile: str | None = option(None, "Serve HTTPS, with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = option(None, "Its private key, unless that is in the same file.")
    ssl_ca_certs: str | None = option(None, "The authorities by which clients' certificates are checked.")
    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = option(0, "1 checks a client's certificate, and 2 requires one.")
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, in OpenSSL's notation.")
    root_path: str | None = option(None, "A prefix under which the routes answer too, as behind a proxy.")
    metrics_port: PortNumber | None = option(None, "A second port, which serves the metrics and nothing else.")
    api_key: Keys | None = option(
        None,
        "Require one of these keys as a bearer token; by default HEADLONG_API_KEY, VLLM_API_KEY and LLAMA_API_KEY.",
    )
    api_key_file: str | None = option(None, "A file of further keys, one to a line.")
    allowed_origins: list[str] | None = option(None, "Origins whose pages may call the server (CORS); * is any.")
    allow_credentials: bool = option(False, "Let pages of those origins send cookies, as for a proxy in front.")
    allowed_hosts: list[HostName] | None = option(
        None, "Host names to answer to, besides addresses and local names; *.example.com and * match many."
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "info logs each request, without its text."
    )
    log_file: str | None = option(None, "A file to which the log is appended, besides standard error.")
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

    max_loaded_models: Count | None = option(None, "Of several models, the most loaded at once; by default what fits.")
    max_concurrent_requests: Count = option(16384, "Most requests to generate that may be open at once.")
    max_body_bytes: Count = option(8 * 2**20, "Largest request body.")  # about a million tokens, as text or as ids
    max_image_bytes: Count = option(32 * 2**20, "Largest body of a chat, if a model takes images.")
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

    def __post_init__(self) -> None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise OptionError(f"{name} needs ssl_certfile, or the server would speak plain HTTP")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise OptionError("ssl_cert_reqs needs ssl_ca_certs, by which to check clients' certificates")
