"""Models that run through transformers' own code: their logits, and every feature on them."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headlong import LLM, ModelError, OptionError, Request, RequestError, SamplingParams
from headlong.api.assembly import build_engine
from headlong.kernels.cpu import CpuKernels
from headlong.kernels.reference import ReferenceKernels
from headlong.types.messages import EngineRequest, Submit
from headlong.types.options import EngineOptions
from headlong.types.sampling import Sampling
from tests.any_architecture import assert_can_be_captured, assert_matches, save_architecture, save_moe
from tests.every_kind import digest, every_kind, lora_targets, negate
from tests.families import YARN, longrope_factors, rope
from tests.learned import VOCAB, save_pair
from tests.models import quantized_files
from tests.models.oracle import PROMPTS, TOLERANCE, assert_refused, compare_logits, generate, load
from tests.models.test_refill import assert_refills, live, retrained
from tests.models.test_rotary import assert_each_step_matches
from tests.runner.test_runner import make_runner
from tests.tiny import edit_json, edited_weights, random_prompt, save_llama, save_lora, save_tuned

OPTIONS = {"device": "cpu", "threads": 1, "dtype": "float32", "max_model_len": 256}
FORCED = {"model_impl": "transformers"}
GREEDY = SamplingParams(max_tokens=6, temperature=0, return_context_logits=True, return_generation_logits=True)
TYPES = {
    "gpt_neox": "interleaved heads, partial RoPE, parallel layers",
    "cohere2": "RoPE in adjacent pairs, windows, scaled logits",
    "opt": "learned positions with an offset, scaled queries",
    "vaultgemma": "soft caps, scaled embeddings",
    "granitemoe_swa": "sinks, multipliers, experts stored under other names",
    "dots1": "a sigmoid router with groups, shared experts, norms of queries and keys",
    "minicpm3": "latent attention, expanded",
    "apertus": "an activation with weights",
    "aria_text": "transposed experts",
    "LlavaForConditionalGeneration": "the text model of a multimodal one",
}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_moe(tmp_path_factory.mktemp("olmoe"))


@pytest.mark.parametrize("model_type", TYPES)
def test_logits_and_greedy_tokens(tmp_path, model_type):
    assert_matches(tmp_path, save_architecture(tmp_path, model_type))


def test_fused_experts_that_transformers_transposes_as_it_loads(tmp_path):
    model = save_architecture(tmp_path, "Qwen3VLMoeForConditionalGeneration")
    with edited_weights(tmp_path) as tensors:  # as they are published
        tensors |= {name: x.mT.contiguous() for name, x in model.state_dict().items() if ".experts." in name}
    assert_matches(tmp_path, model)


def test_it_is_chosen_by_itself_and_says_so(moe, tiny_model, capfd):
    LLM(moe, **OPTIONS).close()
    assert "It runs through transformers 5." in capfd.readouterr().err
    LLM(tiny_model, **OPTIONS).close()
    assert "transformers" not in capfd.readouterr().err
    with pytest.raises(ModelError, match="OlmoeForCausalLM is not supported with model_impl=native"):
        LLM(moe, model_impl="native", **OPTIONS)


def test_a_native_family_does_not_import_transformers(tiny_model):
    code = "import sys, headlong; headlong.LLM(sys.argv[1], device='cpu').close(); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model], text=True) == "False\n"


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2"])
def test_a_usual_model_leaves_nothing_to_pytorch_and_fuses_as_its_family_does(tmp_path, model_type):
    save_architecture(tmp_path, model_type)
    with live(tmp_path) as (_, runner):
        native = runner.model
    with live(tmp_path, **FORCED) as (_, runner):
        forced = runner.model
    assert forced.fallback.torch_ops == {}
    shapes = [sorted(each.matrix[1:3] for each in model.parameters.matrices) for model in (native, forced)]
    assert shapes[0] == shapes[1]


def test_every_kind_of_request_gets_what_the_native_family_gives(tiny_model):
    requests = every_kind()
    results = []
    for options in ({}, FORCED):
        with LLM(tiny_model, batched_logits_processor=negate, **OPTIONS | options) as llm:
            results.append([digest(output) for output in llm.generate(requests)])
    for (choices, numbers), forced in zip(*results, strict=True):
        assert forced == (choices, pytest.approx(numbers, abs=1e-4))


def test_batches_chunks_reuse_and_drafts_change_no_bit(moe):
    requests = every_kind(lora_targets(moe))[::2]
    options = OPTIONS | {"batched_logits_processor": negate}
    with LLM(moe, speculate="off", enable_prefix_caching=False, **options) as llm:
        alone = [digest(llm.generate(request)[0]) for request in requests]
    with LLM(moe, draft_model=moe, num_speculative_tokens=5, max_num_batched_tokens=53, **options) as llm:
        for _ in range(2):
            assert [digest(output) for output in llm.generate(requests)] == alone
        assert llm.stats().accepted_tokens > 50
        assert llm.stats().prefix_hit_tokens > 100


def last_logits(folder, kernels):
    """Of one prompt, from a runner that replays nothing."""
    runner = make_runner(folder, kernels, replay=False)
    engine = build_engine(runner, EngineOptions(), mock.Mock())
    engine.handle(Submit([EngineRequest(id=0, prompt=PROMPTS[1], max_tokens=1, sampling=Sampling())]))
    engine.step()
    return runner._logits[0]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_without_recordings_as_on_a_gpu(moe, batch_invariant):
    kernels = ReferenceKernels()
    kernels.batch_invariant = batch_invariant
    assert (last_logits(moe, kernels) - last_logits(moe, CpuKernels(1))).abs().max() < 1e-4


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux alone")
def test_a_gpus_step_never_waits_for_the_device(moe):
    assert_can_be_captured(moe)


def test_yarn_extends_the_context(tmp_path):
    settings = {"max_position_embeddings": 64} | rope("yarn", **YARN)
    assert_matches(tmp_path, save_architecture(tmp_path, "arcee", **settings), [random_prompt(300)])


def test_a_sequence_that_outgrows_longropes_short_context(tmp_path):
    settings = rope("longrope", original_max_position_embeddings=24, factor=4.0, **longrope_factors(8))
    model = save_architecture(tmp_path, "arcee", **settings)
    with LLM(tmp_path, **OPTIONS) as llm:
        params = SamplingParams(max_tokens=8, seed=1, ignore_eos=True, return_generation_logits=True)
        assert_each_step_matches(model, llm.generate([random_prompt(20)], params)[0])


def test_adapters_go_by_pefts_names_where_the_checkpoint_has_others(tmp_path):
    model = save_architecture(tmp_path / "model", "phimoe")  # whose `mlp.router` is stored as `block_sparse_moe.gate`
    tuned = {
        "lora": save_lora(model, tmp_path / "lora", target_modules=["q_proj", "o_proj"], use_dora=True),
        "tables": save_tuned(model, tmp_path / "tables", target_modules=["embed_tokens", "lm_head", "v_proj"]),
        "norms": save_tuned(model, tmp_path / "norms", target_modules=["k_proj"], modules_to_save=["input_layernorm"]),
    }
    with LLM(tmp_path / "model", lora_modules={name: tmp_path / name for name in tuned}, **OPTIONS) as llm:
        for name, reference in tuned.items():
            same_tokens, gaps = compare_logits(reference, llm.generate(Request(PROMPTS[1], GREEDY, lora=name)))
            assert gaps.max() < TOLERANCE, name
            assert same_tokens


@pytest.mark.parametrize(("model_type", "router"), [("olmoe", "gate"), ("gpt_oss", "router"), ("aria_text", "router")])
def test_adapters_on_routed_experts_and_routers(tmp_path, model_type, router):
    """The second's gates and ups are interleaved, and the last two have their experts transposed."""
    model = save_architecture(tmp_path, model_type, num_hidden_layers=2, layer_types=None)
    parameters = ["experts.gate_up_proj", "1.mlp.experts.down_proj", f"{router}.weight"]
    tuned = save_lora(model, tmp_path / "lora", target_modules=[], target_parameters=parameters)
    with LLM(tmp_path, **OPTIONS | FORCED) as llm:
        outputs = llm.generate([Request(PROMPTS[1], GREEDY, lora=lora) for lora in (tmp_path / "lora", None)])
    assert compare_logits(tuned, outputs[:1])[1].max() < TOLERANCE < compare_logits(tuned, outputs[1:])[1].max() / 30
    assert compare_logits(model, outputs[1:])[1].max() < TOLERANCE


