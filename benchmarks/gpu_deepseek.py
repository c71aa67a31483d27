"""Measures MLA and MoE on a GPU, with random bfloat16 weights in the shape of DeepSeek-V2-Lite.

  read_gb_s        how fast the card reads 4 GB: the best of a sum and two matrix-vector products
  latent_gb_s      KV cache bytes a second through MLA decode: 16 heads, 64 sequences of 4,096, shuffled pages
  decode           tokens/s of one request through the whole engine, after a prompt of 128; the median of 3 runs
  share_of_floor   the time to read a token's weights at read_gb_s, over the time that a token takes
  decode_4k        as decode, after a prompt of 4,096
  batch_64         output tokens/s for 64 requests of 128 tokens in and 256 out
  prefill_4096     prompt tokens/s

Prefix caching and speculation are off. The last line holds all figures as JSON.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from statistics import median

import deepseek
import torch
from timing import decoding_speed, time_batch
from triton.testing import do_bench_cudagraph

from headlong import LLM
from headlong.bench.ceilings import bandwidth_meter
from headlong.kernels.cuda import CudaKernels
from headlong.kernels.data import Batch, CacheShape
from headlong.runner.state import DeviceState
from headlong.types.sampling import Sampling
from headlong.types.steps import Admission, Entry, Limits, PageWrite, StepPlan


def gb_per_s(size: int, work: Callable[[], object]) -> float:
    return size / do_bench_cudagraph(work, rep=50, return_mode="median") / 1e6


def latent_attention(sequences: int, length: int, rows: int = 1) -> tuple[int, Callable[[], torch.Tensor]]:
    """The size of a KV cache in bytes, and a call that attends over it with each sequence's last `rows`."""
    kernels, total = CudaKernels(torch.bfloat16), sequences * rows
    pages = torch.randperm(sequences * length // kernels.page_size).view(sequences, -1)
    sizes = {"max_num_seqs": sequences, "max_num_batched_tokens": total, "max_logit_rows": total}
    limits = Limits(max_model_len=length, num_pages=pages.numel(), page_size=kernels.page_size, **sizes)
    state, plan = DeviceState(limits, kernels.device), StepPlan()
    for slot in range(sequences):
        plan.admissions.append(Admission(slot=slot, tokens=[0] * length, prompt_length=length, sampling=Sampling()))
        plan.page_writes.append(PageWrite(slot, 0, pages[slot].tolist()))
        plan.entries.append(Entry(slot, rows, rows))
    state.apply(plan)
    kernels.gather(state.slots, state.entries, torch.full_like(state.rows.token, -1), state.rows, state.draws)
    batch = Batch(state.rows, state.entries, {}, has_chunks=rows > 1, has_drafts=False, has_singles=rows == 1)

    cache = kernels.allocate_cache(1, limits.num_pages, CacheShape(1, deepseek.ROTARY, deepseek.LATENT), kernels.dtype)
    rotary, latent = (x.normal_().new_empty(total, deepseek.HEADS, x.shape[-1]).normal_() for x in cache)
    layer = cache.layer(0, state.page_tables[0])
    return sum(x.nbytes for x in cache), lambda: kernels.attention(rotary, layer, batch, 0.1, latent_queries=latent)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    read = bandwidth_meter(4, CudaKernels(torch.bfloat16))()
    figures = {"read_gb_s": round(read), "latent_gb_s": round(gb_per_s(*latent_attention(64, 4096)))}
    draw = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [draw.choices(range(10_000), k=length) for _ in range(count)]

    with tempfile.TemporaryDirectory() as folder:
        deepseek.write_config(folder, deepseek.LAYERS)
        with LLM(folder, device="cuda", load_format="dummy", max_num_seqs=64, **deepseek.OPTIONS) as llm:
            decode, decode_4k = (median(decoding_speed(llm, p, 256) for p in prompts(3, n)) for n in (128, 4096))
            floor = deepseek.bytes_per_token(deepseek.LAYERS) / 1e9 / figures["read_gb_s"]
            figures |= {
                "decode": round(decode),
                "share_of_floor": round(floor * decode, 3),
                "decode_4k": round(decode_4k),
                "batch_64": round(64 * 256 / median(time_batch(llm, prompts(64, 128), [256] * 64) for _ in range(3))),
                "prefill_4096": round(4096 / median(time_batch(llm, prompts(1, 4096), [1]) for _ in range(3))),
            }
    print(json.dumps({"hardware": llm.info.hardware, **figures}))


if __name__ == "__main__":
    main()
