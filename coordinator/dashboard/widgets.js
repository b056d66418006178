// The small parts that several views draw.

import { h } from "./dom.js";

const TONES = {
  good: ["ready", "finished", "completed"],
  busy: ["running", "in_progress", "validating", "finalizing", "downloading", "loading", "connecting", "forming"],
  warning: ["submitted", "cancelling", "draining", "expired"],
  bad: ["failed"],
};

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state));
  return h("span.badge", { "data-tone": tone }, state.replace("_", " "));
}

/** A bar that repeats a number written beside it. */
export function meter(share) {
  return h("span.meter", { "--share": Math.min(1, share || 0), "aria-hidden": "true" });
}

export function fact(label, ...value) {
  return h("div.fact", { key: label }, h("dt", {}, label), h("dd", {}, value));
}

/** A name that someone else chose, whose direction of writing must not spill into the words around it. */
export function name(text, shown = text) {
  return h("bdi", { title: text }, shown);
}

/** With its precision, which can differ within a pipeline. A sharded stage takes several devices, from this one on. */
export function device({ device, dtype, quantize, activation_bits: bits, tensor_parallel: shards }) {
  const details = [dtype, quantize, bits && `${bits}-bit activations`, shards > 1 && `${shards} shards`];
  return [name(device), details.filter(Boolean).map((detail) => `, ${detail}`)];
}

export function options(values) {
  return values.map((value) => h("option", { key: value, value }, value));
}
