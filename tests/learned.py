"""Random learned drafters in their published layouts, each with a plain, uncached implementation."""

import copy
import json

import safetensors.torch
import torch
import transformers
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from headlong.loader.files import read_json
from tests.families import CASES, FULL, SLIDING, WINDOW, save_case
from tests.tiny import LLAMA, edit_json, edited_weights, save_llama, save_model

VOCAB, HIDDEN = 53, LLAMA["hidden_size"]
LAYERS = 7  # so that EAGLE-3 reads three different ones


def save_target(folder):
    return narrowed(save_llama(folder, vocab_size=VOCAB, num_hidden_layers=LAYERS))


def narrow(head):
    """Makes one of the first four tokens win, so that random guesses are often right."""
    head[2:4], head[4:] = -head[:2], 0.1 * head[4:]
    head[:4] *= 2


def narrowed(folder):
    with edited_weights(folder) as tensors:
        narrow(tensors["lm_head.weight"])
    return folder


class Plain:
    """`config` and `tensors` are what a checkpoint holds."""

    def __init__(self, target):
        self.target = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        self.tensors, self._generator = {}, torch.Generator().manual_seed(1)

    def save(self, folder, file="model.safetensors"):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        (safetensors.torch.save_file if file.endswith("safetensors") else torch.save)(self.tensors, folder / file)
        return folder

    @torch.no_grad()
    def logprobs(self, tokens, path):
        """Of the token that follows a sequence and then a path of guesses."""
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        return self.logits([each[0] for each in states], torch.tensor([*tokens[1:], *path]), len(path)).log_softmax(0)

    def add(self, name, *shape):
        mean, deviation = ("norm" in name, 0.2) if len(shape) == 1 else (0, 1.5 * shape[1] ** -0.5)
        self.tensors[name] = torch.empty(shape).normal_(float(mean), deviation, generator=self._generator)

    def add_linear(self, name, out, into, bias=False):
        self.add(f"{name}.weight", out, into)
        if bias:
            self.add(f"{name}.bias", out)

    def add_head(self, name, out, into):
        self.add_linear(name, out, into)
        narrow(self.tensors[f"{name}.weight"])

    def linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-6)

    def embed(self, tokens):
        return self.tensors.get("embed_tokens.weight", self.target.get_input_embeddings().weight)[tokens]


class Medusa(Plain):
    def __init__(self, target):
        super().__init__(target)
        self.config = {"medusa_num_heads": 2, "medusa_num_layers": 2}  # a wrong count, as one that is published has
        for head in range(3):
            for block in range(2):
                self.add_linear(f"{head}.{block}.linear", HIDDEN, HIDDEN, bias=True)
            self.add_head(f"{head}.2", VOCAB, HIDDEN)

    def logits(self, states, following, depth):
        x = states[-1][-1]
        for block in range(2):
            x = x + silu(self.linear(f"{depth}.{block}.linear", x))
        return self.linear(f"{depth}.2", x)


class ReDrafter(Plain):
    def __init__(self, target, rnn=True, width=48):
        super().__init__(target)
        sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "exit_dim": width, "num_draft_layers": 2}
        self.config = {"model_type": "recurrent_drafting_drafter", "rnn": rnn} | sizes
        if rnn:
            self.add_linear("rnn_w", HIDDEN, HIDDEN)
            self.add_linear("rnn_u", HIDDEN, HIDDEN, bias=True)
        if width != 2 * HIDDEN:
            self.add_linear("input_proj", width, 2 * HIDDEN, bias=True)
        for block in range(2):
            self.add_linear(f"lm_head.{block}.linear", width, width, bias=True)
        self.add_head("lm_head.2", VOCAB, width)

    def logits(self, states, following, depth):
        state = torch.zeros(HIDDEN)
        for x in self.embed(following[-1 - depth :]):
            state = silu(self.linear("rnn_w", x) + self.linear("rnn_u", state)) if self.config["rnn"] else state + x
        x = torch.cat([states[-1][-1], state])
        x = self.linear("input_proj", x) if "input_proj.weight" in self.tensors else x
        for block in range(2):
            x = x + silu(self.linear(f"lm_head.{block}.linear", x))
        return self.linear("lm_head.2", x)


