// The small parts that several views draw.

import { h } from "./dom.js";

const TONES = {
  good: ["ready", "finished", "completed", "active"],
  busy: ["running", "in_progress", "validating", "finalizing", "downloading", "loading", "connecting", "forming"],
  warning: ["submitted", "cancelling", "draining", "expired", "waiting"],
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

export function names(texts) {
  return texts.map((text, index) => [index > 0 && ", ", name(text)]);
}

/** With its backend and precision, which can differ within a pipeline. A sharded stage starts at this device. */
export function device({ device, backend, dtype, quantization, activation_bits: bits, tensor_parallel: shards }) {
  const precision = [dtype, quantization, bits && `${bits}-bit activations`];
  const details = [backend && `${backend} backend`, ...precision, shards > 1 && `${shards} shards`];
  return [name(device), details.filter(Boolean).map((detail) => `, ${detail}`)];
}

/** Each fast piece that the worker had to do without, and why. */
export function slowPaths({ slow_paths: reasons }) {
  const row = (reason) => h("li", { key: reason }, h("b", {}, "Slow path: "), reason);
  return reasons.length > 0 && h("ul.notice.slow-paths", {}, reasons.map(row));
}

export function options(values) {
  return values.map((value) => h("option", { key: value, value }, value));
}
