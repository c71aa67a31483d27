// Connects the controls to the chat and to the server.

import { Chat } from "./chat.js";
import { Client, KeyError } from "./client.js";
import { byId } from "./dom.js";
import { Figures } from "./figures.js";
import { showAlternatives } from "./tokens.js";

const ALTERNATIVES = 5;
const POLL_MS = 1000;

const client = new Client();
const chat = new Chat(client);
const figures = new Figures();
let connected = false;
let refusedKey = null; // asking again with it would only fill the server's log

function send(event) {
  event.preventDefault();
  const text = byId("message").value;
  if (chat.busy || !text.trim()) return;
  const isValid = byId("sampling").checkValidity();
  showSettings(!isValid);
  if (!isValid) return byId("sampling").reportValidity();
  byId("message").value = "";
  byId("message").focus();
  chat.ask(text, byId("system").value, requestFields());
}

/** An empty control is left out, so that the model's own default applies. */
function requestFields() {
  const fields = byId("logprobs").checked ? { logprobs: true, top_logprobs: ALTERNATIVES } : {};
  if (byId("model").value) fields.model = byId("model").value;
  for (const [name, value] of new FormData(byId("sampling"))) if (value !== "") fields[name] = Number(value);
  return fields;
}

function showSettings(open) {
  byId("show-settings").ariaExpanded = open;
}

async function listModels() {
  const chosen = byId("model").value;
  const { data } = await client.get("v1/models");
  const option = ({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen);
  byId("model").replaceChildren(...data.map(option));
}

async function refresh() {
  const { key } = client;
  try {
    if (!connected) await listModels();
    figures.show(await client.get("stats"));
    connected = true;
  } catch (error) {
    if (error instanceof KeyError) refusedKey = key;
    byId("notice").textContent = error.message;
    figures.show(null);
    connected = false;
  }
  byId("notice").hidden = connected;
}

async function poll() {
  if (!document.hidden && client.key !== refusedKey) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("composer").addEventListener("submit", send);
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
byId("stop").addEventListener("click", () => chat.stop());
byId("clear").addEventListener("click", () => chat.clear());
byId("show-settings").addEventListener("click", ({ target }) => showSettings(target.ariaExpanded !== "true"));
byId("key").addEventListener("input", ({ target }) => {
  client.key = target.value.trim();
  refusedKey = null;
});
showAlternatives(byId("scroller"), byId("alternatives"));
poll();
