// The conversation, and the box in which it is written.

import { Answer } from "./answer.js";
import { byId, element } from "./dom.js";

const NEAR_END = 40; // pixels

export class Chat {
  #client;
  #history = [];
  #running = null; // the AbortController of the answer under way

  constructor(client) {
    this.#client = client;
  }

  get busy() {
    return this.#running !== null;
  }

  /** `system` is a prompt or empty, and `fields` are the rest of the request. */
  async ask(text, system, fields) {
    const history = this.#history; // `clear` replaces it, and so also forgets this turn
    const question = { role: "user", content: text };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, question];
    const answer = new Answer();
    const { signal } = this.#setRunning(new AbortController());
    byId("transcript").append(element("article", { className: "question text", dir: "auto" }, text), answer.node);
    scrollToEnd();
    try {
      for await (const chunk of this.#client.chat({ ...fields, messages }, signal)) following(() => answer.add(chunk));
      following(() => answer.finish());
    } catch (error) {
      following(() => (signal.aborted ? answer.finish() : answer.fail(error)));
      if (!signal.aborted && !answer.text) byId("message").value ||= text;
    }
    // Many templates refuse two questions in a row, so one without an answer is left out.
    if (answer.text) history.push(question, { role: "assistant", content: answer.text });
    this.#setRunning(null);
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.#history = [];
    byId("transcript").replaceChildren();
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("send").hidden = this.busy;
    byId("stop").hidden = !this.busy;
    return controller;
  }
}

/** Keeps the end in view through a change, unless the reader has scrolled away from it. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_END) scrollToEnd();
}

function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}
