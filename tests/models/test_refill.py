"""A live model that is filled again gives the bits of a fresh load, through the steps that it has already recorded."""

import contextlib
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType

from headlong import LLM, ModelError, Request, SamplingParams
from headlong.kernels.cpu import CpuKernels
from headlong.loader.checkpoint import StateDict, open_checkpoint
from headlong.loader.config import read_config
from headlong.loader.filling import plan_refill
from headlong.runner import startup
from headlong.speculation.learned import LearnedDrafter
from tests import encoder_decoders
from tests.families import save_case
from tests.features.oracle import load
from tests.learned import VOCAB, save_pair
from tests.models import gguf_files
from tests.models.test_fp8_cache import SPLIT, rescale
from tests.runner.test_runner import load_model
from tests.tiny import edited_weights, random_prompt, save_tuned

PARAMS = SamplingParams(max_tokens=6, seed=1, logprobs=5, ignore_eos=True)
REQUEST = Request([token % VOCAB for token in random_prompt(21)], PARAMS)
OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 64, "enable_prefix_caching": False, "speculate": "off"}
SHARDS = {"numa_shards": 2, "threads": 2}
LAYER = "model.layers.1."


def retrained(folder, names=None):
    """A copy of the checkpoint, in which these tensors or else all have moved."""
    copy, generator = shutil.copytree(folder, folder.with_name("retrained")), torch.Generator().manual_seed(2)
    with edited_weights(copy) as tensors:
        for name in names or tensors:
            tensors[name] *= 1 + 0.3 * torch.randn(tensors[name].shape, generator=generator)
    return copy


def tensors_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def opened(folder):
    return open_checkpoint(folder, *read_config(folder), None)


@contextlib.contextmanager
def live(model, request=REQUEST, **options):
    """Yields a function that runs the request, and the engine's runner."""
    started, start = [], startup.start_runner

    def start_and_keep(*given, **named):
        started.append(start(*given, **named))
        return started[0]

    with mock.patch.object(startup, "start_runner", start_and_keep), LLM(model, **OPTIONS | options) as llm:
        yield lambda: llm.generate(request)[0].outputs, started[0].target


def assert_refills(first, second, source=None, *, partial=False, records=False, **options):
    with live(second, **options) as (run, _):
        expected = run()
    with live(first, **options) as (run, runner):
        assert run() != expected
        runner.plan_refill(source or opened(second), partial)()
        with mock.patch.object(CpuKernels, "record", autospec=True, side_effect=CpuKernels.record) as record:
            assert run() == expected
        assert record.called == records


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2 of odd sizes, tied", {}),
        ("qwen3", SHARDS),
        ("gemma3", {"quantization": "int8"}),
        ("mixtral", {"quantization": "int4"}),
        ("deepseek_v3", {"quantization": "int8"} | SHARDS),
        ("gpt2", {"dtype": "bfloat16"} | SHARDS),
    ],
    ids=str,
)
def test_decoders(tmp_path, name, options):
    assert_refills(first := save_case(tmp_path / "model", name), retrained(first), **options)


@pytest.mark.parametrize(("name", "options"), [("t5", SHARDS), ("bart", {}), ("whisper", {})], ids=str)
def test_encoder_decoders(tmp_path, name, options):
    first, request = encoder_decoders.save_case(tmp_path / "model", name), encoder_decoders.make_request(name, PARAMS)
    assert_refills(first, retrained(first), request=request, **options)


def test_some_tensors_from_memory(tmp_path):
    names = [f"{LAYER}{name}" for name in ("self_attn.k_proj.weight", "self_attn.v_proj.bias", "mlp.up_proj.weight")]
    second = retrained(first := save_case(tmp_path / "model", "qwen2", intermediate_size=256), names)
    source = StateDict({name: torch.nn.Parameter(tensors_of(second)[name]) for name in names})
    assert_refills(first, second, source, partial=True, quantization="int8", **SHARDS)


def test_dummy_weights_take_a_trainers_state_dict_in_their_own_dtype(tmp_path):
    folder = save_case(tmp_path, "qwen3", dtype=torch.bfloat16)
    with live(folder) as (run, _):
        expected = run()
    with live(folder, load_format="dummy") as (run, runner):
        assert run() != expected
        runner.plan_refill(StateDict(load(folder).state_dict()), False)()  # float32, and with the tied head
        assert run() == expected


def test_gguf_stays_quantized_and_takes_only_its_own_format(tmp_path):
    def write(folder, kind):
        values, tensors = gguf_files.convert(folder)
        return gguf_files.write(
            folder / f"{kind}.gguf", values, gguf_files.quantize(tensors, GGMLQuantizationType[kind])
        )

    second = retrained(first := save_case(tmp_path / "model", "mistral"))
    assert_refills(path := write(first, "Q5_1"), write(second, "Q5_1"), **SHARDS)
    with live(path) as (_, runner):
        for other in second, write(second, "Q8_0"):
            with pytest.raises(ModelError, match=r"embed_tokens\.weight is held as Q5_1"):
                runner.plan_refill(opened(other), False)


