"""LoRA on routed experts and routers, against PEFT."""

import copy
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from headlong import LLM, LoRA, Request, RequestError
from headlong.loader.files import read_json
from headlong.runner import startup
from tests.families import save_case
from tests.features.oracle import EXACT, complete, gap_to, greedy
from tests.models.oracle import TOLERANCE, load
from tests.parallel.harness import NUMA, PIPELINE
from tests.tiny import random_prompt, save_lora

PROMPT, LOGITS = random_prompt(40), greedy(5, return_generation_logits=True)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = "base_model.model.model.layers.1.mlp.experts"


def parameters(*names, **settings):
    return {"target_modules": [], "target_parameters": list(names), **settings}


ADAPTERS = {
    "deepseek_v2 of odd sizes, with no dense layer": {},
    "qwen3_moe": {"r": 20, "use_rslora": True},
    "qwen3_next": {},
    "mixtral": {},
    "glm4_moe": {},
    "minimax_m2": {},
    "gpt_oss": {"target_parameters": [*STACKS, "router.weight"]},
    "gpt_oss of odd sizes, tied": parameters("1.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"),
    "gemma4_moe": {"target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}},
    "mimo": parameters(*STACKS, "gate.weight", alpha_pattern={"gate.weight": 20, "gate_up_proj": 3}),
    "nemotron_h with latent experts in groups": parameters("experts.up_proj", "experts.down_proj", "gate.weight"),
    "granite_moe": parameters(*STACKS, "router.weight"),
    "lfm2_moe": parameters(*STACKS),
    "kimi_linear": parameters("gate.weight"),
}


def assert_same_as_peft(folder, case, **options):
    model = load(save_case(folder, case))
    tuned = save_lora(model, folder / "lora", **ADAPTERS[case])
    with LLM(folder, **EXACT | options) as llm:
        adapted, plain = llm.generate([PROMPT] * 2, LOGITS, lora_request=[folder / "lora", None])
    assert gap_to(tuned, PROMPT, adapted.outputs[0]) < TOLERANCE
    assert gap_to(model, PROMPT, plain.outputs[0]) < TOLERANCE < gap_to(tuned, PROMPT, plain.outputs[0]) / 30


@pytest.mark.parametrize("case", ADAPTERS)
def test_adapters_equal_peft(tmp_path, case):
    assert_same_as_peft(tmp_path, case)


@pytest.mark.parametrize(("case", "layout"), [("gpt_oss", NUMA), ("qwen3_moe", NUMA | PIPELINE)], ids=["numa", "both"])
def test_in_shards_and_stages(tmp_path, case, layout):
    assert_same_as_peft(tmp_path, case, **layout)


def test_dora_on_a_router_that_is_a_module(tmp_path):
    tuned = save_lora(load(save_case(tmp_path, "gemma4_moe")), tmp_path / "lora", use_dora=True)
    with LLM(tmp_path, **EXACT) as llm:
        assert gap_to(tuned, PROMPT, complete(llm, PROMPT, LOGITS, lora=tmp_path / "lora")[0]) < TOLERANCE


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its gates and ups are square together, so their shape cannot tell which way an adapter is turned."""
    folder = save_case(tmp_path_factory.mktemp("qwen"), "qwen3_moe", moe_intermediate_size=32)
    with LLM(folder, **EXACT, max_loras=2, max_lora_rank=8) as llm:
        yield llm, load(folder), folder


def saved(model, folder, **settings):
    tuned = save_lora(model, folder, **settings)
    return tuned, load_file(folder / "adapter_model.safetensors"), read_json(folder / "adapter_config.json")


@pytest.mark.parametrize("stacks", [STACKS, STACKS[:1]], ids=["by shape", "by version"])
def test_older_versions_of_peft_turn_a_and_b_around(qwen, tmp_path, stacks):
    llm, model, _ = qwen
    tuned, tensors, config = saved(model, tmp_path, **parameters(*stacks))
    turned = {}
    for name in (name.removesuffix("A.weight") for name in tensors if name.endswith("A.weight")):
        a, b = tensors[f"{name}A.weight"].view(10, 4, -1), tensors[f"{name}B.weight"].view(-1, 4, 10)
        turned |= {
            f"{name}A.weight": b.permute(2, 1, 0).flatten(0, 1),
            f"{name}B.weight": a.permute(2, 1, 0).flatten(1),
        }
    old = config | {"peft_version": "0.18.1" if len(stacks) == 1 else None}
    for lora in LoRA(1, tensors, config), LoRA(2, turned, old):
        assert gap_to(tuned, PROMPT, complete(llm, PROMPT, LOGITS, lora=lora)[0]) < TOLERANCE


def test_experts_one_by_one_as_transformers_4_names_them(qwen):
    """Ranks differ, and some experts and projections are left out."""
    llm, model, _ = qwen
    merged, tensors, generator = copy.deepcopy(model), {}, torch.Generator().manual_seed(0)
    mlp, config = merged.model.layers[1].mlp, {"r": 4, "lora_alpha": 8, "rank_pattern": {r"\d\.up_proj": 2}}
    weights = {"gate": mlp.gate.weight}
    for expert in range(8):
        gate, up = mlp.experts.gate_up_proj[expert].chunk(2)
        own = {"gate_proj": gate, "up_proj": up, "down_proj": mlp.experts.down_proj[expert]}
        weights |= {f"experts.{expert}.{name}": x for name, x in list(own.items())[expert % 2 :]}
    for name, weight in weights.items():
        rank = 2 if "up_proj" in name else 4
        a, b = (torch.randn(shape, generator=generator) / 8 for shape in ((rank, weight.shape[1]), (len(weight), rank)))
        tensors |= {f"model.layers.1.mlp.{name}.lora_A.weight": a, f"model.layers.1.mlp.{name}.lora_B.weight": b}
        weight += b @ a * 8 / rank
    [output] = complete(llm, PROMPT, LOGITS, lora=LoRA(3, tensors, config))
    assert gap_to(merged, PROMPT, output) < TOLERANCE < gap_to(model, PROMPT, output) / 30


def test_adapters_take_turns_in_slots_and_in_memory_and_change_no_bit_of_one_another(qwen, tmp_path):
    llm, model, folder = qwen
    kinds = [{}, {"target_modules": ["q_proj"]}, parameters(STACKS[1]), {"r": 8}, parameters("gate.weight")]
    for seed, settings in enumerate(kinds):
        save_lora(model, tmp_path / str(seed), seed=seed, **settings)
    loras = [*(tmp_path / str(seed) for seed in range(len(kinds))), None]
    requests = [Request(random_prompt(9 + 7 * i, i), greedy(8, logprobs=2), lora=loras[i % 6]) for i in range(12)]
    alone = [llm.generate(request)[0].outputs for request in requests]
    assert [output.outputs for output in llm.generate(requests)] == alone

    def fit(*args, usual=startup.fit_to_memory):
        return replace(usual(*args), max_table_values=2 * 10 * 16 * (128 + 96))  # one adapter of both stacks

    with mock.patch.object(startup, "fit_to_memory", fit), LLM(folder, **EXACT) as cramped:
        assert [output.outputs for output in cramped.generate(requests)] == alone
        save_lora(model, tmp_path / "large", r=16)
        with pytest.raises(RequestError, match="experts take"):
            complete(cramped, PROMPT, LOGITS, lora=tmp_path / "large")


@pytest.mark.parametrize(
    ("settings", "changed", "cause"),
    [
        ({"target_parameters": None}, {}, "target_parameters .* leaves out"),
        ({"target_parameters": STACKS[:1]}, {}, r"experts\.lora_A\.weight has the shape"),
        ({"use_dora": True}, {}, "use_dora is not supported on the routed experts"),
        ({"r": 5}, {}, r"lora_A\.weight has the shape \[40, 64\]"),
        ({}, {"lora_B": None}, r"experts\.lora_B\.weight is missing"),
        ({}, {"base_layer.lora_B": torch.full((64, 40), torch.nan)}, "NaN"),
        ({"lora_alpha": 1e30}, {"lora_B": torch.full((64, 40), 1e30)}, "down_proj holds NaN or infinity"),
        ({}, {"10.up_proj.lora_A": torch.ones(4, 64)}, r"experts\.10\.up_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_adapters_are_refused(qwen, tmp_path, settings, changed, cause):
    llm, model, _ = qwen
    _, tensors, config = saved(model, tmp_path, **parameters(*STACKS))
    tensors |= {f"{EXPERTS}.{name}.weight": x for name, x in changed.items()}
    with pytest.raises(RequestError, match=cause):
        complete(
            llm, PROMPT, LOGITS, lora=LoRA(9, {k: x for k, x in tensors.items() if x is not None}, config | settings)
        )


def test_a_rank_above_the_limit_is_refused(qwen, tmp_path):
    save_lora(qwen[1], tmp_path, **parameters(*STACKS, r=9))
    with pytest.raises(RequestError, match="down_proj has the rank 9"):
        complete(qwen[0], PROMPT, LOGITS, lora=tmp_path)
