import json

from headlong import LLM, SamplingParams
from tests.faults.harness import engine_in_a_thread
from tests.vision import ask, noise, save_vision_model


def test_both_forms_of_a_batch_line_take_images(command, tmp_path):
    folder, source, target = save_vision_model(tmp_path / "model", "qwen3_vl"), tmp_path / "in", tmp_path / "out.jsonl"
    messages, kwargs = [ask(noise(40, 56), "What?")], {"mm_processor_kwargs": {"max_pixels": 600}}
    line = {"messages": messages, "max_tokens": 8, "temperature": 0} | kwargs
    lines = [line, {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": line}]
    with LLM(folder, device="cpu", threads=1, kv_cache_tokens=512) as llm:
        [wanted] = llm.chat(messages, SamplingParams(max_tokens=8, temperature=0), **kwargs)
    results = []
    for each in lines:
        source.write_text(json.dumps(each))
        target.unlink(missing_ok=True)
        with engine_in_a_thread():
            command("generate", folder, "--device", "cpu", "--threads", 1, "--input", source, "--output", target)
        results.append(json.loads(target.read_text()))
    assert results[0]["outputs"][0]["text"] == wanted.outputs[0].text
    assert results[1]["response"]["body"]["choices"][0]["message"]["content"] == wanted.outputs[0].text
