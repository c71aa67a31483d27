"""The engine's features on latent attention with experts, on mixed windows, on windows alone and on a hybrid."""

import pytest
import safetensors.torch

from headlong import LLM, LoRA, Request, RequestError
from headlong.loader.files import read_json
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.families import WINDOW, save_case
from tests.features.oracle import EXACT, complete, gap_to, generate, greedy
from tests.models.oracle import TOLERANCE, assert_same_logits, load
from tests.tiny import random_prompt, save_byte_tokenizer, save_lora, save_soft_prompt

pytestmark = pytest.mark.usefixtures("never_late")

OPTIONS = {"device": "cpu", "threads": 1, "speculate": "off", "batched_logits_processor": negate}
CRAMPED = {"kv_cache_tokens": 224, "max_num_batched_tokens": 50}
PROMPT, LOGITS = random_prompt(70), greedy(5, return_generation_logits=True)
# A bare "up_proj" would take in the routed experts too.
DEEPSEEK_MLPS = [f"{owner}.{part}_proj" for owner in ("mlp", "shared_experts") for part in ("gate", "up", "down")]
DEEPSEEK_BUT_KV_B = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", *DEEPSEEK_MLPS]
KIMI_DELTA = ["k_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"]
GEMMA_TEXT = r".*language_model.*_proj"


@pytest.fixture(scope="module", params=["deepseek_v3", "gemma3", "mistral", "qwen3_next"])
def folder(request, tmp_path_factory):
    return save_byte_tokenizer(save_case(tmp_path_factory.mktemp("family"), request.param))


@pytest.fixture(scope="module")
def alone(folder):
    with LLM(folder, enable_prefix_caching=False, **OPTIONS) as llm:
        return [digest(llm.generate(request)[0]) for request in every_kind(lora_targets(folder))]


def fitted(folder, options):
    """Windows give pages back as they go, and a hybrid has room for few states, so `CRAMPED` may preempt nothing."""
    tight = {"mistral": (256, 32), "qwen3_next": (512, 50)}.get(model_type(folder)) if options is CRAMPED else None
    return dict(zip(CRAMPED, tight, strict=True)) if tight else options


def model_type(folder):
    return read_json(folder / "config.json")["model_type"]


def run_every_kind(llm, folder):
    return [digest(output) for output in llm.generate(every_kind(lora_targets(folder)))]


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 2, "max_num_batched_tokens": 4096},
        {"max_num_batched_tokens": 23, "chunking_policy": "equal_progress"},
        CRAMPED,
    ],
    ids=["roomy", "chunked", "paused"],
)
def test_each_request_gets_the_bits_that_it_gets_alone(folder, alone, options):
    with LLM(folder, **OPTIONS | fitted(folder, options)) as llm:
        assert run_every_kind(llm, folder) == alone
        assert llm.stats().preemptions > 0 or options is not CRAMPED
        assert llm.stats().used_pages == 0


def test_reused_prefixes_change_no_bit(folder, alone):
    with LLM(folder, **OPTIONS) as llm:
        assert [digest(llm.generate(request)[0]) for request in every_kind(lora_targets(folder))] == alone
        assert llm.stats().prefix_hit_tokens > 10 * 128


@pytest.mark.parametrize("options", [{}, CRAMPED], ids=["roomy", "evicting"])
def test_prefixes_that_end_where_windows_have_long_passed(folder, options):
    text, params = random_prompt(200), greedy(20, logprobs=1)
    prompts = [text, text[:70], random_prompt(190, seed=1), [*text[:150], 1, 2], text[:17], text, text]
    with LLM(folder, enable_prefix_caching=False, **OPTIONS) as llm:
        expected = llm.generate(prompts, params)
    with LLM(folder, **OPTIONS | {"max_num_batched_tokens": 50} | options) as llm:
        outputs = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert [output.outputs for output in outputs] == [output.outputs for output in expected]
    assert outputs[-1].num_cached_tokens == (176 if model_type(folder) == "qwen3_next" else 192)  # its checkpoint


@pytest.mark.parametrize(
    ("source", "options"),
    [("suffix", {}), ("lookahead", {}), ("draft", {}), ("auto", CRAMPED)],
    ids=["suffix", "lookahead", "draft", "auto and preempted"],
)
def test_no_drafter_changes_a_bit(folder, alone, source, options):
    drafting = {"speculate": source, "draft_model": folder, "num_speculative_tokens": WINDOW + 6}
    with LLM(folder, **OPTIONS | drafting | fitted(folder, options)) as llm:
        assert run_every_kind(llm, folder) == alone
        assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
        assert llm.stats().preemptions > 0 or not options
        assert llm.stats().used_pages == 0


@pytest.mark.parametrize("right", [3, 2 * WINDOW + 3])
def test_a_draft_far_deeper_than_the_window(folder, right):
    """However early it goes wrong, the window behind that point must still be there."""
    params = greedy(100, logprobs=1)
    with LLM(folder, **OPTIONS) as llm:
        [plain] = complete(llm, PROMPT, params)
        draft = [(token + (place >= right)) % 301 for place, token in enumerate(plain.token_ids[: 3 * WINDOW])]
        assert complete(llm, PROMPT, params, draft_tokens=draft) == [plain]
        assert llm.stats().accepted_tokens == right


