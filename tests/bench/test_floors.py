import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

from headlong import LLM
from headlong.bench.floors import Ceilings, find_floors
from headlong.bench.workload import Timing, Workload
from headlong.types.messages import AttentionSizes, MatrixSizes, Sizes
from tests.families import MAIN_CASES, save_case

DENSE = Sizes(
    layers=[MatrixSizes("Q8_0", values=1000, bytes=1100)],
    head=[MatrixSizes("float32", values=100, bytes=400)],
    attention=[AttentionSizes(window, cell_bytes=10, cell_multiplications=6) for window in (0, 4)],
    dtype="float32",
)
SLOW_MEMORY = Ceilings(1, {"Q8_0": 1e9, "float32": 1e9})
SLOW_PRODUCTS = Ceilings(1e9, {"Q8_0": 2, "float32": 1})
# A request has 10 tokens in and 3 out. Its prompt sees 55 + 34 cells, and its two later steps 11 + 4 and 12 + 4.
PROMPT_CELLS, STEP_CELLS = 89, 15.5


def floors_of(ceilings, arrivals, *, sizes=DENSE, concurrency=None):
    count = len(arrivals)
    workload = Workload(input_len=10, output_len=3, num_prompts=count, concurrency=concurrency or count)
    timings = [Timing(arrival=at, first_token=1, last_token=2, prompt_tokens=10, output_tokens=3) for at in arrivals]
    return find_floors(sizes, ceilings, workload, timings, max_num_seqs=64, drafted=False)


def test_a_lone_request_reads_the_weights_and_its_cache_in_each_step():
    floors, step = floors_of(SLOW_MEMORY, [0, 1e6], concurrency=1), 1500 + 10 * STEP_CELLS
    assert floors.prefill_tokens_per_s == pytest.approx(10 / 1500)
    assert floors.decode_tokens_per_s == pytest.approx(1 / step)
    assert floors.output_tokens_per_s == pytest.approx(3 / (1500 + 2 * step))
    assert floors.request_latency_ms == pytest.approx(1000 * (1500 + 2 * step))


def test_a_batch_shares_the_weights_but_not_the_cache():
    floors, step = floors_of(SLOW_MEMORY, [0] * 4), 1500 + 4 * 10 * STEP_CELLS
    assert floors.decode_tokens_per_s == pytest.approx(1 / step)
    assert floors.output_tokens_per_s == pytest.approx(12 / (1500 + 2 * step))


def test_each_sequence_reads_its_recurrent_states_in_each_step(tmp_path):
    floors = floors_of(SLOW_MEMORY, [0] * 4, sizes=replace(DENSE, state_bytes=70))
    assert floors.decode_tokens_per_s == pytest.approx(1 / (1500 + 4 * (10 * STEP_CELLS + 70)))
    assert sizes_of(save_case(tmp_path, "lfm2")).state_bytes == 3 * 2 * 64 * 4  # layers, past inputs, width, float32


def test_requests_take_turns_to_multiply():
    prompt, step = 10 * 1000 / 2 + 100 + 6 * PROMPT_CELLS, 1000 / 2 + 100 + 6 * STEP_CELLS
    floors = floors_of(SLOW_PRODUCTS, [0] * 3)
    assert floors.time_to_first_token_ms == pytest.approx(1000 * prompt * (1 + 2 + 3) / 3)
    assert floors.time_per_output_token_ms == pytest.approx(1000 * 3 * step)
    assert floors.output_tokens_per_s == pytest.approx(3 / (prompt + 2 * step))


@pytest.mark.parametrize(("batch", "chosen"), [(1, 1 / 4), (2, 7 / 16)])
def test_only_chosen_experts_are_read(batch, chosen):
    sizes = replace(DENSE, layers=[MatrixSizes("Q8_0", values=1000, bytes=1600, share=1 / 4)], attention=[])
    assert floors_of(SLOW_MEMORY, [0] * batch, sizes=sizes).decode_tokens_per_s == pytest.approx(
        1 / (1600 * chosen + 400)
    )


def sizes_of(folder, **options):
    with LLM(folder, device="cpu", threads=1, speculate="off", max_model_len=32, max_num_seqs=1, **options) as llm:
        return llm.info.sizes


@pytest.mark.parametrize("name", MAIN_CASES)
def test_every_matrix_of_a_checkpoint_is_counted_once(tmp_path, name):
    folder = save_case(tmp_path, name)
    sizes, tensors = sizes_of(folder), load_file(folder / "model.safetensors")
    matrices = [key for key, each in tensors.items() if each.ndim == 2 + key.endswith("_proj") and "bias" not in key]
    inside = {"layers", "h", "per_layer_model_projection"}
    stored = {key: tensors[key].numel() for key in matrices if inside & {*key.split(".")} and "vision" not in key}
    assert sum(each.values for each in sizes.layers) == sum(stored.values())
    routed = sum(count for key, count in stored.items() if ".experts." in key)
    assert sum(each.values for each in sizes.layers if each.share < 1) == routed


def test_sizes_are_of_latents_and_weights_as_they_are_held(tmp_path):
    sizes = sizes_of(save_case(tmp_path, "deepseek_v3"), quantization="int8", kv_cache_dtype="fp8")
    assert sizes.head == [MatrixSizes("Q8_0", values=301 * 64, bytes=304 * 64 * 34 // 32)]
    assert {each.share for each in sizes.layers} == {1, 3 / 12}
    assert set(sizes.attention) == {AttentionSizes(0, 32 + 16, 4 * (32 + 16 + 32))}
