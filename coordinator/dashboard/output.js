// A job's output: a passage for each choice, beside the alternatives of the token in hand.

import { build, h, render } from "./dom.js";
import { inspection, legend } from "./inspector.js";
import { textOf } from "./logprobs.js";
import { Passage } from "./passage.js";

const MOST_CHOICES = 16;

export class Output {
  element = build(h("div.output"));
  #inspector = build(h("aside.inspector", { "aria-live": "polite" }, inspection(null)));
  #passages = new Map(); // by the choice's index
  #clipped = false;
  #ended = false;
  #restarted = false;

  constructor() {
    this.#draw();
  }

  /** The choices of a stream's chunk. */
  add(choices) {
    for (const choice of choices) {
      if (choice.index >= MOST_CHOICES) {
        this.#clipped = true;
        continue;
      }
      if (!this.#passages.has(choice.index)) {
        this.#passages.set(choice.index, new Passage((token) => render(this.#inspector, inspection(token))));
      }
      this.#passages.get(choice.index).add(choice);
    }
    this.#draw();
  }

  /** Drops all tokens, because the job is being computed again and they no longer hold. */
  reset() {
    this.#passages.clear();
    this.#restarted = true;
    render(this.#inspector, inspection(null));
    this.#draw();
  }

  /** The choices of the whole reply, which replace those that were not streamed to their end. */
  finish(choices) {
    const missed = choices.filter((choice) => this.#passages.get(choice.index)?.text !== textOf(choice));
    for (const { index } of missed) this.#passages.delete(index);
    this.#ended = true;
    this.add(missed);
  }

  #draw() {
    const passages = [...this.#passages].sort(([a], [b]) => a - b);
    const hasTokens = passages.some(([, passage]) => passage.hasTokens);
    const block = ([index, passage]) =>
      h(
        "div.choice",
        { key: index },
        passages.length > 1 && h("span.label", {}, `choice ${index}`),
        passage.element,
        passage.reason === "length" && h("span.label", { key: "cut" }, "It reached its limit of tokens."),
      );
    render(
      this.element,
      h(
        "div.passages",
        {},
        this.#restarted &&
          h("p.notice", { role: "status" }, "The job was computed again, so this text replaces what was shown before."),
        passages.map(block),
        !passages.length && h("p.muted", {}, this.#ended ? "No output." : "No tokens yet."),
        this.#clipped && h("p.muted", {}, `Only the first ${MOST_CHOICES} choices are shown.`),
        hasTokens && legend(),
      ),
      hasTokens && this.#inspector,
    );
  }
}
