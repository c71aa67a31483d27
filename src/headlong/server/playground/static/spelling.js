// Finds the tokens behind streamed text. The two do not arrive in step: a character may take several tokens, text may
// be held back, and some tokens (an EOS, the tags around reasoning) never become text. The text has the last word.

const utf8 = () => new TextDecoder("utf-8", { ignoreBOM: true });

export class Speller {
  #decoder = utf8();
  #partial = []; // the tokens that hold the start of a character
  #text = ""; // spelled by tokens, and not yet claimed
  #owners = []; // for each code unit of #text, its tokens

  /** Takes one of the API's log-prob entries. */
  push(token) {
    const bytes = token.bytes ?? new TextEncoder().encode(token.token);
    const characters = [...this.#decoder.decode(Uint8Array.from(bytes), { stream: true })];
    const alone = [token];
    const joined = this.#partial.length ? [...this.#partial, token] : alone;
    characters.forEach((character, index) => {
      this.#text += character;
      this.#owners.push(...Array(character.length).fill(index ? alone : joined));
    });
    this.#partial = endsInsideCharacter(joined) ? (characters.length ? alone : joined) : [];
  }

  /** Splits the next text into runs of `{text, tokens}`. `tokens` is null where none spell it. */
  claim(text) {
    const start = this.#text.startsWith(text) ? 0 : this.#text.lastIndexOf(text);
    if (start < 0) {
      const characters = [...text];
      return characters.length > 1 ? characters.flatMap((each) => this.#claimFirst(each)) : [{ text, tokens: null }];
    }
    return this.#take(start, text);
  }

  #claimFirst(character) {
    const start = this.#text.indexOf(character);
    return start < 0 ? [{ text: character, tokens: null }] : this.#take(start, character);
  }

  #take(start, text) {
    const runs = [];
    const owners = this.#owners.splice(0, start + text.length).slice(start);
    this.#text = this.#text.slice(start + text.length);
    owners.forEach((tokens, index) => {
      if (runs.at(-1)?.tokens !== tokens) runs.push({ text: "", tokens });
      runs.at(-1).text += text[index];
    });
    return runs;
  }
}

function endsInsideCharacter(tokens) {
  const decoder = utf8();
  decoder.decode(Uint8Array.from(tokens.flatMap((token) => token.bytes ?? [])), { stream: true });
  return decoder.decode() !== "";
}

/** A token's name, with its white space visible, or its bytes if they are not whole characters. */
export function label(token) {
  let text = token.token;
  try {
    if (token.bytes) text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(token.bytes));
  } catch {
    return token.bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
  return text.replaceAll(" ", "·").replaceAll("\n", "\\n").replaceAll("\r", "\\r").replaceAll("\t", "\\t");
}
