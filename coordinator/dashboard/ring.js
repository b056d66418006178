// A pipeline drawn as a ring. Each stage is a dial of its busy share, or of its progress while it loads.

import { h } from "./dom.js";
import { duration, layers, plural } from "./format.js";

const RADIUS = 90;
const DIAL = 33; // its radius as drawn, before it is scaled
const LARGEST_DIAL = 39;
const LONGEST_NAME = 24; // characters of a relay's
const MOST_LABELLED = 6; // stages. Beyond that a dial has room only for its rank

export function ring(pipeline, stages) {
  const turn = (2 * Math.PI) / stages.length;
  const size = Math.min(LARGEST_DIAL, RADIUS * turn * 0.33);
  const labelled = stages.length <= MOST_LABELLED;
  const start = stages.length <= 2 ? -Math.PI : -Math.PI / 2; // a few read best from the left
  const viewBox = stages.length <= 2 ? "-150 -118 300 236" : "-150 -136 300 272";
  const relayed = pipeline.relays.filter(Boolean).length;
  const detours = relayed ? `, with ${plural(relayed, "relayed link")}` : "";
  const label = `A ring of ${plural(stages.length, "stage")}${detours}`;
  return h(
    "svg.ring",
    { viewBox, role: "img", "aria-label": label, "data-working": pipeline.jobs > 0 },
    stages.map((worker, rank) => {
      const angle = start + rank * turn;
      const gap = (size * 1.25) / RADIUS;
      const relay = pipeline.relays[rank];
      return h(
        "g",
        { key: worker.id },
        edge(angle + gap, angle + turn - gap, size, relay),
        labelled && stages.length > 1 && edgeLabel(angle + turn / 2, worker.link_delay, relay),
        dial(worker, rank, at(angle, RADIUS), size, labelled, rank === pipeline.slowest),
      );
    }),
    h("text.title", { y: -1 }, pipeline.id),
    h("text.note", { y: 16 }, pipeline.state === "ready" ? plural(pipeline.jobs, "job") : pipeline.state),
  );
}

function edge(from, to, size, relay) {
  const middle = `translate(${at((from + to) / 2, RADIUS)}) scale(${Math.min(1, size / 30)})`;
  const arc = `M${at(from, RADIUS)} A${RADIUS},${RADIUS} 0 ${to - from > Math.PI ? 1 : 0} 1 ${at(to, RADIUS)}`;
  const tip = `translate(${at(to, RADIUS)}) rotate(${(to * 180) / Math.PI + 87}) scale(${Math.min(1, size / 20)})`;
  return h(
    "g.link",
    { "data-relayed": !!relay },
    relay && h("title", {}, `Through the relay ${relay}`),
    h("path.edge", { d: arc }),
    h("path.tip", { d: "M2,0 L-8,-5 L-8,5 Z", transform: tip }),
    relay && h("path.relay", { d: "M0,-7 L7,0 L0,7 L-7,0 Z", transform: middle }),
  );
}

/** Beside the ring there is room for only a word, so there the relay's name is left to the stage's row. */
function edgeLabel(angle, delay, relay) {
  const [x, y] = at(angle, RADIUS + (relay ? 15 : 12));
  const anchor = x > 20 ? "start" : x < -20 ? "end" : "middle";
  const line = (text, down) => h("text.delay", { x, y: y + 4 + down, "text-anchor": anchor }, text);
  const time = delay != null && duration(delay);
  if (!relay) return time && line(time, 0);
  if (anchor !== "middle") return [time && line(time, -6), line("relayed", 6)];
  return line([time, " via ", relay.length > LONGEST_NAME ? `${relay.slice(0, LONGEST_NAME)}…` : relay], 0);
}

function dial(worker, rank, centre, size, labelled, isSlowest) {
  const share = Math.min(1, worker.progress ?? worker.busy ?? 0);
  const range = layers(worker.layers);
  return h(
    "g.dial",
    {
      transform: `translate(${centre}) scale(${size / DIAL})`,
      "data-state": worker.state,
      "data-slowest": isSlowest,
    },
    h("circle.face", { r: 30 }),
    h("circle.share", { r: 30, pathLength: 1, "stroke-dasharray": `${share} 1`, transform: "rotate(-90)" }),
    labelled
      ? [h("text.note", { y: -6 }, `rank ${rank}`), h("text.layers", { y: 9, "data-long": range.length > 5 }, range)]
      : h("text.only-rank", { y: 11 }, rank),
    isSlowest &&
      labelled &&
      h("g.flag", {}, h("rect", { x: -23, y: 20, width: 46, height: 15, rx: 7.5 }), h("text", { y: 30.5 }, "slowest")),
  );
}

function at(angle, radius) {
  return [Math.cos(angle), Math.sin(angle)].map((part) => Math.round(part * radius * 100) / 100);
}
