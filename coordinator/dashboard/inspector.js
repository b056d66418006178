// How likely a token was, and what else could have stood there.

import { h } from "./dom.js";
import { probability } from "./format.js";
import { meter } from "./widgets.js";

// Each band has its own underline as well as its own colour.
const BANDS = [
  { name: "sure", least: 0.7, label: "over 70%" },
  { name: "likely", least: 0.3, label: "30–70%" },
  { name: "unsure", least: 0.05, label: "5–30%" },
  { name: "rare", least: 0, label: "under 5%" },
];
const VISIBLE = { " ": "␣", "\n": "↵", "\t": "⇥" };

export function bandOf(logprob) {
  return logprob === null ? null : BANDS.find((band) => Math.exp(logprob) >= band.least).name;
}

export function legend() {
  return h(
    "p.legend",
    {},
    "Chance",
    BANDS.map(({ name, label }) => h("span", { "data-band": name }, label)),
  );
}

export function inspection(token) {
  if (!token) return h("p.muted", {}, "Point at a token, tap it, or use the arrow keys to see its alternatives.");
  if (token.logprob === null) return h("p.muted", {}, "The first token of a prompt has no probability.");
  const row = ({ spelling, logprob, chosen }) =>
    h(
      "tr",
      { "aria-current": chosen && "true" },
      h("th", { scope: "row" }, h("bdi", {}, visible(spelling)), meter(Math.exp(logprob))),
      h("td", {}, probability(logprob)),
      h("td.muted", {}, logprob.toFixed(3)),
    );
  const head = ["Token", "Chance", "Logprob"].map((label) => h("th", { scope: "col" }, label));
  return h(
    "table",
    { "aria-label": "Alternatives" },
    h("thead", {}, h("tr", {}, head)),
    h("tbody", {}, token.alternatives.map(row)),
  );
}

function visible(spelling) {
  const shown = spelling.replace(/[ \p{C}]/gu, (it) => VISIBLE[it] ?? `\\u{${it.codePointAt(0).toString(16)}}`);
  return shown.replace(/^bytes:/, "") || "(no text)";
}
