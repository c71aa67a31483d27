// Shaded tokens, and the card that lists what else the model might have said.

import { element, percent } from "./dom.js";
import { label } from "./spelling.js";

const MARGIN = 8; // pixels around the card
const tokensOf = new WeakMap();

/** Adds a run of text to `parent`. One that took several tokens is shaded by their joint probability. */
export function appendRun(parent, { text, tokens }) {
  if (!tokens) return parent.append(text);
  if (tokensOf.get(parent.lastChild) === tokens) return parent.lastChild.append(text);
  // One tab stop for each text; the arrow keys move within it.
  const span = element("span", { className: "token", tabIndex: parent.firstElementChild ? -1 : 0 }, text);
  span.style.setProperty("--doubt", 1 - Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0)));
  span.classList.toggle("drafted", tokens.some((token) => token.drafted));
  tokensOf.set(span, tokens);
  parent.append(span);
}

export function showAlternatives(area, card) {
  let shown = null;

  function show(span) {
    shown?.removeAttribute("aria-describedby");
    shown = tokensOf.has(span) && span.isConnected ? span : null;
    card.hidden = !shown;
    if (!shown) return;
    shown.setAttribute("aria-describedby", card.id);
    card.replaceChildren(...tokensOf.get(shown).map(table));
    place(card, shown.getBoundingClientRect());
  }

  area.addEventListener("mouseover", (event) => show(event.target));
  area.addEventListener("focusin", (event) => show(event.target));
  area.addEventListener("mouseleave", () => show(null));
  area.addEventListener("focusout", () => show(null));
  area.addEventListener("scroll", () => show(shown));
  area.addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape") show(null);
    if (!tokensOf.has(target)) return;
    if (key === "ArrowLeft") target.previousElementSibling?.focus();
    if (key === "ArrowRight") target.nextElementSibling?.focus();
  });
}

function table(token, index, tokens) {
  const isChosen = (other) => other.token === token.token && other.logprob === token.logprob;
  const likeliest = token.top_logprobs ?? [];
  const rows = (likeliest.some(isChosen) ? likeliest : [...likeliest, token]).map((each) => row(each, isChosen(each)));
  const name = tokens.length > 1 ? `Token ${index + 1} of ${tokens.length}` : "Token";
  return element("table", {}, element("caption", {}, name, token.drafted ? ", drafted" : ""), ...rows);
}

function row(token, isChosen) {
  const probability = Math.exp(token.logprob);
  const cells = [label(token), percent(probability), token.logprob.toFixed(2)].map((text) => element("td", {}, text));
  const node = element("tr", { className: isChosen ? "chosen" : "" }, ...cells);
  node.style.setProperty("--share", probability);
  return node;
}

function place(card, anchor) {
  const { offsetWidth: width, offsetHeight: height } = card;
  const top = anchor.bottom + height + 2 * MARGIN < innerHeight ? anchor.bottom + MARGIN : anchor.top - height - MARGIN;
  card.style.top = `${Math.max(MARGIN, top)}px`;
  card.style.left = `${Math.max(MARGIN, Math.min(anchor.left, innerWidth - width - MARGIN))}px`;
}
