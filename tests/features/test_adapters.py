"""LoRA against PEFT, and the caches that adapters pass through."""

import json
import shutil
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence

from headlong import LLM, Executor, LoRA, LoRARequest, QueueFullError, Request, RequestError
from headlong.loader.adapters import read_tensors
from tests.families import save_case
from tests.features.oracle import EXACT, SMOL_GAP, TINY_GAP, complete, gap_to, greedy, load, pull_to_end
from tests.models.oracle import TOLERANCE
from tests.models.oracle import load as load_family
from tests.tiny import edit_json, random_prompt, save_llama, save_lora

pytestmark = pytest.mark.usefixtures("never_late")

PROMPT = random_prompt(37)
LOGITS = greedy(5, return_generation_logits=True)
MODULES = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}
SETTINGS = {
    "plain": {},
    "rank 1": {"r": 1, "lora_alpha": 1},
    "rank 40": {"r": 40},
    "rslora": {"r": 16, "use_rslora": True},
    "dora": {"use_dora": True},
    "dora with rslora on some": {"use_dora": True, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "one layer": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    "one stack": {"target_modules": ["o_proj"], "layers_to_transform": 0, "layers_pattern": ["h", "layers"]},
    "all but some": {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["0.mlp.up_proj"]},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
    "patterns": {
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\..*": 18},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, "(o|up)_proj": 1.5},
    },
    "dropout": {"lora_dropout": 0.5, "init_lora_weights": "gaussian"},
}


def gap(llm, tuned, lora):
    return gap_to(tuned, PROMPT, complete(llm, PROMPT, LOGITS, lora=lora)[0])


def as_arrays(tuned, *, fused=False):
    """What TensorRT-LLM's converter writes. To be fused, a layer's q, k and v are first made to share an A."""
    rows, config = [], []
    for index, layer in enumerate(tuned.get_base_model().model.layers):
        parts = dict(layer.self_attn.named_children()) | dict(layer.mlp.named_children())
        groups = {number: [parts[name]] for name, number in MODULES.items()}
        if fused:
            groups[0] = [groups.pop(number)[0] for number in (1, 2, 3)]
        for number, group in groups.items():
            a = group[0].lora_A.default.weight
            for part in group:
                part.lora_A.default.weight = a
            bs = [part.lora_B.default.weight * part.scaling["default"] for part in group]
            rows.append(torch.cat([a.flatten(), torch.cat(bs).flatten()]).detach())
            config.append([number, index, len(a)])
    return pad_sequence(rows, batch_first=True)[None].numpy(), torch.tensor([config], dtype=torch.int32).numpy()


@pytest.fixture(scope="module")
def several(oracle, tmp_path_factory):
    """Pairs of PEFT's model and its folder."""
    folders = [tmp_path_factory.mktemp("lora") for _ in range(6)]
    return [(save_lora(oracle, f, seed=i, r=2 + 4 * i, use_dora=i == 2), f) for i, f in enumerate(folders)]


@pytest.fixture(scope="module")
def biased_model(tmp_path_factory):
    sizes = {"hidden_size": 54, "intermediate_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1}
    return save_llama(tmp_path_factory.mktemp("biased"), attention_bias=True, mlp_bias=True, **sizes)


def test_a_real_model(smol, smol_oracle, tmp_path):
    tuned, prompt = (
        save_lora(smol_oracle, tmp_path, r=8, deviation=0.05),
        smol.get_tokenizer().encode("Once upon a time"),
    )
    [output] = complete(smol, prompt, LOGITS, lora=tmp_path)
    assert gap_to(tuned, prompt, output) < SMOL_GAP and gap_to(smol_oracle, prompt, output) > 1


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(llm, oracle, tmp_path, name):
    """https://github.com/sgl-project/sglang/issues/40835"""
    assert gap(llm, save_lora(oracle, tmp_path, **SETTINGS[name]), tmp_path) < TINY_GAP
    assert gap(llm, oracle, tmp_path) > 0.1


def test_settings_left_over_from_an_initialization(llm, oracle, tmp_path):
    tuned = save_lora(oracle, tmp_path)
    edit_json(tmp_path / "adapter_config.json", corda_config={"corda_method": "kpm"}, lora_ga_config={"scale": "unit"})
    assert gap(llm, tuned, tmp_path) < TINY_GAP


def test_patterns_match_pefts_names_of_modules(tmp_path):
    model = load_family(save_case(tmp_path, "gemma3 multimodal"))
    patterns = {"rank_pattern": {"language_model.layers.1.mlp.up_proj": 2}, "alpha_pattern": {"language_model.*": 20}}
    tuned = save_lora(model, tmp_path / "lora", target_modules=r".*language_model.*_proj", **patterns)
    with LLM(tmp_path, **EXACT) as llm:
        assert gap(llm, tuned, tmp_path / "lora") < TOLERANCE


@pytest.mark.parametrize(("quantization", "tolerance"), [(None, TINY_GAP), ("int8", 0.5)])
def test_dora_leaves_biases_unscaled(biased_model, tmp_path, quantization, tolerance):
    tuned = save_lora(load(biased_model), tmp_path, use_dora=True)
    with LLM(biased_model, quantization=quantization, **EXACT) as llm:
        assert gap(llm, tuned, tmp_path) < tolerance < gap(llm, tuned, None) / 4


def test_a_state_dict_and_a_pickled_folder(llm, several, tmp_path):
    tuned, folder = several[0]
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    assert gap(llm, tuned, LoRA(1, weights, config)) < TINY_GAP
    torch.save(weights, tmp_path / "adapter_model.bin")
    shutil.copy(folder / "adapter_config.json", tmp_path)
    assert gap(llm, tuned, str(tmp_path)) < TINY_GAP


@pytest.mark.parametrize("fused", [False, True])
def test_arrays_are_sent_once_and_a_task_id_may_be_given_anew(llm, oracle, tmp_path, fused):
    for seed in range(2):
        tuned = save_lora(oracle, tmp_path, seed=seed, rank_pattern={"up_proj": 7})
        assert gap(llm, tuned, LoRA(2**64 - 1, *as_arrays(tuned, fused=fused))) < TINY_GAP
        assert gap(llm, tuned, LoRA(2**64 - 1)) < TINY_GAP


@pytest.mark.parametrize(("max_loras", "max_cpu_loras"), [(8, 64), (2, 64), (2, 3), (1, 1), (4, 2)])
def test_more_adapters_than_the_caches_hold(tiny_model, oracle, several, max_loras, max_cpu_loras):
    cases = [*several, (oracle, None)] * 2
    names = {folder.name: folder for _, folder in several[:3]}
    loras = [folder.name if folder in names.values() else folder for _, folder in cases]
    with LLM(tiny_model, max_loras=max_loras, max_cpu_loras=max_cpu_loras, lora_modules=names, **EXACT) as llm:
        outputs = llm.generate([PROMPT] * len(cases), LOGITS, lora_request=loras)
        assert (llm.stats().steps < 10) == (max_loras == 8)
    for output, (tuned, _) in zip(outputs, cases, strict=True):
        assert gap_to(tuned, PROMPT, output.outputs[0]) < TINY_GAP


def test_the_task_ids_that_were_used_last_stay_cached(tiny_model, several):
    tasks = [LoRA(id, *as_arrays(several[id][0])) for id in (0, 1, 3, 4)]
    with LLM(tiny_model, max_cpu_loras=2, **EXACT) as llm:
        llm.generate([PROMPT] * 4, LOGITS, lora_request=tasks)
        assert gap(llm, several[4][0], LoRA(4)) < TINY_GAP
        complete(llm, PROMPT, LOGITS, lora=tasks[0])
        assert gap(llm, several[4][0], LoRA(4)) < TINY_GAP
        with pytest.raises(RequestError, match="task id 3"):
            complete(llm, PROMPT, LOGITS, lora=LoRA(3))


def test_arrays_that_a_call_repeats_are_read_once_and_again_in_the_next(llm, oracle, several):
    (first, _), (second, _) = several[:2]
    one, other = (LoRA(7, *as_arrays(tuned)) for tuned in (first, second))
    with mock.patch("headlong.loader.adapters.read_tensors", wraps=read_tensors) as reader:
        outputs = llm.generate([PROMPT] * 5, LOGITS, lora_request=[one, one, other, one, LoRA(7)])
    assert reader.call_count == 2
    for output, tuned in zip(outputs, [first, first, second, first, first], strict=True):
        assert gap_to(tuned, PROMPT, output.outputs[0]) < TINY_GAP
    one.weights[:] = 0
    assert gap(llm, oracle, one) < TINY_GAP


def test_an_open_request_keeps_its_adapter(tiny_model, several):
    def pause_at_first(id, logits, tokens, client_id):
        if tokens == PROMPT:
            executor.pause(id)
            paused.release()

    (tuned, first), (_, second), paused = *several[:2], threading.Semaphore(0)
    params = greedy(return_generation_logits=True, logits_processor=pause_at_first)
    with Executor(tiny_model, max_cpu_loras=1, lora_modules={"x": first}, **EXACT) as executor:
        id = executor.submit(Request(PROMPT, params, lora="x"))
        assert paused.acquire(timeout=60)
        executor.load_lora("x", second)
        with pytest.raises(QueueFullError, match="max_cpu_loras"):
            executor.submit(Request(PROMPT, LOGITS, lora="x"))
        executor.resume(id)
        assert gap_to(tuned, PROMPT, pull_to_end(executor, id)[0].outputs[0]) < TINY_GAP
        [later] = pull_to_end(executor, executor.submit(Request(PROMPT, LOGITS, lora="x")))
        assert gap_to(several[1][0], PROMPT, later.outputs[0]) < TINY_GAP


def test_cached_pages_follow_an_adapters_content_and_not_its_name(tiny_model, oracle, tmp_path):
    """https://github.com/vllm-project/vllm/issues/30931"""

    def check(model, lora, cached):
        [output] = llm.generate(PROMPT, LOGITS, lora_request=lora)
        assert output.num_cached_tokens == cached and gap_to(model, PROMPT, output.outputs[0]) < TINY_GAP

    with LLM(tiny_model, **EXACT) as llm:
        check(oracle, None, 0)
        for seed in range(2):
            tuned = save_lora(oracle, tmp_path, seed=seed, target_modules=["k_proj", "v_proj"])
            llm.load_lora("x", tmp_path)
            check(tuned, "x", 0)
            check(tuned, LoRARequest("y", 1, tmp_path), 32)
        check(oracle, None, 32)
        assert llm.list_loras() == ["x"]
        llm.unload_lora("x")
        for use in (llm.unload_lora, lambda name: check(tuned, name, 0)):
            with pytest.raises(RequestError, match="'x' is n"):
                use("x")


def test_a_name_never_changes_its_meaning_with_its_folder(tiny_model, oracle, several, tmp_path):
    save_lora(oracle, tmp_path, seed=10)
    with LLM(tiny_model, max_cpu_loras=1, lora_modules={"x": tmp_path}, **EXACT) as llm:
        complete(llm, PROMPT, LOGITS, lora=several[0][1])
        save_lora(oracle, tmp_path, seed=11)
        with pytest.raises(RequestError, match="has changed"):
            complete(llm, PROMPT, LOGITS, lora="x")


def test_an_adapter_that_overflows_fails_alone_and_caches_nothing(tiny_model, llm, oracle, several, tmp_path):
    save_lora(oracle, tmp_path, deviation=1e25)
    healthy = [Request(PROMPT, greedy(logprobs=1), lora=lora) for lora in (None, several[0][1])]
    expected = [output.outputs for output in llm.generate(healthy)]
    with LLM(tiny_model, kv_cache_tokens=160, max_loras=2, **EXACT) as small:
        for length in (20, 159, 159):  # the long ones leave NaN in every page
            doomed, *others = small.generate([Request(random_prompt(length), LOGITS, lora=tmp_path), *healthy])
            assert "NaN" in doomed.error and doomed.num_cached_tokens == 0
            assert [output.outputs for output in others] == expected


def test_a_refused_request_leaves_its_task_id_as_it_was(llm, several):
    kept, other = several[0][0], several[1][0]
    complete(llm, PROMPT, LOGITS, lora=LoRA(11, *as_arrays(kept)))
    with pytest.raises(RequestError, match="priority"):
        complete(llm, PROMPT, LOGITS, lora=LoRA(11, *as_arrays(other)), priority=2)
    assert gap(llm, kept, LoRA(11)) < TINY_GAP
