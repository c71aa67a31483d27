"""The error of the GPU's narrow formats on real weights, against bfloat16. It needs no GPU.

transformers runs the model in float32, and is made to round whatever the engine would, by the engine's own rule. A GPU
test checks that the kernels move the logits as far as this does. The text and its chunks are cpu_perplexity.py's.

  divergence   the mean Kullback-Leibler divergence of a token's distribution from the unrounded one, in nats
  same best    the share of places at which the likeliest token stays the same
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

CHUNK = 512
FORMATS = [("quantization", "int8"), ("quantization", "fp8"), ("quantization", "int4"), ("kv_cache_dtype", "fp8")]


class Fp8Cache(DynamicCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = (x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
        return super().update(keys, values, *args, **kwargs)


def simulate(model: Any, option: str, kind: str) -> Any:
    from headlong.kernels.cuda.weights.storage import CudaWeightStorage, quantize

    def rounded(x: Tensor) -> Tensor:
        format, values, scales, zeros = quantize(x.flatten(0, -2), CudaWeightStorage.quantizations[kind])
        assert scales is not None
        group = torch.arange(x.shape[-1]) // (format.group or x.shape[-1])
        return ((values.float() - (0 if zeros is None else zeros[:, group])) * scales[:, group]).view_as(x)

    if option == "kv_cache_dtype":
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"past_key_values": Fp8Cache()}), with_kwargs=True
        )
    for name, layer in model.named_modules():
        if option == "quantization" and name.endswith("_proj"):
            layer.weight.data = rounded(layer.weight.data)
            if kind == "fp8":
                layer.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model).encode(
        "\n".join(topics[name] for name in sorted(topics)), verbose=False
    )
    chunks = torch.tensor(tokens[: args.chunks * CHUNK]).view(-1, 1, CHUNK)
    following, exact = chunks[:, 0, CHUNK // 2 + 1 :].reshape(-1, 1), None
    print(f"{'':22}perplexity  divergence  same best")
    for option, kind in [("unrounded", ""), *FORMATS]:
        model = simulate(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"), option, kind)
        logs = torch.cat([model(chunk).logits[0, CHUNK // 2 : -1].log_softmax(1) for chunk in chunks])
        exact = logs if exact is None else exact
        perplexity, divergence = (-logs.gather(1, following)).mean().exp(), (exact.exp() * (exact - logs)).sum(1).mean()
        same = (logs.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{option + ' ' + kind:22}{perplexity:10.3f}{divergence:12.4f}{same:11.1%}", flush=True)


if __name__ == "__main__":
    main()