def test_an_adapters_part_for_the_vision_tower_is_ignored(tmp_path):
    model = save_architecture(tmp_path, "LlavaForConditionalGeneration")
    tuned = save_lora(model, tmp_path / "lora", target_modules=["q_proj", "linear_1"])
    assert any("vision_tower" in name and "lora_A" in name for name in tuned.state_dict())
    with LLM(tmp_path, **OPTIONS) as llm:
        outputs = llm.generate(Request(PROMPTS[1], GREEDY, lora=tmp_path / "lora"))
    assert compare_logits(tuned, outputs)[1].max() < TOLERANCE < compare_logits(model, outputs)[1].max() / 30


@pytest.mark.parametrize(
    ("model_type", "tied", "old_names"),
    [
        (
            "LlavaForConditionalGeneration",
            False,
            {"model.language_model": "language_model.model", "lm_head": "language_model.lm_head", "model.": ""},
        ),
        ("Qwen2_5_VLForConditionalGeneration", True, {"model.language_model": "model", "model.visual": "visual"}),
        ("gpt_neox", False, {"lm_head": "embed_out"}),
    ],
    ids=["llava", "qwen2_5_vl", "gpt_neox"],
)
def test_adapters_from_transformers_4_go_by_the_checkpoints_names(tmp_path, model_type, tied, old_names):
    model = save_architecture(tmp_path, model_type, tie_word_embeddings=tied)
    modules = "q_proj|up_proj|linear_1|dense" + "|embed_tokens|lm_head|embed_out" * (not tied)
    tuned = save_tuned(model, tmp_path / "lora", target_modules=f".*({modules})", modules_to_save=["input_layernorm"])
    tensors, start = {}, "base_model.model."
    for name, x in load_file(path := tmp_path / "lora/adapter_model.safetensors").items():
        new = next((new for new in old_names if name.startswith(start + new)), "")
        tensors[name.replace(start + new, start + old_names.get(new, ""), 1)] = x
    assert tensors.keys() != load_file(path).keys()
    save_file(tensors, path)
    with LLM(tmp_path, **OPTIONS) as llm:
        outputs = llm.generate(Request(PROMPTS[1], GREEDY, lora=tmp_path / "lora"))
    assert compare_logits(tuned, outputs)[1].max() < TOLERANCE < compare_logits(model, outputs)[1].max() / 30


