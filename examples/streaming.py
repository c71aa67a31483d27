"""Prints an answer as it is written, and cancels it after the first sentence."""

from headlong import Executor, SamplingParams

with Executor("HuggingFaceTB/SmolLM2-135M-Instruct") as executor:
    messages = [{"role": "user", "content": "Tell a long story about a lighthouse."}]
    request = executor.chat_request(messages, SamplingParams(min_tokens=1000, temperature=0))
    request.streaming = True
    request_id = executor.submit(request)

    while updates := executor.pull():  # empty once no request is open
        for update in updates:
            [output] = update.outputs
            print(output.text, end="", flush=True)
            if "." in output.text:
                executor.cancel(request_id)

print(f"\n({output.finish_reason})")
