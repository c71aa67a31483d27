"""The model registry: every family, by the names that config.json gives it."""

from headlong.models.bart import Bart
from headlong.models.base import Model
from headlong.models.deepseek_v2 import DeepseekV2
from headlong.models.deepseek_v3 import DeepseekV3
from headlong.models.gemma2 import Gemma2
from headlong.models.gemma3 import Gemma3
from headlong.models.gpt2 import GPT2
from headlong.models.llama import Llama
from headlong.models.mistral import Mistral
from headlong.models.mixtral import Mixtral
from headlong.models.phi3 import Phi3
from headlong.models.qwen2 import Qwen2
from headlong.models.qwen3 import Qwen3
from headlong.models.qwen3_moe import Qwen3Moe
from headlong.models.t5 import T5
from headlong.models.whisper import Whisper

# The architecture, and the model_type for a config that was saved without its model.
FAMILIES: list[tuple[str, str, type[Model]]] = [
    ("BartForConditionalGeneration", "bart", Bart),
    ("BartModel", "bart", Bart),
    ("DeepseekV2ForCausalLM", "deepseek_v2", DeepseekV2),
    ("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekV3),
    ("Gemma2ForCausalLM", "gemma2", Gemma2),
    ("Gemma3ForCausalLM", "gemma3_text", Gemma3),
    ("Gemma3ForConditionalGeneration", "gemma3", Gemma3),
    ("GPT2LMHeadModel", "gpt2", GPT2),
    ("LlamaForCausalLM", "llama", Llama),
    ("LLaMAForCausalLM", "llama", Llama),
    ("MistralForCausalLM", "mistral", Mistral),
    ("MixtralForCausalLM", "mixtral", Mixtral),
    ("Phi3ForCausalLM", "phi3", Phi3),
    ("Qwen2ForCausalLM", "qwen2", Qwen2),
    ("Qwen3ForCausalLM", "qwen3", Qwen3),
    ("Qwen3MoeForCausalLM", "qwen3_moe", Qwen3Moe),
    ("T5ForConditionalGeneration", "t5", T5),
    ("T5WithLMHeadModel", "t5", T5),
    ("WhisperForConditionalGeneration", "whisper", Whisper),
]
