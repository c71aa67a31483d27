// One answer, drawn as its chunks arrive.

import { element } from "./dom.js";
import { Speller } from "./spelling.js";
import { appendRun } from "./tokens.js";

const ENDINGS = { stop: null, length: "cut off at the token limit" };

export class Answer {
  text = "";
  #speller = new Speller();
  #thoughts = element("div", { className: "text", dir: "auto" });
  #reasoning = element("details", { hidden: true, open: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #content = element("div", { className: "text content", dir: "auto" });
  #times = { asked: performance.now(), first: null, last: null };
  #usage = null;
  #finishReason = null;
  node = element("article", { className: "answer", ariaBusy: "true" }, this.#reasoning, this.#content);

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    this.#finishReason = choice.finish_reason ?? this.#finishReason;
    const { content, reasoning_content: reasoning } = choice.delta;
    const tokens = choice.logprobs?.content ?? [];
    for (const token of tokens) this.#speller.push(token);
    if (reasoning) {
      this.#reasoning.hidden = false;
      this.#write(this.#thoughts, reasoning);
    }
    if (content) {
      this.text += content;
      this.#write(this.#content, content);
    }
    if (reasoning || content || tokens.length) {
      this.#times.last = performance.now();
      this.#times.first ??= this.#times.last;
    }
  }

  finish() {
    const { asked, first, last } = this.#times;
    const count = this.#usage?.completion_tokens;
    const reason = this.#finishReason ?? "stopped";
    const facts = [
      count && `${count} ${count === 1 ? "token" : "tokens"}`,
      count > 1 && last > first && `${((1000 * (count - 1)) / (last - first)).toFixed(1)} tokens/s`,
      first && `first after ${Math.round(first - asked)} ms`,
      reason in ENDINGS ? ENDINGS[reason] : reason,
    ];
    this.#end(element("footer", {}, facts.filter(Boolean).join(" · ")));
  }

  fail(error) {
    this.#end(element("p", { className: "error", role: "alert" }, error.message));
  }

  #write(parent, text) {
    for (const run of this.#speller.claim(text)) appendRun(parent, run);
  }

  #end(lastWord) {
    this.node.ariaBusy = "false";
    this.node.append(lastWord);
  }
}