def test_steps_are_recorded_again_only_if_the_scales_of_an_fp8_cache_change(tmp_path):
    first, options = save_case(tmp_path / "model", "qwen2"), {"kv_cache_dtype": "fp8"}
    second = retrained(first, ["lm_head.weight"])
    assert_refills(first, second, **options)
    rescale(second, SPLIT)
    assert_refills(first, second, records=True, **options)
    with edited_weights(first) as tensors:
        tensors[f"{LAYER}self_attn.k_scale"] = torch.tensor(0.003)  # so small that it clips
    assert_refills(first, second, records=True, **options)
    shutil.rmtree(second)
    second = retrained(first, ["lm_head.weight"])
    source = StateDict({"lm_head.weight": tensors_of(second)["lm_head.weight"]})
    assert_refills(first, second, source, partial=True, **options)


@pytest.mark.parametrize(("kind", "options"), [("redrafter", {}), ("eagle", SHARDS), ("mtp", SHARDS)], ids=str)
@pytest.mark.usefixtures("never_late")
def test_a_learned_drafter_follows_the_tables_that_it_shares(tmp_path, kind, options):
    def drafts_of(run):
        with mock.patch.object(LearnedDrafter, "propose", lambda *given: seen.append(propose(*given)) or seen[-1]):
            seen.clear()
            run()
        return next(proposal for proposals in seen for proposal in proposals if proposal).confidences

    seen, propose, pair = [], LearnedDrafter.propose, save_pair(tmp_path, kind)[1]
    options, second = options | pair | {"num_speculative_tokens": 4}, retrained(pair["model"])
    with live(**options | {"model": second}) as (run, _):
        expected = drafts_of(run)
    with live(**options) as (run, runner):
        assert drafts_of(run) != expected
        runner.plan_refill(opened(second), False)()
        assert drafts_of(run) == expected


def test_loaded_adapters_follow_the_weights_unless_they_change_the_tables(tmp_path):
    second = retrained(first := save_case(tmp_path / "model", "qwen2"))
    save_tuned(load(first), tmp_path / "dora", use_dora=True, modules_to_save=["input_layernorm"])
    assert_refills(first, second, request=Request(REQUEST.prompt, PARAMS, lora=tmp_path / "dora"), **SHARDS)
    save_tuned(load(first), tmp_path / "head", modules_to_save=["lm_head"])
    with live(first, Request(REQUEST.prompt, PARAMS, lora=tmp_path / "head")) as (run, runner):
        run()
        with pytest.raises(ModelError, match="adapter that changes the embeddings or the head"):
            runner.plan_refill(opened(second), False)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_pipeline_stage_takes_its_own_tensors_and_checks_them_all(tmp_path, stage):
    second = retrained(first := save_case(tmp_path / "model", "qwen3"))
    ours, fresh = (load_model(folder, CpuKernels(1), stage=(stage, 2)).parameters for folder in (first, second))
    plan_refill(ours, opened(second), (), partial=False)()
    assert len(ours.matrices) == 5  # of one layer, and the tied table
    for our, their in zip(ours.matrices, fresh.matrices, strict=True):
        assert torch.equal(our.matrix.data, their.matrix.data)
    with pytest.raises(ModelError, match="has the shape"):
        plan_refill(ours, StateDict({f"{LAYER}mlp.up_proj.weight": torch.ones(3, 3)}), (), partial=True)


def test_tensors_that_do_not_fit_are_refused_by_name_and_change_nothing(tmp_path):
    first = save_case(tmp_path / "model", "qwen2", intermediate_size=75, tie_word_embeddings=True)
    tensors, up = tensors_of(retrained(first)), f"{LAYER}mlp.up_proj.weight"
    with live(first, **SHARDS) as (run, runner):
        before = run()
        for given, partial, message in [
            ({name: x for name, x in tensors.items() if name != up}, False, "up_proj.weight is missing"),
            (tensors | {up: tensors[up].T}, False, "up_proj.weight has the shape"),
            (tensors | {up: tensors[up].int()}, True, "up_proj.weight is stored as torch.int32"),
            (tensors | {up: tensors[up].to("meta")}, True, "up_proj.weight is stored as other than a dense tensor"),
            (tensors | {"v_head.weight": tensors[up]}, True, "no place for the tensor v_head.weight"),
            (tensors | {"lm_head.weight": torch.ones(301, 64)}, False, "lm_head.weight is tied to model.embed_tokens"),
            ({up: tensors[up]}, True, "up_proj.weight is stored together with .*gate_proj"),
        ]:
            with pytest.raises(ModelError, match=message):
                runner.plan_refill(StateDict(given), partial)
        assert run() == before
