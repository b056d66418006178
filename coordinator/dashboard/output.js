// A job's output: a reply for each choice, beside the alternatives of the token in hand.

import { build, h, render } from "./dom.js";
import { inspection, legend } from "./inspector.js";
import { Reply } from "./reply.js";

const MOST_CHOICES = 16;

export class Output {
  element = build(h("div.output"));
  #inspector = build(h("aside.inspector", { "aria-live": "polite" }, inspection(null)));
  #replies = new Map(); // by the choice's index
  #clipped = false;
  #ended = false;
  #restarted = false;
  #asTokens = false; // reasoning and calls too are shown as the model wrote them

  constructor() {
    this.#draw();
  }

  /** The first choice as far as it has come, if it has begun. */
  get reply() {
    return this.#replies.get(0);
  }

  /** The choices of a stream's chunk. */
  add(choices) {
    for (const choice of choices) {
      if (choice.index >= MOST_CHOICES) {
        this.#clipped = true;
        continue;
      }
      if (!this.#replies.has(choice.index)) {
        this.#replies.set(choice.index, new Reply((token) => render(this.#inspector, inspection(token))));
      }
      this.#replies.get(choice.index).add(choice);
    }
    this.#draw();
  }

  /** Drops all tokens, because the job is being computed again and they no longer hold. */
  reset() {
    this.#replies.clear();
    this.#restarted = true;
    render(this.#inspector, inspection(null));
    this.#draw();
  }

  /** The choices of the whole reply, which replace those that were not streamed to their end. */
  finish(choices) {
    const missed = choices.filter((choice) => !this.#replies.get(choice.index)?.matches(choice));
    for (const { index } of missed) this.#replies.delete(index);
    this.#ended = true;
    this.add(missed);
  }

  #toggle = () => {
    this.#asTokens = !this.#asTokens;
    this.#draw();
  };

  #draw() {
    const replies = [...this.#replies].sort(([a], [b]) => a - b);
    const withTokens = replies.map(([, reply]) => reply).filter((reply) => reply.hasTokens);
    const showsTokens = withTokens.some((reply) => this.#asTokens || reply.isPlain);
    const block = ([index, reply]) =>
      h(
        "div.choice",
        { key: index },
        replies.length > 1 && h("span.label", {}, `choice ${index}`),
        reply.view(this.#asTokens),
        reply.reason === "length" && h("span.label", { key: "cut" }, "It reached its limit of tokens."),
      );
    render(
      this.element,
      h(
        "div.passages",
        {},
        this.#restarted &&
          h("p.notice", { role: "status" }, "The job was computed again, so this text replaces what was shown before."),
        withTokens.some((reply) => !reply.isPlain) &&
          h("button.small", { type: "button", onclick: this.#toggle }, this.#asTokens ? "Hide tokens" : "Show tokens"),
        replies.map(block),
        !replies.length && h("p.muted", {}, this.#ended ? "No output." : "No tokens yet."),
        this.#clipped && h("p.muted", {}, `Only the first ${MOST_CHOICES} choices are shown.`),
        showsTokens && legend(),
      ),
      showsTokens && this.#inspector,
    );
  }
}