@pytest.mark.parametrize("model_type", ["gemma", "hyperclovax"])
def test_a_soft_prompt_is_scaled_only_if_inputs_embeds_is(tmp_path, model_type):
    model = save_architecture(tmp_path, model_type, num_hidden_layers=1, embedding_multiplier=3.0)
    rows, tokens, size = torch.randn(3, 64), [5, 6], model.config.vocab_size
    with LLM(tmp_path, **OPTIONS) as llm:
        [output] = llm.generate(Request([size, size + 1, size + 2, *tokens], GREEDY, prompt_embedding_table=rows))
    embeddings = torch.cat([rows, model.get_input_embeddings()(torch.tensor(tokens))])
    assert torch.allclose(output.context_logits, model(inputs_embeds=embeddings[None]).logits[0], atol=TOLERANCE)


def test_a_soft_prompt_is_refused_where_tokens_have_other_uses(tmp_path):
    size = save_architecture(tmp_path, "gemma3n_text").config.vocab_size
    with LLM(tmp_path, **OPTIONS) as llm, pytest.raises(RequestError, match="cannot take in place of tokens"):
        llm.generate(Request([size, 5], GREEDY, prompt_embedding_table=torch.zeros(1, 64)))


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantization_is_the_native_familys(tiny_model, quantization):
    native, forced, plain = (
        generate(tiny_model, PROMPTS[1:2], 1, logits=True, **options)[0].context_logits
        for options in ({"quantization": quantization}, {"quantization": quantization} | FORCED, FORCED)
    )
    assert (forced - native).abs().median() < 1e-4 < 1e-3 < (forced - plain).abs().median()


@pytest.mark.parametrize(("method", "kind"), [("awq", "int4"), ("modelopt nvfp4", "nvfp4")])
def test_a_quantized_checkpoint_stays_at_its_size_and_takes_adapters(moe, tmp_path, method, kind):
    quantized, dequantized = quantized_files.save_quantized(moe, tmp_path, *quantized_files.METHODS[method])
    tuned = save_lora(load(dequantized), tmp_path / "lora")
    with live(quantized, dtype="float32") as (_, runner):
        assert {each.matrix.kind for each in runner.model.parameters.matrices if "_proj" in each.parts[0].name} == {
            kind
        }
    with LLM(quantized, **OPTIONS) as llm:
        outputs = llm.generate([Request(PROMPTS[1], GREEDY, lora=lora) for lora in (tmp_path / "lora", None)])
    assert compare_logits(tuned, outputs[:1])[1].max() < TOLERANCE
    assert compare_logits(load(dequantized), outputs[1:])[1].max() < TOLERANCE