class Recurrent(Plain):
    """Runs a layer over the whole sequence, and again for each guess, with its last output as one more state."""

    def logits(self, states, following, depth):
        inputs = self.inputs(states)
        for _ in range(depth + 1):
            inputs = torch.cat([inputs, self.layer(self.embed(following[: len(inputs)]), inputs)[-1:]])
        return self.head(inputs[-1])

    def inputs(self, states):
        return states[-1]

    def head(self, x):
        return self.target.lm_head(x)


class Eagle(Recurrent):
    THETA = 500.0  # unlike the target's

    def __init__(self, target):
        super().__init__(target)
        self.add("embed_tokens.weight", VOCAB, HIDDEN)
        self.add_linear("fc", HIDDEN, 2 * HIDDEN, bias=True)
        self.tensors["fc.weight"] /= 3  # with no norm, states would grow from guess to guess
        self.add_layer("layers.0", HIDDEN)

    def add_layer(self, name, into):
        own = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "rope_theta": self.THETA}
        self.config, self.name, inner = LLAMA | own | {"vocab_size": VOCAB}, name, LLAMA["intermediate_size"]
        for part, shape in {"q": (64, into), "k": (32, into), "v": (32, into), "o": (HIDDEN, 64)}.items():
            self.add_linear(f"{name}.self_attn.{part}_proj", *shape)
        for part, shape in {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}.items():
            self.add_linear(f"{name}.mlp.{part}_proj", *shape)
        self.add(f"{name}.post_attention_layernorm.weight", HIDDEN)

    def layer(self, embedded, inputs):
        x = self.linear("fc", torch.cat([embedded, inputs], 1))
        return self.attend_and_feed(x, x)

    def attend_and_feed(self, x, stream):
        def rotate(x):
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(1), angles)
            return torch.cat([turned.real, turned.imag], -1)

        name, angles = self.name, torch.arange(len(x))[:, None] * self.THETA ** -(torch.arange(8) / 8)
        q, k, v = (self.linear(f"{name}.self_attn.{p}_proj", x).view(len(x), -1, 16).transpose(0, 1) for p in "qkv")
        mixed = scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        stream = stream + self.linear(f"{name}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = self.norm(f"{name}.post_attention_layernorm", stream)
        gate, up = (self.linear(f"{name}.mlp.{part}_proj", x) for part in ("gate", "up"))
        return stream + self.linear(f"{name}.mlp.down_proj", silu(gate) * up)


class Eagle3(Eagle):
    KEPT = torch.tensor([3, 2, 1, 0, 6, 7, 8, 19, 21, 36])

    def __init__(self, target, name="midlayer", layers=(2, LAYERS // 2, LAYERS - 3), **config):
        Plain.__init__(self, target)
        self.entered = layers
        self.add_layer(name, 2 * HIDDEN)
        self.config |= {"draft_vocab_size": len(self.KEPT), "norm_before_residual": False} | config
        self.add_linear("fc", HIDDEN, 3 * HIDDEN)
        self.add_head("lm_head", len(self.KEPT), HIDDEN)
        for norm in (f"{name}.hidden_norm", f"{name}.input_layernorm", "norm"):
            self.add(f"{norm}.weight", HIDDEN)
        self.tensors["d2t"] = self.KEPT - torch.arange(len(self.KEPT))
        self.tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.KEPT)

    def inputs(self, states):
        return self.linear("fc", torch.cat([states[layer] for layer in self.entered], 1))

    def layer(self, embedded, inputs):
        normed = self.norm(f"{self.name}.hidden_norm", inputs)
        x = torch.cat([self.norm(f"{self.name}.input_layernorm", embedded), normed], 1)
        return self.attend_and_feed(x, normed if self.config["norm_before_residual"] else inputs)

    def head(self, x):
        return torch.full((VOCAB,), -torch.inf).index_put((self.KEPT,), self.linear("lm_head", self.norm("norm", x)))


class MTP(Recurrent):
    """Saves its own target, whose last layer it takes."""

    NAME = "model.layers.3"

    def __init__(self, folder, case="deepseek_v3"):
        super().__init__(narrowed(save_case(folder, case, vocab_size=VOCAB, num_hidden_layers=4, rms_norm_eps=1e-6)))
        self._layer = copy.deepcopy(self.target.model)
        self._layer.layers, self._layer.norm = self._layer.layers[3:], torch.nn.Identity()
        del self.target.model.layers[3]
        self.add_linear(f"{self.NAME}.eh_proj", HIDDEN, 2 * HIDDEN)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            self.add(f"{self.NAME}.{norm}.weight", HIDDEN)
        with edited_weights(folder) as tensors:
            copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
            tensors |= self.tensors | {
                f"{self.NAME}.{a}.weight": tensors[f"{b}.weight"].clone() for a, b in copies.items()
            }
        edit_json(folder / "config.json", num_hidden_layers=3, num_nextn_predict_layers=1)
        if types := read_json(folder / "config.json").get("mlp_layer_types"):
            edit_json(folder / "config.json", mlp_layer_types=types[:3])

    def layer(self, embedded, inputs):
        both = torch.cat([self.norm(f"{self.NAME}.enorm", embedded), self.norm(f"{self.NAME}.hnorm", inputs)], 1)
        x = self._layer(inputs_embeds=self.linear(f"{self.NAME}.eh_proj", both)[None], use_cache=False)
        return self.norm(f"{self.NAME}.shared_head.norm", x.last_hidden_state[0])


class QwenMTP(Recurrent):
    """Saves its own target. Its layer and its last norm are a model of that family, with one attention layer."""

    NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")

    def __init__(self, folder, case="qwen3_5", *, dedicated=False, **changes):
        one_layer = changes | {"num_hidden_layers": 1, "layer_types": [FULL]}
        alone = save_case(folder.with_name("layer"), case, vocab_size=VOCAB, **one_layer)
        self._layer = transformers.AutoModelForCausalLM.from_pretrained(alone, dtype=torch.float32).model
        with edited_weights(save_case(folder, case, vocab_size=VOCAB, **changes)) as tensors:
            narrow(tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]))
        super().__init__(folder)
        self.add_linear("fc", HIDDEN, 2 * HIDDEN)
        for norm in self.NORMS:
            self.add(f"{norm}.weight", HIDDEN)
        if dedicated:
            self.add("embed_tokens.weight", VOCAB, HIDDEN)
        with edited_weights(alone) as own, edited_weights(folder) as tensors:
            tensors |= {
                name.replace("model.", "mtp."): x for name, x in own.items() if "layers" in name or "norm" in name
            }
            tensors |= {f"mtp.{name}": x - 1 if "norm" in name else x for name, x in self.tensors.items()}
        edit_json(folder / "config.json", mtp_use_dedicated_embeddings=dedicated)

    def layer(self, embedded, inputs):
        both = torch.cat([self.norm(name, x) for name, x in zip(self.NORMS, (embedded, inputs), strict=True)], 1)
        return self._layer(inputs_embeds=self.linear("fc", both)[None], use_cache=False).last_hidden_state[0]


