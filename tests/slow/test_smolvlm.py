"""SmolVLM-256M-Instruct in float32 gives transformers' tokens for scikit-image's sample pictures."""

import importlib.util
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from headlong import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = Path(importlib.util.find_spec("skimage").origin).parent / "data"
# Files, the processor's settings, the question, and a word of a good answer.
CASES = [
    (["chelsea.png"], {}, "Which animal is this?", "cat"),
    (["rocket.jpg", "camera.png"], {"do_image_splitting": False}, "Describe the first picture.", "rocket"),
    (["page.png"], {"size": {"longest_edge": 1024}}, "What is the title?", "segmentation"),
]


def test_greedy_tokens():
    with LLM(MODEL, device="cpu", dtype="float32", kv_cache_tokens=4096) as llm:
        model = AutoModelForImageTextToText.from_pretrained(llm.folder, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(llm.folder)
        for files, settings, question, word in CASES:
            parts = [
                *({"type": "image", "image": PICTURES / name} for name in files),
                {"type": "text", "text": question},
            ]
            messages, params = [{"role": "user", "content": parts}], SamplingParams(max_tokens=24, temperature=0)
            [output] = llm.chat(messages, params, mm_processor_kwargs=settings)

            processor = Idefics3Processor(
                Idefics3ImageProcessorPil.from_pretrained(llm.folder, **settings), tokenizer, 64
            )
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            inputs = processor(text=text, images=[Image.open(PICTURES / name) for name in files], return_tensors="pt")
            [wanted] = model.generate(**inputs, max_new_tokens=24, do_sample=False).tolist()
            assert output.prompt_token_ids + output.outputs[0].token_ids == wanted
            assert word in output.outputs[0].text.lower()
