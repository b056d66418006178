// The tokens of one choice, each of which can be picked. It only grows, so a selection in it stays.

import { build, h } from "./dom.js";
import { bandOf } from "./inspector.js";
import { tokensOf } from "./logprobs.js";

export class Passage {
  element = build(h("div.passage", { dir: "auto" }));
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true }); // a character may span several tokens
  #tokens = new Map(); // by element
  #picked = null;
  #inspect;

  constructor(inspect) {
    this.#inspect = (span) => this.#tokens.has(span) && inspect(this.#tokens.get(span));
    this.element.onclick = (event) => this.#pick(event.target);
    this.element.onpointermove = (event) => event.pointerType === "mouse" && this.#inspect(event.target);
    this.element.onpointerleave = () => this.#inspect(this.#picked);
    this.element.onfocus = () =>
      this.element.matches(":focus-visible") && this.#pick(this.#picked ?? this.element.firstElementChild);
    this.element.onkeydown = (event) => this.#move(event);
  }

  get hasTokens() {
    return this.#tokens.size > 0;
  }

  add(choice) {
    for (const token of tokensOf(choice)) {
      const text = this.#decoder.decode(token.bytes, { stream: true });
      const span = build(
        h("span.token", { "data-band": bandOf(token.logprob), "data-break": text.startsWith("\n") }, text),
      );
      this.#tokens.set(span, token);
      this.element.append(span);
    }
    if (choice.finish_reason) this.element.append(this.#decoder.decode());
    Object.assign(this.element, {
      tabIndex: 0,
      role: "group",
      ariaLabel: "Tokens. The left and right arrows step through them.",
    });
  }

  #move(event) {
    const span = {
      ArrowLeft: this.#picked?.previousElementSibling,
      ArrowRight: this.#picked ? this.#picked.nextElementSibling : this.element.firstElementChild,
      Home: this.element.firstElementChild,
      End: this.element.lastElementChild,
    }[event.key];
    if (!span || event.altKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    this.#pick(span);
  }

  #pick(span) {
    if (!this.#tokens.has(span)) return;
    this.#picked?.classList.remove("picked");
    this.#picked = span;
    span.classList.add("picked");
    this.#inspect(span);
    span.scrollIntoView({ block: "nearest" }); // on a phone, the alternatives have just opened over it
  }
}