class MiMoMTP(Recurrent):
    """Saves its own target. Its layer is a model of that family, with one dense, sliding layer."""

    NAME = "model.mtp.layers.0"

    def __init__(self, folder):
        one_layer = {"num_hidden_layers": 1, "layer_types": [SLIDING], "mlp_layer_types": ["dense"]}
        alone = save_case(folder.with_name("layer"), "mimo", vocab_size=VOCAB, **one_layer)
        self._layer = transformers.AutoModelForCausalLM.from_pretrained(alone, dtype=torch.float32).model
        super().__init__(narrowed(save_case(folder, "mimo", vocab_size=VOCAB)))
        self._layer.norm = self.target.model.norm = torch.nn.Identity()
        self.add_linear("eh_proj", HIDDEN, 2 * HIDDEN)
        for norm in ("enorm", "hnorm", "final_layernorm"):
            self.add(f"{norm}.weight", HIDDEN)
        with edited_weights(alone) as own, edited_weights(folder) as tensors:
            own = {name.removeprefix("model.layers.0."): x for name, x in own.items() if ".layers." in name}
            for name, x in (own | self.tensors).items():
                tensors[f"{self.NAME}.{name.replace('post_attention', 'pre_mlp')}"] = x
            tensors["model.mtp.layers.1.enorm.weight"] = torch.ones(HIDDEN)  # of the two layers that go unused

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-5)

    def layer(self, embedded, inputs):
        both = torch.cat([self.norm("enorm", embedded), self.norm("hnorm", inputs)], 1)
        return self._layer(inputs_embeds=self.linear("eh_proj", both)[None], use_cache=False).last_hidden_state[0]

    def head(self, x):
        return self.target.lm_head(self.norm("final_layernorm", x))


