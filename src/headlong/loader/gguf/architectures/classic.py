"""GPT-2 and T5, which share no names with Llama."""

from headlong.loader.gguf import names
from headlong.loader.gguf.architectures import Recipe
from headlong.loader.gguf.settings import Settings


def gpt2(file: Settings) -> Recipe:
    config = file.model("gpt2") | {
        "n_inner": file.header.tensor("blk.0.ffn_up.weight").shape[0],  # the key always says four times the width
        "layer_norm_epsilon": file.need("attention.layer_norm_epsilon", float),
    }
    outer = names.within("transformer", {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"})
    layer = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    layer |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    return Recipe(config, outer | {"output": "lm_head"} | names.in_layers(layer, "transformer.h"), fused_qkv=True)


def t5(file: Settings) -> Recipe:
    config, gated = file.model("t5"), file.has("ffn_gate.weight")
    decoder = "decoder_block_count"
    config |= {
        "d_model": config["hidden_size"],
        "d_ff": config["intermediate_size"],
        "d_kv": file.size("attention.key_length"),
        "num_heads": config["num_attention_heads"],
        "num_layers": config["num_hidden_layers"],
        "num_decoder_layers": None if file.find(decoder, int) is None else file.count_blocks(decoder),
        "relative_attention_num_buckets": file.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": file.need("attention.layer_norm_rms_epsilon", float),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "scale_decoder_outputs": config["tie_word_embeddings"] or not gated,  # the first T5 may store a tied head
        "decoder_start_token_id": file.get("decoder_start_token_id", 0),
    }
    tensors = {"token_embd": "shared", "output": "lm_head"}
    tensors |= _t5_side("enc", "encoder", {"attn": "SelfAttention"}, gated=gated)
    tensors |= _t5_side("dec", "decoder", {"attn": "SelfAttention", "cross_attn": "EncDecAttention"}, gated=gated)
    return Recipe(config, tensors)


def _t5_side(gguf: str, family: str, attentions: names.Names, *, gated: bool) -> names.Names:
    layer: names.Names = {}
    for index, (key, module) in enumerate(attentions.items()):
        layer |= {f"{key}_{part}": f"layer.{index}.{module}.{part}" for part in "qkvo"}
        layer[f"{key}_norm"] = f"layer.{index}.layer_norm"
        layer[f"{key}_rel_b"] = f"layer.{index}.{module}.relative_attention_bias"
    mlp = {"ffn_down": "wo"} | ({"ffn_gate": "wi_0", "ffn_up": "wi_1"} if gated else {"ffn_up": "wi"})
    layer |= names.within(f"layer.{len(attentions)}", names.within("DenseReluDense", mlp) | {"ffn_norm": "layer_norm"})
    last_norm = {f"{gguf}.output_norm": f"{family}.final_layer_norm"}
    return last_norm | names.in_layers(layer, f"{family}.block", f"{gguf}.blk")
