"""Lines for `vllm serve` and `llama-server`, with the flags that model cards, recipes and guides put together."""

# ruff: noqa: E501 (a command line is not wrapped)

import json
import shlex

import httpx
import pytest

from headlong.api.params import changed_fields
from headlong.cli import llama_cpp
from headlong.cli.main import make_parser
from headlong.server.options import ServerOptions
from headlong.types.options import EngineOptions
from tests.docs import running
from tests.models.gguf_files import BYTE_VOCABULARY, convert, write

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
YARN_JSON = """{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}"""
TOOLS = "--enable-auto-tool-choice --tool-call-parser"


def sampling(**defaults):
    return {"override_generation_config": defaults}


# The line; what it sets besides the model `m`; and the flags that it reports as having no effect.
VLLM = [
    ("m --host 0.0.0.0 --max-model-len 4000", {"host": "0.0.0.0", "max_model_len": 4000}, ""),
    ("--model m --dtype half --max-model-len 8k", {"dtype": "float16", "max_model_len": 8000}, ""),
    ("m --max_model_len=32K -tp 2 -pp 2", {"max_model_len": 32768, "tensor_parallel_size": 2, "pipeline_parallel_size": 2}, ""),
    ("m --max-model-len auto --tensor-parallel 4", {"tensor_parallel_size": 4}, ""),
    ("m --max-model-len -1 --max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25600}, ""),
    (f"m {TOOLS} hermes --reasoning-parser qwen3", {}, f"{TOOLS} --reasoning-parser"),
    ("m --enable-reasoning --reasoning-parser deepseek_r1", {}, "--enable-reasoning --reasoning-parser"),
    (f"m --rope-scaling '{YARN_JSON}' --max-model-len 131072", {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 131072}, ""),
    (f"""m --hf-overrides '{{"text_config": {{"rope_parameters": {YARN_JSON}}}}}'""", {"hf_overrides": {"text_config": {"rope_parameters": YARN}}}, ""),
    ("m --task embed --override-pooler-config.pooling_type MEAN", {"runner": "pooling", "convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}, ""),
    ("m --embeddings --pooling cls", {"runner": "pooling", "pooler_config": {"pooling_type": "CLS"}}, ""),
    ("m --hf-overrides.max_position_embeddings 1010000 --rope-theta 1e6", {"hf_overrides": {"max_position_embeddings": 1010000, "rope_theta": 1e6}}, ""),
    ("m --trust-remote-code --generation-config vllm", {"trust_remote_code": True, "generation_config": "none"}, ""),
    ("""m --override-generation-config '{"temperature": 0.5}' --seed 1024""", sampling(temperature=0.5) | {"seed": 1024}, ""),
    ("""m --default-chat-template-kwargs '{"enable_thinking": false}'""", {"default_chat_template_kwargs": {"enable_thinking": False}}, ""),
    ("m --tokenizer Qwen/Qwen3-0.6B --download-dir /data", {"tokenizer": "Qwen/Qwen3-0.6B", "download_dir": "/data"}, ""),
    ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", {}, "--tokenizer-mode --config-format --load-format=mistral"),
    ("m -q awq_marlin --dtype float", {"dtype": "float32"}, "--quantization=awq_marlin"),
    ("m --quantization fp8 --kv-cache-dtype fp8_e4m3 -dcp 8", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, "-dcp"),
    ("""m --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", {"num_speculative_tokens": 2}, ""),
    ("m --speculative-config.method mtp --speculative-config.num_speculative_tokens 3", {"num_speculative_tokens": 3}, ""),
    ("""m --speculative_config '{"method": "ernie_mtp", "model": "m", "num_speculative_tokens": 1}'""", {"num_speculative_tokens": 1}, ""),
    ("""m -sc '{"model": "d", "method": "eagle3", "draft_tensor_parallel_size": 1}'""", {"draft_model": "d"}, ""),
    ("""m --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""", {"speculate": "suffix"}, ""),
    ("""m --speculative-config '{"method": "dflash", "model": "d", "num_speculative_tokens": 15}'""", {}, "--speculative-config"),
    ("m --enable-lora --lora-modules sql=org/sql --max-lora-rank 64", {"lora_modules": {"sql": "org/sql"}, "max_lora_rank": 64}, "--enable-lora"),
    ("""m --lora-modules '{"name": "a", "path": "/x=y", "base_model_name": "m"}'""", {"lora_modules": {"a": "/x=y"}}, ""),
    ("m --served-model-name a b --api-key token-abc123", {"names": ["a", "b"], "api_key": ["token-abc123"]}, ""),
    ("""m --allowed-origins '["*"]' --allowed-methods '["*"]' --allow-credentials""", {"allowed_origins": ["*"], "allow_credentials": True}, "--allowed-methods"),
    ("m --ssl-keyfile k.pem --ssl-certfile c.pem --port 443", {"ssl_keyfile": "k.pem", "ssl_certfile": "c.pem", "port": 443}, ""),
    ("m --uds /run/llm.sock --root-path /llm", {"uds": "/run/llm.sock", "root_path": "/llm"}, ""),
    ("m --enforce-eager --gpu-memory-utilization=0.95 --swap-space 32", {"enforce_eager": True, "gpu_memory_utilization": 0.95}, "--swap-space"),
    ("m --no-enable-prefix-caching --disable-log-requests --async-scheduling", {"enable_prefix_caching": False}, "--disable-log-requests --async-scheduling"),
    ("--enable-chunked-prefill False --enable-prefix-caching=false m", {"enable_prefix_caching": False}, "--no-enable-chunked-prefill"),
    ("m -O3 -cc.pass_config.fuse_rope_kvcache=True --block-size=64", {}, "-O -cc --block-size"),
    ("""m --limit-mm-per-prompt '{"image": 4}' --limit-mm-per-prompt.video 0 --language-model-only""", {"language_model_only": True, "limit_mm_per_prompt": {"image": 4, "video": 0}}, ""),
    ("m -dp 1 --enable-expert-parallel --distributed-executor-backend mp", {}, "-dp --enable-expert-parallel --distributed-executor-backend"),
    ("m --kv-cache-memory-bytes 4G --scheduling-policy priority", {"kv_cache_memory_bytes": 2**32, "scheduling_policy": "priority"}, ""),
    ("m --structured-outputs-config.backend xgrammar --additional-config '{}' --cpu-offload-params experts w13", {}, "--structured-outputs-config --additional-config --cpu-offload-params"),
    ("""m --reasoning-config '{"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}'""", {}, "--reasoning-config"),
]  # fmt: skip
LLAMA_CPP = [
    ("-m m -c 2048 --port 8080", {"kv_cache_tokens": 2048, "port": 8080}, ""),
    ("-m m -c 16384 -np 4 -t 8 -ngl 0", {"kv_cache_tokens": 16384, "max_num_seqs": 4, "threads": 8, "device": "cpu"}, ""),
    ("-hf org/m-GGUF", {"model": "org/m-GGUF:latest"}, ""),
    ("-hf org/m:UD-Q4_K_XL --ctx-size 0 --jinja -ub 2048 -b 2048", {"model": "org/m:UD-Q4_K_XL"}, "--jinja -ub -b"),
    ("--hf-repo org/m --hf-file m-q4_k_m.gguf -c 2048", {"model": "org/m/m-q4_k_m.gguf", "kv_cache_tokens": 2048}, ""),
    ("-m m --alias a,b -fa on --cache-type-k q8_0 --cache-type-v q8_0", {"names": ["a", "b"]}, "-fa --cache-type-k --cache-type-v"),
    ("-m m -ngl 99 --threads -1 -fa -ctk bf16 -ctv bf16", {"kv_cache_dtype": "bfloat16"}, "-ngl -fa"),
    (
        "-m m --temp 0.6 --top-k 20 --top-p 0.95 --min-p 0 --presence-penalty 1.5 -n 32768 --no-context-shift -sm row",
        sampling(temperature=0.6, top_k=20, top_p=0.95, min_p=0, presence_penalty=1.5, max_new_tokens=32768),
        "--no-context-shift -sm",
    ),
    ("-m m --repeat-penalty 1.05 --repeat-last-n -1 -s -1 --dry-multiplier 0", sampling(repetition_penalty=1.05), "--repeat-last-n --dry-multiplier"),
    ("-m m --reasoning-budget 0 --reasoning-format deepseek --no-mmproj", sampling(thinking_token_budget=0), "--reasoning-format --no-mmproj"),
    ("""-m m --chat-template-kwargs '{"a": 1}' --reasoning off""", {"default_chat_template_kwargs": {"a": 1, "enable_thinking": False}}, ""),
    ("-m m --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32768", {"hf_overrides": {"rope_scaling": YARN}}, ""),
    ("-m m --rope-freq-scale 0.5", {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}, ""),
    ("-m m -ot '.ffn_.*_exps.=CPU' --no-mmap --mlock", {"cpu_experts": True}, "--no-mmap --mlock"),
    ("-m m --n-cpu-moe 30 --metrics --cache-reuse 256", {"cpu_experts": True}, "--metrics --cache-reuse"),
    ("-m m -md d.gguf --draft-max 16 -ngld 99", {"draft_model": "d.gguf"}, "--draft-max -ngld"),
    ("-m m --host /tmp/llm.sock --chat-template-file t.jinja -v", {"uds": "/tmp/llm.sock", "chat_template": "t.jinja", "log_level": "debug"}, ""),
    ("-mu https://huggingface.co/org/m/resolve/v1/a%20b.gguf?download=true", {"model": "org/m/a b.gguf", "revision": "v1"}, ""),
    ("-m m --slot-save-path slots --cors-credentials", {"allow_credentials": True}, "--slot-save-path"),
    ("--fim-qwen-1.5b-default", {"model": "ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF:Q8_0", "port": 8012}, ""),
    ("-m m -no-kvu --spec-type ngram-map-k --spec-ngram-map-k-size-n 24 -tbd 4", {}, "-no-kvu --spec-type --spec-ngram-map-k-size-n -tbd"),
]  # fmt: skip
REFUSED = [
    ("m -dp 8 --enable-expert-parallel", "tensor_parallel_size"),
    ("m --headless --data-parallel-start-rank 8", "torchrun"),
    ("""m --kv-transfer-config '{"kv_connector": "NixlConnector"}'""", "pass no KV cache"),
    ("m --trust-remote-code --code-revision v1", "give revision"),
    ("m --structured-outputs-config.disable_any_whitespace true", "no disable_any_whitespace"),
    ("m --reasoning-config.reasoning_end_str 'Time is up.</think>'", "only closed"),
    ("m --tool-server demo", "runs no tools"),
    ("m --middleware auth.check", "proxy"),
    ("m --logits-processors package:Class", "logits_processor"),
    ("m --kv-cache-dtype fp8_e5m2", "choose from"),
    ("m --quantization bitsandbytes", "choose from none, int8"),
    ("m --ssl-keyfile k.pem", "needs ssl_certfile"),
    ("m --max-modle-len 8", "did you mean --max-model-len?"),
    ("m --hf-overrides {a:1}", "single quotes"),
    ("m --model other", "named twice"),
    ("-m m -tbb 4", "unrecognized arguments: -tbb"),
    ("-m m --dry-multiplier 0.8", "no DRY sampler"),
    ("-m m --repeat-penalty 1.1 --repeat-last-n 64", "no window"),
    ("-m m --context-shift", "truncate_prompt_tokens"),
    ("-m m --no-jinja", "--chat-template"),
    ("-mu https://example.com/m.gguf", "give its path"),
    ("-m m --lora a.gguf", "--lora-modules"),
    ("-m m --grammar-file json.gbnf", "each request"),
    ("a b --revision v1", "--config"),
    ("a b c --served-model-name x y", "one name for each of the 3"),
]


def what_it_sets(served):
    """For each model, all that is not at its default."""
    [(models, server)] = served
    return [
        {"model": each.model, **({"names": each.names} if each.names else {})}
        | changed_fields(EngineOptions.parse(each.engine))
        | changed_fields(server)
        for each in models
    ]


@pytest.mark.parametrize(("line", "expected", "idle"), VLLM + LLAMA_CPP)
def test_a_line_sets_what_it_means_and_lists_the_rest_once(command, served, line, expected, idle):
    status, _, err = command("serve", *shlex.split(line))
    assert status == 0, err
    assert what_it_sets(served) == [{"model": "m"} | expected]
    assert len(err.splitlines()) == bool(idle)
    assert sorted(err.partition("here: ")[2].replace(",", "").split()) == sorted(idle.split())


@pytest.mark.parametrize(("line", "advice"), REFUSED)
def test_a_line_that_cannot_be_honoured_says_why(command, served, line, advice):
    status, _, err = command("serve", *shlex.split(line))
    assert status != 0 and not served
    assert advice in err


def test_a_line_of_llama_cpp_serves_its_clients(tiny_model, tmp_path):
    values, tensors = convert(tiny_model)
    model, log = write(tmp_path / "m.gguf", values | BYTE_VOCABULARY, tensors), tmp_path / "log"
    line = f"serve -m {model} -c 64 -np 2 -t 1 -ngl 0 --jinja --temp 0 -n 3 --log-file {log}"
    with running.served(line.split()) as url, httpx.Client(base_url=url, trust_env=False) as http:
        chat = {"model": "gpt-3.5-turbo", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
        first, second = (http.post("/v1/chat/completions", json=chat).raise_for_status().json() for _ in range(2))
        assert first["choices"] == second["choices"] and first["usage"]["completion_tokens"] == 3
        assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
        tuned = http.post("/generate", json={"inputs": "Hi", "parameters": {"adapter_id": "poems"}})
        assert tuned.status_code == 422 and "adapter_id" in tuned.text
        http.post("/v1/chat/completions", json=chat | {"top_p": 2})
        http.post("/v1/embed?key=secret")
        http.put("/v1/models")
    *_, refused, missing, wrong_method = map(json.loads, log.read_text().splitlines())
    assert (refused["status"], refused["field"]) == (400, "top_p")
    assert (missing["status"], missing["method"], missing["path"]) == (404, "POST", "/v1/embed")
    assert (wrong_method["status"], wrong_method["method"]) == (405, "PUT")
    assert "/v1/models" in (wrong_method["route"], wrong_method.get("path"))


def test_no_spelling_is_lost_to_another_flag():
    parser = make_parser().parse_args(["serve"]).parser
    for name, convention in (llama_cpp.CONVENTIONS | ServerOptions.conventions).items():
        assert parser.flags[name].annotation == convention.kind
    for name, flag in parser.flags.items():
        assert {parser._option_string_actions[each].flag.name for each in flag.others.split()} <= {name}


def test_help_leads_with_ten_flags(command):
    shown = command("serve", "--help").out
    common = shown.partition("common options:")[2].partition("\n\n")[0]
    assert common.count("\n  --") == 10 and shown.index("common options") < shown.index("engine options")
    assert "--ctx-size" in shown and "--swap-space" not in shown


def test_a_prompt_that_looks_like_a_flag_stays_text():
    for words in (["--prompt", "--my_flag means what?"], ["--prompt=--my_flag means what?"]):
        assert make_parser().parse_args(["generate", "m", *words]).prompt == "--my_flag means what?"


def test_variables_are_read_as_their_flags(command, served, monkeypatch):
    variables = {"MODEL": "m", "MAX_MODEL_LEN": "8K", "ENABLE_PREFIX_CACHING": "0", "SERVED_MODEL_NAME": "a b"}
    variables |= {"HF_OVERRIDES": '{"a": 1}', "TEMPERATURE": "0.5", "DTYPE": "", "PORT": "tcp://10.0.0.1:80"}
    for name, text in variables.items():
        monkeypatch.setenv(f"HEADLONG_{name}", text)
    assert command("serve").status == 0
    expected = {"model": "m", "names": ["a", "b"], "max_model_len": 8192, "enable_prefix_caching": False}
    assert what_it_sets(served) == [expected | {"hf_overrides": {"a": 1}} | sampling(temperature=0.5)]
    monkeypatch.setenv("HEADLONG_THREADS", "many")
    assert "HEADLONG_THREADS: must be an integer" in command("serve").err


def test_variables_that_are_not_read_are_listed(command, served, monkeypatch):
    unread = ["HEADLONG_API_KEYS", "LLAMA_ARG_CTX_SIZE", "VLLM_BATCH_INVARIANT"]
    for name in (*unread, "VLLM_API_KEY", "HEADLONG_API_KEY", "HEADLONG_SEED", "HEADLONG_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    assert command("serve", "m").err == f"headlong: these have no effect here: {', '.join(unread)}\n"


CONFIG = """
model: m
port: 1   # a comment
max_model_len: 8k
api-key: 0123
revision: 1e5
served-model-name: [a, b]
no-enable-prefix-caching: true
async-scheduling: true
dtype:
compilation-config: '{"mode": 3}'
speculative-config: {method: mtp, num_speculative_tokens: 2}
lora-modules:
  - {name: x, path: /x}
  - y=/y
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_written(command, served, tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert "--async-scheduling, --compilation-config" in command("serve", "--config", path).err
    expected = {"model": "m", "names": ["a", "b"], "port": 1, "max_model_len": 8000, "api_key": ["0123"]}
    expected |= {"revision": "1e5", "enable_prefix_caching": False, "num_speculative_tokens": 2}
    assert what_it_sets(served) == [expected | {"lora_modules": {"x": "/x", "y": "/y"}}]


def test_a_flag_outranks_a_variable_and_that_the_file(command, served, tmp_path, monkeypatch):
    (path := tmp_path / "config.yaml").write_text("model: f\nport: 1\nthreads: 1\nseed: 1\nctx-size: 64\ntop-k: 1")
    for name, text in {"CONFIG": str(path), "PORT": "2", "THREADS": "2"}.items():
        monkeypatch.setenv(f"HEADLONG_{name}", text)
    command("serve", "m", "--port", 3, "--kv-cache-tokens", 32, "--temp", 0)
    expected = {"model": "m", "port": 3, "threads": 2, "seed": 1, "kv_cache_tokens": 32}
    assert what_it_sets(served) == [expected | sampling(top_k=1, temperature=0)]


def test_several_models_share_flags_and_have_options_of_their_own(command, served, tmp_path):
    command("serve", "a", "b", "--threads", 2, "--served-model-name", "x", "y")
    assert what_it_sets(served) == [{"model": m, "names": [name], "threads": 2} for m, name in ("ax", "by")]
    served.clear()
    (path := tmp_path / "config.yaml").write_text("models:\n- a\n- {model: b, alias: y, threads: 1, revision: 7}")
    command("serve", "--config", path, "--threads", 2)
    own = {"model": "b", "names": ["y"], "threads": 1, "revision": "7"}
    assert what_it_sets(served) == [{"model": "a", "threads": 2}, own]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("max-modle-len: 8", "did you mean max_model_len?"),
        ("port: [1, 2]", "takes one value"),
        ("port: 1\napi-key: 'secret", "not valid YAML in line 2"),
        ("- a", "must map options to values"),
        ("models: [{model: a, port: 1}]", "port is an option of the server"),
        ("models: [{threads: 1}]", "needs its model"),
        ("port: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(command, served, tmp_path, text, problem):
    (path := tmp_path / "config.yaml").write_text(text)
    status, _, err = command("serve", "--config", path)
    assert (status, served) == (1, [])
    assert problem in err and "secret" not in err
