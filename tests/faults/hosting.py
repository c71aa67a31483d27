"""Programs that host an engine in ways that would spoil the tests' own process. Usage: hosting NAME FOLDER"""

import asyncio
import faulthandler
import os
import pickle
import resource
import selectors
import signal
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from headlong import (
    LLM,
    AsyncLLM,
    EngineError,
    Executor,
    Request,
    SamplingParams,
    ShardedLatentAttention,
    audio_features,
)
from tests.every_kind import digest, negate

OPTIONS = {"device": "cpu", "threads": 2}
SHORT = Request("a", SamplingParams(max_tokens=4, seed=0))
ENDLESS = Request("a", SamplingParams(max_tokens=10**5), streaming=True)


def make_layer(folder):
    layer = ShardedLatentAttention(folder, numa_shards=1, threads=2)
    layer.load_weights(folder, 1)
    layer.allocate_pages(1)
    return layer


def bits_of(output):
    """Logits are compared as bytes, since a thread that flushes denormals would read them as zeros."""
    logits = [each.generation_logits for each in output.outputs]
    return (
        digest(output)[0],
        [each.cumulative_logprob for each in output.outputs],
        [
            rows.numpy().tobytes()
            for rows in (output.context_logits, output.encoder_output, *logits)
            if rows is not None
        ],
    )


def compute(root, work):
    """Relative paths outlive the working directory that they were given in."""
    results = {"features": audio_features(work["samples"], root / "whisper", sample_rate=16000).tobytes()}
    with make_layer(root / "deepseek") as layer:
        results["layer"] = layer(work["states"], [5], [[0]], [0]).numpy().tobytes()
    for name, (options, requests) in work["engines"].items():
        os.chdir(root)
        with LLM(name, batched_logits_processor=negate, **OPTIONS | options) as llm:
            os.chdir("/")
            results[name] = [bits_of(output) for output in llm.generate(requests)]
    return results


async def finish(llm, request):
    return [output async for output in llm.generate(request)][-1]


def set_soft_limit(kind, most):
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def unusual(root):
    work, results = pickle.loads((root / "work").read_bytes()), []
    torch.set_default_device("meta")
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("medium")
    torch.set_num_threads(3)
    torch.use_deterministic_algorithms(True)
    np.seterr(all="raise")
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy's own
    threading.stack_size(2**15)
    socket.setdefaulttimeout(0.001)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    set_soft_limit(resource.RLIMIT_NOFILE, 32)
    set_soft_limit(resource.RLIMIT_STACK, 2**18)
    set_soft_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**32)
    os.close(0)
    os.close(2)
    sys.stderr, random_state = None, torch.get_rng_state()

    for dtype in torch.bfloat16, torch.float64:
        torch.set_default_dtype(dtype)
        with torch.autocast("cpu"), torch.inference_mode():
            results.append(compute(root, work))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert threading.stack_size(2**15) == 2**15

    with tempfile.TemporaryDirectory() as doomed:
        os.chdir(doomed)
    llm = AsyncLLM(root / "llama", batched_logits_processor=negate, **OPTIONS)
    served = [bits_of(asyncio.run(finish(llm, request))) for request in work["engines"]["llama"][1]]
    llm.close()
    (root / "results").write_bytes(pickle.dumps((results, served)))


def forking(root):
    llm, executor, served = (kind(root / "vast", **OPTIONS) for kind in (LLM, Executor, AsyncLLM))
    layer, states = make_layer(root / "deepseek"), torch.ones(1, 64)
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # the child would share an epoll, and empty it at exit
    expected, attended = digest(llm.generate(SHORT)[0]), layer(states, [1], [[0]], [0])
    stream, request_id = loop.run_until_complete(served.submit(SHORT)), executor.submit(ENDLESS)
    executor.pull(request_id)

    if not (child := os.fork()):
        for call in [
            lambda: llm.generate(SHORT),
            lambda: executor.submit(SHORT),
            lambda: executor.pull(request_id),
            lambda: executor.inspect(request_id),
            lambda: asyncio.run(anext(stream)),
            lambda: asyncio.run(finish(served, SHORT)),
            lambda: layer(states, [1], [[0]], [0]),
        ]:
            with pytest.raises(EngineError, match="forked"):
                call()
        asyncio.run(stream.aclose())
        for owner in llm, served, layer:  # the executor is closed by the exit
            owner.close()
        with LLM(root / "vast", **OPTIONS) as own:
            assert digest(own.generate(SHORT)[0]) == expected
        return

    assert os.waitpid(child, 0)[1] == 0
    assert executor.inspect(request_id).state == "decoding"
    executor.cancel(request_id)
    assert digest(loop.run_until_complete(anext(stream))) == expected
    assert digest(llm.generate(SHORT)[0]) == digest(loop.run_until_complete(finish(served, SHORT))) == expected
    assert torch.equal(layer(states, [1], [[0]], [0]), attended)


if __name__ == "__main__":
    faulthandler.enable(sys.stdout)
    sys.excepthook = lambda *error: traceback.print_exception(*error, file=sys.stdout)
    {"unusual": unusual, "forking": forking}[sys.argv[1]](Path(sys.argv[2]))