def test_gpt_osss_mxfp4_stays_at_its_size(tmp_path):
    model, generator = save_architecture(tmp_path, "gpt_oss"), torch.Generator().manual_seed(0)
    with edited_weights(tmp_path) as tensors:
        for name, stack in model.state_dict().items():
            if stack.ndim == 3:
                shape = len(stack), stack.shape[2], stack.shape[1] // 32
                blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
                scales = torch.randint(120, 124, shape, generator=generator).byte()
                stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
                del tensors[name]
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches(tmp_path, model, PROMPTS[1:2])
    with live(tmp_path, **FORCED) as (_, runner):
        experts = [each for each in runner.model.parameters.matrices if ".experts." in each.parts[0].name]
    assert [each.matrix.kind for each in experts] == ["mxfp4"] * 2 * 8 * 4


def test_an_fp8_cache_holds_values_far_beyond_the_formats_range(tmp_path):
    def run():
        return generate(tmp_path, PROMPTS[1:2], 1, logits=True, kv_cache_dtype="fp8")[0].context_logits

    model = save_architecture(tmp_path, "arcee", num_hidden_layers=2)
    plain = run()
    assert 1e-3 < (plain - model(torch.tensor(PROMPTS[1:2])).logits[0]).abs().median() < 0.1
    with edited_weights(tmp_path) as tensors:
        for name, factor in {"q": 2**-12, "k": 2**12, "v": 2**14, "o": 2**-14}.items():
            tensors[f"model.layers.1.self_attn.{name}_proj.weight"] *= factor
    assert torch.equal(run(), plain)


def test_a_live_model_is_filled_again(tmp_path):
    save_architecture(tmp_path / "model", "apertus", num_hidden_layers=1)  # which computes constants from its weights
    assert_refills(tmp_path / "model", retrained(tmp_path / "model"))


def test_a_learned_drafter_reads_the_same_hidden_states(tmp_path):
    _, pair = save_pair(tmp_path, "eagle3")
    params, accepted = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True), []
    for options in ({}, FORCED):
        with LLM(**pair, num_speculative_tokens=6, **OPTIONS | options) as llm:
            llm.generate([[token % VOCAB for token in PROMPTS[1]]], params)
            accepted.append(llm.stats().accepted_tokens)
    assert accepted[0] == accepted[1] > 0


def test_dummy_weights_need_only_the_config(moe, tmp_path):
    (tmp_path / "config.json").write_text((moe / "config.json").read_text())
    [output] = generate(tmp_path, [[1, 2]], 3, logits=True, load_format="dummy")
    assert output.outputs[0].generation_logits.std() > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "the tensor model.norm.weight is missing"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), "model.norm.weight has the shape [3]"),
        (
            lambda tensors: tensors.update({"model.norm.bias": torch.ones(64)}),
            "no place for the tensor model.norm.bias",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tmp_path, change, cause):
    save_architecture(tmp_path, "arcee", num_hidden_layers=1)
    with edited_weights(tmp_path) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)  # as older releases saved
        change(tensors)
    assert_refused(tmp_path, cause)


def test_shards_are_refused(moe):
    with pytest.raises(OptionError, match="numa_shards must be 1"):
        LLM(moe, numa_shards=2, **OPTIONS)


OWN_CODE = """
import pathlib
from transformers import LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class Doubled(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * 2
        return output
"""


def test_a_folders_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, marker = save_llama(tmp_path / "own"), tmp_path / "ran"
    [plain] = generate(folder, [[1, 2]], 1, logits=True)
    (folder / "modeling_own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Doubled"})
    generate(folder, [[1]], 1, **FORCED)  # as the architecture that it names
    edit_json(folder / "config.json", architectures=["Doubled"])
    assert_refused(folder, "Doubled", "trust_remote_code")
    assert not marker.exists()
    [output] = generate(folder, [[1, 2]], 1, logits=True, trust_remote_code=True)
    assert torch.allclose(output.context_logits, 2 * plain.context_logits, atol=1e-4)


def test_trusted_code_that_no_longer_runs_gives_way_to_transformers_own(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = save_architecture(folder := tmp_path / "old", "stablelm", num_hidden_layers=1)
    (folder / "modeling_old.py").write_text("from transformers.utils import a_name_that_was_removed")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_old.StableLmForCausalLM"})
    assert_matches(folder, model, PROMPTS[1:2], trust_remote_code=True)
    assert "a_name_that_was_removed" in caplog.text
    edit_json(folder / "config.json", architectures=["StableLMEpochForCausalLM"])
    with pytest.raises(ModelError, match="a_name_that_was_removed"):
        LLM(folder, trust_remote_code=True, **OPTIONS)