class Assistant(Plain):
    """Saves its own target, and itself. transformers runs it, on the keys that the last token's own query would see."""

    def __init__(self, folder, case, drafter):
        own = {"vocab_size": VOCAB, "final_logit_softcapping": None}
        super().__init__(narrowed(save_case(folder, case, **own, tie_word_embeddings=False)))
        text = {key: value for key, value in CASES[case].items() if key != "architecture"} | own
        text |= {"hidden_size": 48, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 2}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
        save_model(drafter, "Gemma4AssistantForCausalLM", text_config=text, backbone_hidden_size=HIDDEN)
        with edited_weights(drafter) as tensors:
            narrow(tensors["model.embed_tokens.weight"].mul_(2))
        self._model = transformers.Gemma4AssistantForCausalLM.from_pretrained(drafter, dtype=torch.float32)
        with edited_weights(drafter) as tensors:  # as the two smallest have
            tensors["masked_embedding.centroids.weight"] = torch.ones(1, 48)
            tensors["masked_embedding.token_ordering"] = torch.arange(VOCAB)

    @torch.no_grad()
    def logprobs(self, tokens, path):
        out = self.target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        state, cached = out.last_hidden_state[:, -1:], out.shared_kv_states
        cached = {FULL: cached[FULL], SLIDING: tuple(x[:, :, 1 - WINDOW :] for x in cached[SLIDING])}
        for token in tokens[-1], *path:
            both = torch.cat([self.target.get_input_embeddings()(torch.tensor([[token]])), state], 2)
            out = self._model(
                inputs_embeds=both, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=cached
            )
            state = out.last_hidden_state
        return out.logits[0, 0].log_softmax(0)


KINDS = {
    "medusa": Medusa,
    "redrafter": ReDrafter,
    "redrafter that sums": lambda target: ReDrafter(target, rnn=False, width=2 * HIDDEN),
    "eagle": Eagle,
    "eagle3": Eagle3,
    "eagle3 respelled": lambda target: Eagle3(target, "layers.0", norm_before_residual=True),
    "eagle3 with vLLM's layers": lambda target: Eagle3(
        target, layers=(1, 4, 6), eagle_aux_hidden_state_layer_ids=[1, 4, 6]
    ),
    "eagle3 with SGLang's layers": lambda target: Eagle3(
        target, layers=(1, 4, 6), eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 3, 5]}
    ),
    "eagle3 with the usual layers": lambda target: Eagle3(
        target, eagle_config={"eagle_aux_hidden_state_layer_ids": [2, 3, 4]}
    ),
    "mtp": None,
    "qwen3_next mtp": None,
    "mimo mtp": None,
    "gemma4_moe assistant": None,
    "gemma4_small assistant": None,
}


def save_pair(folder, kind):
    """Returns a drafter's plain implementation, and the arguments with which an engine runs it."""
    target = folder / "target"
    if kind == "mtp":
        return MTP(target), {"model": target, "speculate": "draft"}
    if kind == "qwen3_next mtp":
        return QwenMTP(target, "qwen3_next"), {"model": target, "speculate": "draft"}
    if kind == "mimo mtp":
        return MiMoMTP(target), {"model": target, "speculate": "draft"}
    if kind.endswith("assistant"):
        options = {"model": target, "speculate": "draft", "draft_model": folder / "drafter"}
        return Assistant(target, kind.split()[0], options["draft_model"]), options
    plain = KINDS[kind](save_target(target))
    return plain, {"model": target, "speculate": "draft", "draft_model": plain.save(folder / "drafter")}
