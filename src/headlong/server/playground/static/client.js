// The server's routes. Every failure is an Error whose message is meant for the user.

export class KeyError extends Error {}

export class Client {
  key = "";

  async get(path) {
    return (await this.#fetch(path)).json();
  }

  /** Yields the chunks of a streamed chat. */
  async *chat(fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
    for await (const data of events(await this.#fetch("v1/chat/completions", { method: "POST", body, signal }))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
    throw new Error("The connection was lost before the answer ended.");
  }

  async #fetch(path, options = {}) {
    const headers = { "Content-Type": "application/json" };
    // A header's characters stand for bytes, and the server compares the key's UTF-8.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401) {
      throw new KeyError(this.key ? "The API key is wrong." : "This server needs an API key. Enter it in the settings.");
    }
    const body = await response.json().catch(() => null); // a proxy's errors are not JSON
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}

/** Yields each event's data, until the stream ends or breaks. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice("data:".length).trim();
  }
}
