// The plots of the last minutes. Pointing at one, or the arrow keys, reads all three at that time.

import { build, h, render } from "./dom.js";
import { clock, count, duration, rate } from "./format.js";

const SERIES = [
  { field: "tokens_per_second", title: "Throughput", write: rate, unit: "tokens/s", least: 10 },
  { field: "queue_length", title: "Queue length", write: count, unit: "waiting", least: 4 },
  { field: "first_token_seconds", title: "Time to first token", write: duration, least: 0.01, sparse: true },
];

export const plots = build(h("section.panel.plots", { "aria-label": "The last minutes" }));
let samples = [];
let picked = null; // a sample's time
draw();

export function showHistory(history) {
  samples = history.samples;
  draw();
}

function draw() {
  const end = samples.at(-1)?.time ?? 0;
  const minutes = Math.max(1, Math.ceil((end - (samples[0]?.time ?? 0)) / 60));
  const x = (sample) => 100 - ((end - sample.time) / (minutes * 60)) * 100;
  render(
    plots,
    SERIES.map((series) => plot(series, x, minutes)),
  );
}

function plot({ field, title, write, unit, least, sparse }, x, minutes) {
  const known = samples.filter((sample) => sample[field] != null);
  const peak = Math.max(0, ...known.map((sample) => sample[field]));
  const top = roundUp(Math.max(least, peak));
  const points = known.map((sample) => `${x(sample).toFixed(2)},${(100 - (sample[field] / top) * 100).toFixed(2)}`);
  const chosen = samples.find((sample) => sample.time === picked);
  const reading = chosen ?? known.at(-1);
  const point = ({ currentTarget, clientX }) => {
    const box = currentTarget.getBoundingClientRect();
    const distance = (sample) => Math.abs(x(sample) - ((clientX - box.left) / box.width) * 100);
    pick(samples.toSorted((a, b) => distance(a) - distance(b))[0]);
  };
  const controls = { onpointermove: point, onpointerdown: point, onkeydown: step, onblur: () => pick(null) };
  const onpointerleave = (event) => event.pointerType === "mouse" && pick(null);
  const label = `${title} over ${minutes} min, at most ${write(peak)} ${unit ?? ""}`;
  return h(
    "figure",
    { key: field },
    h(
      "figcaption",
      {},
      h("h2", {}, title),
      h("span.reading", {}, h("b", {}, write(reading?.[field])), unit && ` ${unit}`),
      reading && (chosen || reading !== samples.at(-1)) && h("span.when", {}, `at ${clock(reading.time)}`),
    ),
    h(
      "div.chart",
      { tabindex: 0, role: "img", "aria-label": label, ...controls, onpointerleave },
      h("span.scale", {}, write(top)),
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path.grid", { d: "M0,0H100 M0,50H100" }),
        points.length > 0 &&
          !sparse && [
            h("path.area", { d: `M${x(known[0])},100 L${points.join(" ")} V100 Z` }),
            h("path.curve", { d: `M${points.join(" ")}` }),
          ],
        sparse && h("path.dots", { d: points.map((each) => `M${each}h0`).join("") }),
        chosen && h("path.cursor", { d: `M${x(chosen)},0V100` }),
      ),
    ),
    h("div.axis", { "aria-hidden": "true" }, h("span", {}, `${minutes} min ago`), h("span", {}, "now")),
  );
}

function step(event) {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!by) return;
  event.preventDefault();
  const index = samples.findIndex((sample) => sample.time === picked);
  pick(samples[Math.max(0, (index < 0 ? samples.length : index) + by)]);
}

function pick(sample) {
  picked = sample?.time ?? null;
  draw();
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((digit) => digit * power).find((round) => round >= value) ?? value;
}
