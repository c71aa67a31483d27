// The server's live figures.

import { byId, percent } from "./dom.js";

const share = (part, whole) => (whole ? percent(part / whole) : null);

export class Figures {
  #last = null;

  /** Takes the body of /stats, or null if there is none to be had. */
  show(stats) {
    const now = stats && { tokens: stats.generated_tokens, seconds: performance.now() / 1000 };
    const speed = now && this.#last && (now.tokens - this.#last.tokens) / (now.seconds - this.#last.seconds);
    this.#last = now;
    const figures = {
      speed: speed === null || speed < 0 ? null : speed.toFixed(speed > 0 && speed < 10 ? 1 : 0),
      batch: stats && (stats.waiting ? `${stats.running} + ${stats.waiting}` : stats.running),
      cache: stats && share(stats.used_pages, stats.total_pages),
      hits: stats && share(stats.prefix_hit_tokens, stats.prompt_tokens),
      drafts: stats && share(stats.accepted_tokens, stats.draft_tokens),
    };
    for (const [id, value] of Object.entries(figures)) byId(id).textContent = value ?? "–";
  }
}
