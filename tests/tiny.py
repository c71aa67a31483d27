"""Models that are small enough to make in a test."""

import contextlib
import copy
import json
import warnings

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMA = {
    "vocab_size": 301,  # not a multiple of any vector width
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ADDS_ONE = ("Gemma2", "Gemma3", "MuseGlimmerTextCentered", "Qwen3_5", "Qwen3Next")  # to their norms' gains
_BUFFERS = (
    "e_score_correction_bias",
    "expert_bias",
    "layer_scalar",
    "std_bias",
    "std_scale",
)  # which are trained, though not as parameters
_GAINS = ("layer_scalar", "std_scale", "router.scale", "per_expert_scale")
_TO_THE_LIMIT = {"gate_up_proj": 7, "down_proj": 1 / 25}  # so that a quarter of gpt-oss's gates and ups exceed ±7
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"


def save_model(folder, architecture, *, dtype=torch.float32, max_shard_size="1GB", **config):
    """Saves a seeded random model of the transformers class that `architecture` names, and returns its folder.

    No weight keeps a neutral value, and attention, routing and logits are far from uniform, so that a mistake shows.
    """
    import transformers  # takes seconds, and most tests do without it

    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**copy.deepcopy(config)))  # it fills in the dicts that it is given
    generator = torch.Generator().manual_seed(0)
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(_BUFFERS)]
    for name, weight in [*model.named_parameters(), *buffers]:
        path, _, leaf = name.rpartition(".")
        owner = type(model.get_submodule(path)).__name__
        is_gain = owner.endswith("Norm") and leaf == "weight" and not owner.startswith(_ADDS_ONE)
        is_gain |= owner.endswith("NormGated") and leaf == "weight"
        is_gain |= name.endswith(_GAINS)
        deviation = 1.5 * weight.shape[0 if owner == "Conv1D" else -1] ** -0.5 if weight.ndim > 1 else 0.2
        if owner.endswith("ScaledWordEmbedding"):
            deviation /= 2  # or a tied head would only echo its input
        if owner == "Conv1d" and leaf == "weight":
            deviation /= weight.shape[1] ** 0.5
        if owner in ("Conv2d", "Conv3d") and leaf == "weight":
            deviation = 1.5 * weight[0].numel() ** -0.5
        if owner == "GptOssExperts":
            deviation *= _TO_THE_LIMIT.get(leaf, 1)
        mean = -3.0 if leaf == "A_log" else float(is_gain)  # a state then lasts for dozens of tokens
        weight.data.normal_(mean, deviation, generator=generator)
    for name, bound in model.named_buffers():  # Gemma 4's clipped projections, which these bounds cut into
        if name.endswith(("put_min", "put_max")):
            bound.uniform_(1, 2, generator=generator).mul_(-1 if name.endswith("min") else 1)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def save_llama(folder, **settings):
    """The keywords go to `save_model`, and override `LLAMA`."""
    return save_model(folder, "LlamaForCausalLM", **LLAMA | settings)


def save_byte_tokenizer(folder):
    """Saves a tokenizer whose tokens are the 256 bytes. It has a chat template and no EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def save_lora(model, folder, *, seed=0, deviation=0.1, **settings):
    """Saves a seeded random LoRA for a transformers model. Returns a copy of the model on which PEFT runs it."""
    from peft import LoraConfig

    config = LoraConfig(
        **{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    )
    return _save_adapter(model, folder, config, seed, deviation)


def save_soft_prompt(model, folder, *, seed=0, deviation=0.1, rows=5, **settings):
    """The same for prompt tuning."""
    from peft import PromptTuningConfig

    config = PromptTuningConfig(**{"task_type": "CAUSAL_LM", "num_virtual_tokens": rows} | settings)
    return _save_adapter(model, folder, config, seed, deviation)


def save_tuned(model, folder, *, vocab_size=None, seed=0, save_embedding_layers="auto", config=None, **settings):
    """As `save_lora`, for one that may also train the embeddings, the head and norms, on a vocabulary of another size.

    What is trained moves away from the model's own values, and PEFT saves what it would by default.
    """
    from peft import LoraConfig, get_peft_model

    model = copy.deepcopy(model)
    config = config or LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):  # which are about tied weights
        torch.manual_seed(seed)
        if vocab_size:
            usual = len(model.get_input_embeddings().weight)
            model.resize_token_embeddings(vocab_size)
            for table in () if save_embedding_layers else (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight.data[usual:] = table.weight.data[:usual].mean(0)  # without the noise, which is not saved
        tuned = get_peft_model(model, config)
        for name, weight in tuned.named_parameters():
            if "magnitude" in name:
                weight.data *= 0.7 + 0.6 * torch.rand(weight.shape)
            elif "lora_" in name:
                weight.data.normal_(0, 0.08)
            elif weight.requires_grad:
                weight.data += 0.15 * torch.randn(weight.shape)
        tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return tuned.eval()


def _save_adapter(model, folder, config, seed, deviation):
    from peft import get_peft_model

    tuned, generator = get_peft_model(copy.deepcopy(model), config), torch.Generator().manual_seed(seed)
    for name, weight in tuned.named_parameters():
        if "magnitude" in name:
            weight.data *= 0.7 + 0.6 * torch.rand(weight.shape, generator=generator)
        elif weight.requires_grad:
            weight.data.normal_(0, deviation, generator=generator)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.eval()


def random_prompt(length, seed=0):
    return torch.randint(LLAMA["vocab_size"], (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path, drop=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@contextlib.contextmanager
def edited_weights(folder):
    """Yields a checkpoint's tensors by name, and then saves them."""
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    yield tensors
    path.unlink()  # a model that transformers has loaded still maps the old file
    path.write_bytes(safetensors.torch.save(tensors))
