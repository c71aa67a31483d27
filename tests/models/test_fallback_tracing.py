"""Llama's code, changed in each way that could make the fallback wrong: it must follow that, or refuse by name."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import masking_utils
from transformers.models.llama import modeling_llama as llama

from headlong import LLM, ModelError
from headlong.loader.config import read_config
from headlong.types.options import EngineOptions
from tests.any_architecture import assert_matches, save_architecture
from tests.tiny import random_prompt

OPTIONS = {"device": "cpu", "threads": 1, "model_impl": "transformers"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_architecture(folder, "llama", num_hidden_layers=1)


def places(x):
    return torch.arange(x.shape[1])[:, None]


def overwritten(x, index, value):
    x = x.clone()
    x[index] = value(x[index])
    return x


def through_an_alias(x):
    x = x.clone()
    x.view(-1, 16)[:, 3:7].mul_(3)
    return x


def before_the_mlp(monkeypatch, change):
    forward = llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: forward(self, change(x)))


def with_mask(monkeypatch, function):
    def create(**settings):
        return masking_utils.create_causal_mask(**settings, and_mask_function=function)

    monkeypatch.setattr(llama, "create_causal_mask", create)


def around_attention(monkeypatch, change):
    """`change` takes the arguments that follow the module, and gives a list and a dict of new ones."""
    find = llama.ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(*names):
        def attend(module, *args, **settings):
            args, added = change(*args)
            return find(*names)(module, *args, **settings | added)

        return attend

    monkeypatch.setattr(llama.ALL_ATTENTION_FUNCTIONS, "get_interface", get_interface)


def assert_refused(folder, *causes):
    with pytest.raises(ModelError) as refusal:
        LLM(folder, **OPTIONS).close()
    assert all(cause in str(refusal.value) for cause in ("LlamaForCausalLM", *causes)), refusal.value


FOLLOWED = {
    "positions of its own": lambda x: x * (1 + places(x) / 9),
    "only far positions": lambda x: x * (1 + places(x) // 40),
    "a slice in place": lambda x: overwritten(x, (..., slice(8, 20)), torch.tanh),
    "an alias in place": through_an_alias,
    "a mask in place": lambda x: x.clone().index_put_((x > 1,), torch.tensor(0.5)),
    "padding and a flip": lambda x: F.pad(x[..., 4:], (1, 3), value=2.0).flip(-1),
    "rounding to integers": lambda x: (x * 4).long().float() / 4,
    "a softmax across heads": lambda x: x.unflatten(2, (4, 16)).softmax(2).flatten(2),
    "the largest few": lambda x: torch.zeros_like(x).scatter(2, *reversed(x.topk(9))),
    "tokens moved and put back": lambda x: x.flip(1).transpose(1, 2).contiguous().sin().transpose(1, 2).flip(1),
    "a product within a row": lambda x: (x.view(-1, 8, 8) @ x.view(-1, 8, 8)).view_as(x),
    "a constant matrix": lambda x: x @ torch.ones(64, 64).tril() / 8,
    "a norm of each head": lambda x: F.layer_norm(x.unflatten(2, (4, 16)), (16,)).flatten(2),
}
MIXES, OTHERWISE = "mixes tokens outside attention", "computes otherwise for a sequence of 256 tokens"
REFUSED = {
    "a shift": (lambda x: x + F.pad(x[:, :-1], (0, 0, 1, 0)), MIXES),
    "a shift of one channel": (lambda x: overwritten(x, (..., 0), lambda own: own.flip(1)), MIXES),
    "a swap": (lambda x: x.flip(1), MIXES),
    "a running sum": (lambda x: x.cumsum(1), MIXES),
    "a tiny share of the mean": (lambda x: x + 1e-12 * x.mean(1, keepdim=True), MIXES),
    "a norm of everything": (lambda x: x / x.abs().max(), MIXES),
    "a convolution": (lambda x: F.conv1d(x.mT, torch.ones(64, 1, 3), padding=1, groups=64).mT, MIXES),
    "attention of its own": (lambda x: (x @ x.mT).softmax(-1) @ x, MIXES),
    "a reshape across tokens": (lambda x: x.reshape(1, 64, -1).mT.contiguous(), MIXES),
    "a roll by the traced length": (lambda x: x.roll(5, 1), "not known to keep tokens apart (roll)"),
    "the first token": (lambda x: overwritten(x, (0, 0), torch.tanh), "does not treat all tokens alike"),
    "tokens past the traced ones": (lambda x: torch.cat([x[:, :100], x[:, 100:].flip(1)], 1), OTHERWISE),
    "a branch on the length": (lambda x: x.tanh() if x.shape[1] > 200 else x, OTHERWISE),
    "a scale by the length": (lambda x: x * math.log(x.shape[1]), OTHERWISE),
    "positions from the end": (lambda x: x * places(x).flip(0), OTHERWISE),
    "noise": (lambda x: x + torch.rand(64), OTHERWISE),
    "a branch on values": (lambda x: x if x[0, 0, 0] else -x, "depend on a tensor's values"),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_treats_each_token_alone_is_followed(saved, monkeypatch, name):
    before_the_mlp(monkeypatch, FOLLOWED[name])
    assert_matches(*saved, [random_prompt(45)])


@pytest.mark.parametrize("name", REFUSED)
def test_what_does_not_is_refused(saved, monkeypatch, name):
    before_the_mlp(monkeypatch, REFUSED[name][0])
    assert_refused(saved[0], REFUSED[name][1])


def test_a_refusal_names_the_module(saved, monkeypatch):
    before_the_mlp(monkeypatch, REFUSED["a running sum"][0])
    assert_refused(saved[0], "model.layers.0.mlp (LlamaMLP) mixes tokens outside attention (cumsum)")


def test_the_window_is_the_masks_whatever_attention_is_told(saved, monkeypatch):
    with_mask(monkeypatch, lambda batch, head, query, key: query - key < 11)
    around_attention(monkeypatch, lambda *args: (args, {"sliding_window": 30}))
    assert_matches(*saved, [random_prompt(45)])


def test_attention_in_chunks_is_cut_to_one_chunk(saved, monkeypatch):
    with_mask(monkeypatch, lambda batch, head, query, key: query // 64 == key // 64)
    assert read_config(saved[0], EngineOptions(**OPTIONS))[1].context.longest == 64
    assert_matches(*saved, [random_prompt(60)])


@pytest.mark.parametrize(
    "function",
    [
        lambda batch, head, query, key: (query - key) % 2 == 0,
        lambda batch, head, query, key: (query - key < 100) | (key < 4),
        lambda batch, head, query, key: query - key != 1,
    ],
    ids=["dilated", "a window and the first tokens", "a gap"],
)
def test_any_other_mask_is_refused(saved, monkeypatch, function):
    with_mask(monkeypatch, function)
    assert_refused(saved[0], "neither causal nor a sliding window")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q, k, v, mask: ((q, k, v, mask + torch.arange(q.shape[2])), {}), "changes its attention mask"),
        (lambda q, k, v, mask: ((q, k, v, torch.zeros(mask.shape)), {}), "builds its own attention mask"),
        (lambda q, k, v, mask: ((q, k, v, None), {}), "attends without a mask"),
        (lambda q, k, v, mask: ((q, k[:, :, 1:], v[:, :, 1:], mask), {}), "other than the sequence's own tokens"),
        (lambda q, k, v, mask: ((q, k, v.flip(2), mask), {}), MIXES),
        (lambda *args: (args, {"position_bias": torch.zeros(4)}), "passes position_bias to attention"),
        (lambda *args: (args, {"softcap": 30.0}), "computes attention in a way of its own"),  # Llama's ignores it
    ],
)
def test_arguments_that_attention_cannot_honour_are_refused(saved, monkeypatch, change, cause):
    around_attention(monkeypatch, change)
    assert_refused(saved[0], "LlamaAttention", cause)


def test_an_eager_attention_that_is_not_the_usual_one_is_refused(saved, monkeypatch):
    usual = llama.eager_attention_forward

    def clipped(module, queries, *args, **settings):
        return usual(module, queries.clamp(-20, 20), *args, **settings)

    monkeypatch.setattr(llama, "eager_attention_forward", clipped)
    assert_refused(saved[0], "computes attention in a way of its own")


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x: torch.cat([x[..., 8:], x[..., :8]], -1),
        lambda x: torch.cat([x[..., 8:], -x[..., :8]], -1),
        lambda x: -x.flip(-1),
        lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1).flip(1),
    ],
    ids=["no signs", "backwards", "other pairs", "other heads"],
)
def test_what_resembles_rope_is_followed(saved, monkeypatch, rotate):
    monkeypatch.setattr(llama, "rotate_half", rotate)
    assert_matches(*saved, [random_prompt(45)])


def test_experts_with_a_far_clamp_are_refused(tmp_path, monkeypatch):
    model = save_architecture(tmp_path, "olmoe", num_hidden_layers=1)
    kind = type(model.model.layers[0].mlp.experts)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, *routes: forward(self, x.clamp(-500, 500), *routes))
    with pytest.raises(ModelError, match="has experts that are not MLPs with a known activation"):
        LLM(tmp_path, **OPTIONS)
