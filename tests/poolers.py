"""Tiny random embedders and classifiers, and what transformers computes with them."""

import json

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.tiny import random_prompt, save_model

_SIZES = {"vocab_size": 301, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 322}
_BERT = _SIZES | {"hidden_size": 64, "intermediate_size": 112}
_DECODER = _BERT | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 300}
_IDS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 40, "query_pre_attn_scalar": 16}
_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]

# By family: its name in transformers' classes, and its settings.
FAMILIES = {
    "bert": ("Bert", _BERT),
    "roberta": ("Roberta", _BERT | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRoberta", _BERT | {"type_vocab_size": 1}),
    "distilbert": ("DistilBert", _SIZES | {"dim": 64, "hidden_dim": 112}),
    "mpnet": ("MPNet", _BERT),
    "modernbert": ("ModernBert", _BERT | _IDS | {"local_attention": 24, "classifier_pooling": "mean"}),
    "gemma": ("Gemma3Text", _DECODER | _GEMMA | {"layer_types": _LAYERS}),
    "qwen3": ("Qwen3", _DECODER),
}
# The last has padding tokens: RoBERTa's, which take no position, and a decoder's, which its classifier skips.
TEXTS = [random_prompt(length, length) for length in (1, 2, 17, 64, 65, 150, 320, 31, 5)] + [[7, 1, 1, 9, 300]]
PAIR_TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}{% for m in messages if m.role == role %}"
    "{{ role }}: {{ m.content }}\n{% endfor %}{% endfor %}answer:"
)


def save_pooler(folder, family, head="Model", **settings):
    name, usual = FAMILIES[family]
    return save_tokenizer(save_model(folder, name + head, **usual | settings))


def save_tokenizer(folder):
    """Its tokens are the 256 bytes, and it frames texts and pairs as BERT's does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 257), ("[CLS]", 256))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[SEP]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_modules(folder, *modules, **settings):
    """Writes sentence-transformers' files. A module is its kind, its config, and any tensors."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, *tensors) in enumerate(modules, start=1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (own := folder / listed[-1]["path"]).mkdir(exist_ok=True)
        (own / "config.json").write_text(json.dumps(config))
        for each in tensors:
            safetensors.torch.save_file(each, own / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def dense_module(in_features, out_features, activation="Tanh"):
    generator = torch.Generator().manual_seed(out_features)
    weight, bias = (torch.randn(out_features, *size, generator=generator) / 8 for size in ([in_features], []))
    config = {"in_features": in_features, "out_features": out_features, "activation_function": f"torch.nn.{activation}"}
    return "Dense", config, {"linear.weight": weight, "linear.bias": bias}


def load(folder):
    import transformers

    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def hidden_states(model, tokens):
    return model(input_ids=torch.tensor([tokens])).last_hidden_state[0]


@torch.no_grad()
def logits(model, tokens, **inputs):
    return model(input_ids=torch.tensor([tokens]), **inputs).logits[0]


def usual_embeddings(model, texts):
    """Those of a model without sentence-transformers' files."""
    pool = (lambda x: x[-1]) if model.config.model_type == "qwen3" else (lambda x: x.mean(0))
    return torch.nn.functional.normalize(torch.stack([pool(hidden_states(model, text)) for text in texts]))


def embed(llm, texts, **keywords):
    return torch.tensor([each.outputs.embedding for each in llm.embed(texts, **keywords)])


def classify(llm, texts, **keywords):
    return torch.tensor([each.outputs.probs for each in llm.classify(texts, **keywords)])
