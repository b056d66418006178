// One choice of a job as it comes: its reasoning, its text, its tool calls, and the tokens that spell them all.

import { build, h } from "./dom.js";
import { textOf } from "./logprobs.js";
import { callList, reasoningBlock } from "./messages.js";
import { Passage } from "./passage.js";

export class Reply {
  text = "";
  reasoning = "";
  calls = [];
  reason = null;
  #passage;
  #marked = false; // its tokens spell more than its text
  // These only grow, so a selection in them stays.
  #reasoningElement = build(h("div.text", { dir: "auto" }));
  #textElement = build(h("div.passage", { dir: "auto" }));

  constructor(inspect) {
    this.#passage = new Passage(inspect);
  }

  get hasTokens() {
    return this.#passage.hasTokens;
  }

  /** Tokens alone do not count: those of a call that was stopped midway add nothing to a message. */
  get hasBegun() {
    return Boolean(this.text || this.reasoning || this.calls.length || this.reason);
  }

  /** Whether its tokens can stand in for it. They cannot if they hold the marks of reasoning or of calls. */
  get isPlain() {
    return !this.reasoning && !this.calls.length && !this.#marked;
  }

  /** As the next request of a chat takes it. */
  get message() {
    return {
      role: "assistant",
      content: this.text,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(this.calls.length > 0 && { tool_calls: this.calls }),
    };
  }

  /** Takes a choice of a stream's chunk, or of the whole reply. */
  add(choice) {
    const { text, reasoning, calls } = partsOf(choice);
    this.text += text;
    this.reasoning += reasoning;
    this.calls.push(...calls.map(({ id, type, function: called }) => ({ id, type, function: called })));
    this.reason = choice.finish_reason;
    if (text) this.#textElement.append(text);
    if (reasoning) this.#reasoningElement.append(reasoning);
    if (choice.logprobs) this.#passage.add(choice);
    if (this.reason && this.hasTokens && choice.text === undefined)
      this.#marked = essence(this.#passage.element.textContent) !== essence(this.text);
  }

  /** Whether it already holds all of this choice of the whole reply. */
  matches(choice) {
    const { text, reasoning, calls } = partsOf(choice);
    return text === this.text && reasoning === this.reasoning && calls.length === this.calls.length;
  }

  view(asTokens) {
    if (this.hasTokens && (asTokens || this.isPlain)) return this.#passage.element;
    return [
      this.reasoning && reasoningBlock(this.#reasoningElement, true),
      (this.text || this.isPlain) && this.#textElement,
      callList(this.calls),
    ];
  }
}

function partsOf(choice) {
  const message = choice.delta ?? choice.message;
  return { text: textOf(choice), reasoning: message?.reasoning_content ?? "", calls: message?.tool_calls ?? [] };
}

/** Decoders differ in how many replacement characters a broken one makes. */
function essence(text) {
  return text.replaceAll("\ufffd", "").trim();
}
