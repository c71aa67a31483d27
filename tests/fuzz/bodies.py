"""Valid requests to the tiny model, which between them use every field."""

from hypothesis import strategies as st

from tests.fuzz.mutations import combined
from tests.server.harness import CHAT, COMPLETIONS
from tests.tiny import LLAMA

VOCAB, HIDDEN = LLAMA["vocab_size"], LLAMA["hidden_size"]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 1}, "b": {"$ref": "#/$defs/b"}},
    "required": ["a"],
    "$defs": {"b": {"type": "array", "items": {"enum": ["x", 1.5]}, "maxItems": 2}},
}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
USER = {"role": "user", "content": "Hi"}

SAMPLING = [
    {"min_tokens": 2, "stop_token_ids": [5], "end_id": 7, "pad_id": 0, "ignore_eos": False},
    {"stop": ["a", "bc"], "stop_words": [[1, 2]], "include_stop_str_in_output": True},
    {"logit_bias": {"5": 2.0, "9": -100.0}},
    {"embedding_bias": [0.5] * VOCAB},
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "relative_frequency_penalty": False},
    {"no_repeat_ngram_size": 2, "bad_words": ["a", [1, 2]]},
    {"json_schema": SCHEMA},
    {"regex": "[ab]{2}"},
    {"grammar": 'start: "a" | "b" start'},
    {"choices": ["a", "b"]},
    {"temperature": 0.7, "seed": 1},
    {"top_k": 5, "min_p": 0.1, "typical_p": 0.9},
    {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.1, "top_p_reset_id": 3},
    {"n": 2, "best_of": 3},
    {"beam_width": 3, "n": 2, "length_penalty": 2.0, "early_stopping": "never", "beam_search_diversity_rate": 0.5},
    {"speculate": "lookahead", "lookahead_config": [2, 2, 2]},
    {"prompt_logprobs": 1, "logprobs_mode": "processed"},
    {"exclude_input_from_output": False, "skip_special_tokens": False},
]
SHARED = [
    *SAMPLING,
    {"model": "tgi", "user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
    {"stream": True},
    {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"echo": True},
    {"truncate_prompt_tokens": 2, "add_special_tokens": False},
    {"priority": 0, "timeout": 100.0, "client_id": 5},
    {"use_beam_search": True, "n": 2},
    {"cache_salt": "s", "safety_identifier": "i", "prediction": {"type": "content", "content": [{"text": "a"}]}},
    {"n_predict": 2, "options": {"repeat_penalty": 1.1, "repeat_last_n": -1}, "mirostat": 0, "format": "json"},
    {"logit_bias": [[5, False], [6, 1.0]], "do_sample": False},
    {"draft_tokens": [1, 2], "acceptance_threshold": 0.5},
    {"draft_tokens": [1], "draft_logits": [[0.5] * VOCAB]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}},
    {"response_format": {"type": "json_object", "value": '{"type": "object"}'}},
    {"response_format": {"type": "regex", "value": "a+"}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"guided_grammar": 'root ::= "a"+'},
]
COMPLETIONS_ONLY = [
    {"prompt": ["Hi", [1, 2]]},
    {"logprobs": 2},
    {"logprobs": 1, "echo": True, "max_tokens": 0},
    {"prompt": [1, 2], "position_ids": [0, 5], "input_token_extra_ids": [1, 1]},
    {"prompt": [1, VOCAB], "prompt_embedding_table": [[0.5] * HIDDEN]},
]
CHAT_ONLY = [
    {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, USER]},
    {"messages": [USER, {"role": "assistant", "content": "<think>So", "reasoning": "Hm"}]},
    {
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": ""},
        ]
    },
    {"tools": [TOOL], "tool_prompt": "Call"},
    {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 60},
    {"tools": [TOOL], "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}},
    {"reasoning_effort": "none"},
    {"thinking_token_budget": 1},
    {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 2},
    {"chat_template_kwargs": {"a": 1}, "add_generation_prompt": True, "continue_final_message": False},
]
TEXT = {"type": "text", "text": "Hi"}
ONE_ANSWER = [{"stream": True}, {"temperature": 0.7, "top_k": 5, "seed": 1}, {"beam_width": 2}, {"regex": "[ab]{2}"}]
FUNCTION = {"type": "function", **TOOL["function"]}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"+'}}
RESPONSES_ONLY = [
    {"input": [USER, {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]}], "truncation": "auto"},
    {
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "a"},
            {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "a"}]},
        ]
    },
    {
        "input": [
            {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "a"},
            {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "function", "name": "g"}]},
        ]
    },
    {
        "tools": [CUSTOM, {"type": "web_search"}],
        "tool_choice": {"type": "custom", "name": "c"},
        "max_output_tokens": 70,
    },
    {"tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}], "parallel_tool_calls": False},
    {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FUNCTION]}},
    {"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}},
    {"reasoning": {"effort": "low", "context": "current_turn"}, "include": ["reasoning.encrypted_content"]},
    {"instructions": "Be brief", "top_logprobs": 2, "store": False, "metadata": {"a": "b"}},
    {"prompt_cache_options": {"prewarm": True}},
]
MESSAGES_ONLY = [
    {"system": [TEXT], "metadata": {"user_id": '{"device_id": "a"}'}, "stop_sequences": ["a"]},
    {"messages": [USER, {"role": "system", "content": [TEXT]}, {"role": "assistant", "content": "So"}]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "headlong.SG0="},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        ]
    },
    {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}, "max_tokens": 70},
    {"thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"}},
    {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
    {"max_tokens": 0},
]
TGI = [
    {"do_sample": True, "temperature": 0.7, "seed": 1},
    {"top_k": 5, "top_p": 0.9, "typical_p": 0.9},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"do_sample": True, "best_of": 2},
    {"watermark": True, "adapter_id": ""},
    {"grammar": {"type": "json", "value": SCHEMA}},
    {"grammar": {"type": "regex", "value": "[ab]{2}"}},
    {"truncate": 1, "stop": ["a"], "return_full_text": True},
    {"details": True, "top_n_tokens": 2},
    {"decoder_input_details": True},
]


def _either(base, shared, own):
    """Half of the features are the route's own."""
    return combined(base, shared + own * (len(shared) // len(own)))


completions = _either({"prompt": "Hi", "max_tokens": 3}, SHARED, COMPLETIONS_ONLY)
chats = _either({"messages": [USER], "max_tokens": 3}, SHARED, CHAT_ONLY)
generations = st.fixed_dictionaries(
    {"inputs": st.just("Hi"), "parameters": combined({"max_new_tokens": 3}, TGI)}, optional={"stream": st.booleans()}
)
predictions = st.fixed_dictionaries({"instances": st.lists(generations | chats, min_size=1, max_size=2)})

responses = combined({"input": "Hi", "max_output_tokens": 3}, ONE_ANSWER + RESPONSES_ONLY)
messages = combined({"messages": [USER], "max_tokens": 3}, ONE_ANSWER + MESSAGES_ONLY)

AGENT_ROUTES = {
    "/v1/responses": responses,
    "/v1/responses/input_tokens": responses,
    "/v1/messages": messages,
    "/v1/messages/count_tokens": messages,
}
ROUTES = {
    COMPLETIONS: completions,
    CHAT: chats,
    "/": generations,
    "/generate": generations,
    "/generate_stream": generations,
    "/invocations": generations | completions | chats,
    "/vertex": predictions,
    "/tokenize": generations,
    "/chat_tokenize": chats,
    **AGENT_ROUTES,
}