def test_beams_that_outgrow_the_window(folder):
    with LLM(folder, **EXACT) as llm:
        beams = complete(llm, PROMPT, greedy(2 * WINDOW, beam_width=4, n=4))
    expected = generate(load(folder), PROMPT, 2 * WINDOW, num_beams=4, num_return_sequences=4)
    assert [beam.token_ids for beam in beams] == expected


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("deepseek_v2", {"target_modules": [*DEEPSEEK_BUT_KV_B, "kv_b_proj"]}),
        ("deepseek_v3", {"target_modules": [*DEEPSEEK_BUT_KV_B, "kv_b_proj"]}),
        ("deepseek_v3 of odd sizes, with a large epsilon", {"target_modules": ["kv_b_proj"], "r": 20}),
        ("deepseek_v3", {"target_modules": DEEPSEEK_BUT_KV_B, "use_dora": True}),
        ("deepseek_v2 with groups and biases", {"target_modules": DEEPSEEK_BUT_KV_B, "use_dora": True}),
        ("gemma3", {}),
        ("gemma3", {"use_dora": True}),
        ("gemma3 multimodal", {"target_modules": GEMMA_TEXT}),
        ("qwen3_5", {}),
        ("qwen3_5", {"use_dora": True}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj", "shared_expert_gate"]}),
        ("kimi_linear", {"target_modules": [*KIMI_DELTA, *DEEPSEEK_BUT_KV_B, "kv_b_proj"]}),
        ("lfm2 of odd sizes, untied, with biases", {"use_dora": True}),
        ("lfm2_moe", {"target_modules": ["in_proj", "out_proj", "q_proj"]}),
        ("phi3", {}),
        ("phi3", {"use_dora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "dora" if "use_dora" in value else "lora",
)
def test_adapters_equal_peft(tmp_path, case, settings):
    model = load(save_case(tmp_path / "model", case))
    tuned = save_lora(model, tmp_path / "lora", **settings)
    with LLM(tmp_path / "model", **EXACT) as llm:
        adapted, plain = llm.generate([PROMPT] * 2, LOGITS, lora_request=[tmp_path / "lora", None])
    assert gap_to(tuned, PROMPT, adapted.outputs[0]) < TOLERANCE
    assert gap_to(model, PROMPT, plain.outputs[0]) < TOLERANCE < gap_to(tuned, PROMPT, plain.outputs[0]) / 30


def test_a_multimodal_adapter_with_the_names_of_transformers_4(tmp_path):
    tuned = save_lora(load(save_case(tmp_path, "gemma3 multimodal")), tmp_path / "lora", target_modules=GEMMA_TEXT)
    tensors = {
        name.replace("model.language_model.", "language_model.model."): tensor
        for name, tensor in safetensors.torch.load_file(tmp_path / "lora/adapter_model.safetensors").items()
    }
    with LLM(tmp_path, **EXACT) as llm:
        [output] = complete(llm, PROMPT, LOGITS, lora=LoRA(1, tensors, {"r": 4, "lora_alpha": 6}))
    assert gap_to(tuned, PROMPT, output) < TOLERANCE


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = save_case(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")
    with LLM(folder, **EXACT) as llm:
        yield llm, load(folder)


def test_deepseek_refuses_dora_on_kv_b_proj(deepseek, tmp_path):
    llm, model = deepseek
    save_lora(model, tmp_path, target_modules=["kv_b_proj"], use_dora=True)
    with pytest.raises(RequestError, match="kv_b_proj"):
        complete(llm, PROMPT, LOGITS, lora=tmp_path)


def test_all_linear_takes_in_deepseeks_experts_and_routers(deepseek, tmp_path):
    llm, model = deepseek
    tuned = save_lora(model, tmp_path)
    assert gap_to(tuned, PROMPT, complete(llm, PROMPT, LOGITS, lora=tmp_path)[0]) < TOLERANCE


@pytest.mark.parametrize("case", ["gemma3", "gpt2"])
def test_a_soft_prompt_equals_peft(tmp_path, case):
    """Gemma scales its tokens' embeddings, but not these rows. GPT-2 adds positions to both."""
    tuned = save_soft_prompt(load(save_case(tmp_path, case)), tmp_path / "soft", deviation=1.0)
    with LLM(tmp_path, **EXACT) as llm:
        [output] = llm.generate(Request(PROMPT[:9], LOGITS, prompt_embedding_table=tmp_path / "soft"))
    assert gap_to(tuned, PROMPT[:9], output.outputs[0]) < TOLERANCE


def test_pages_that_the_window_has_left_are_freed(tmp_path):
    used = []

    def watch(request_id, logits, tokens, client_id):
        used.append(llm.stats().used_pages)

    with LLM(save_case(tmp_path, "mistral"), speculate="off", **EXACT) as llm:
        complete(llm, PROMPT[:9], greedy(400, logits_processor=watch))
    assert 2 <= max(used) <= 4  # the window touches three pages at most, and the whole sequence 26


def test_a_sequence_may_be_longer_than_the_cache_if_every_layer_has_a_window(tmp_path):
    prompts = [random_prompt(length, seed=length) for length in (30, 300, 452)]
    limits = {"max_model_len": 512, "kv_cache_tokens": 128, "max_num_batched_tokens": 32}
    assert_same_logits(save_case(tmp_path, "mistral"), prompts, max_tokens=60, **limits)
