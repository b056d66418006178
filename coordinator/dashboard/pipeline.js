// One pipeline: its ring, and a row for each stage.

import { h } from "./dom.js";
import { bytes, count, duration, layers, percent } from "./format.js";
import { ring } from "./ring.js";
import { badge, device, fact, meter, name, slowPaths } from "./widgets.js";

export function pipelinePanel(pipeline, stages, fingerprint) {
  const room = pipeline.cache_tokens ? ` of ${count(pipeline.cache_tokens)} tokens` : "";
  return h(
    "section.panel.pipeline",
    { key: pipeline.id, "data-state": pipeline.state, "aria-label": `Pipeline ${pipeline.id}` },
    ring(pipeline, stages),
    h(
      "div.about",
      {},
      h(
        "header",
        {},
        h("h2", {}, name(pipeline.model)),
        badge(pipeline.state),
        h(
          "dl.facts",
          {},
          fact("Epoch", pipeline.epoch),
          fact("Batch size", count(pipeline.batch_size)),
          fact("KV cache", percent(pipeline.kv_use), h("span.muted", {}, room)),
          fingerprint && fact("Fingerprint", h("code", {}, fingerprint)),
        ),
      ),
      pipeline.shrunk && h("p.notice", {}, "This pipeline is short of a worker, and grows back when one joins."),
      h(
        "ol.stages",
        {},
        stages.map((worker, rank) => stageRow(worker, rank, rank === pipeline.slowest, pipeline)),
      ),
    ),
  );
}

function stageRow(worker, rank, isSlowest, pipeline) {
  const { memory_used: used, memory_limit: limit } = worker;
  const next = (rank + 1) % pipeline.workers.length;
  const relay = pipeline.relays[rank];
  return h(
    "li.stage",
    { key: worker.id, "data-slowest": isSlowest },
    h("span.rank", { title: `Rank ${rank}` }, rank),
    h(
      "div.who",
      {},
      h("b", {}, name(worker.id)),
      h(
        "div.line",
        {},
        h("span.muted", {}, device(worker)),
        worker.state !== "ready" && badge(worker.state),
        worker.draining && badge("draining"),
        isSlowest && h("span.slowest", {}, "slowest"),
      ),
    ),
    h(
      "dl.facts",
      {},
      fact("Layers", layers(worker.layers)),
      fact(
        "Memory",
        bytes(used),
        limit && used != null ? h("span.muted", {}, ` of ${bytes(limit)}`) : null,
        meter(limit && used / limit),
      ),
      fact("Busy", percent(worker.busy), meter(worker.busy)),
      next !== rank && fact(`Link to ${next}`, duration(worker.link_delay)),
    ),
    relay && h("div.remark.relayed", {}, `The link to ${next} goes through the relay `, h("b", {}, name(relay)), "."),
    workerProgress(worker),
    slowPaths(worker),
  );
}

/** How far a download or a load has come, or else whatever the worker says of its state. */
export function workerProgress({ id, state, progress, detail }) {
  if (progress == null) return detail && h("div.remark", {}, detail);
  const bar = { role: "progressbar", "aria-label": `${id} ${state}`, "aria-valuenow": Math.round(progress * 100) };
  return h("div.remark", bar, detail || percent(progress), meter(progress));
}
