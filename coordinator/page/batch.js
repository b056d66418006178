// One batch in full.

import { get, path, post, reach, request } from "./api.js";
import { attempt } from "./connection.js";
import { build, h, render } from "./dom.js";
import { focusDrawer } from "./drawer.js";
import { clock, count } from "./format.js";
import { poll } from "./poll.js";
import { link } from "./route.js";
import { badge, fact, meter, name } from "./widgets.js";

export function canCancel(batch) {
  return batch.status === "validating" || batch.status === "in_progress";
}

export async function cancelBatch(batch) {
  if (confirm(`Cancel ${batch.id}? The requests that have finished are kept.`))
    await post(path`v1/batches/${batch.id}/cancel`);
}

export function batchProgress({ request_counts: { total, completed, failed } }) {
  if (!total) return null;
  return [
    `${count(completed)} of ${count(total)} done`,
    failed > 0 && h("span.error", {}, `, ${count(failed)} failed`),
    meter((completed + failed) / total),
  ];
}

export function showBatch(id, element, signal) {
  const hurry = poll(
    async () => {
      try {
        draw(await get(path`v1/batches/${id}`, signal));
      } catch (error) {
        if (error.status !== 404) throw error;
        render(element, h("p.notice.error", {}, error.message));
      }
    },
    1,
    signal,
  );

  function draw(batch) {
    const { usage, status } = batch;
    const cancel = () => {
      focusDrawer();
      attempt(() => cancelBatch(batch)).then(hurry);
    };
    const file = (label, fileId, kind) =>
      fileId &&
      h(
        "button",
        { key: kind, type: "button", onclick: () => attempt(() => save(fileId, `${id}_${kind}.jsonl`)) },
        label,
      );
    const metadata = Object.entries(batch.metadata ?? {});
    const ended = usage || batch.errors;
    render(
      element,
      h(
        "div.line",
        {},
        badge(status),
        h(
          "span.line",
          {},
          file("Download results", batch.output_file_id, "output"),
          file("Download errors", batch.error_file_id, "error"),
        ),
        canCancel(batch) && h("button", { type: "button", onclick: cancel }, "Cancel batch"),
      ),
      batch.errors?.data.map(({ line, message }) => h("p.notice.error", {}, line && `Line ${line}: `, message)),
      batch.request_counts.total > 0 && h("div.requests", {}, batchProgress(batch)),
      h(
        "dl.facts",
        {},
        fact("Endpoint", name(batch.endpoint)),
        fact("Input file", name(batch.input_file_id)),
        fact("Submitted", clock(batch.created_at)),
        fact("Started", clock(batch.in_progress_at)),
        ended ? fact("Ended", clock(batch[`${status}_at`])) : fact("Expires", clock(batch.expires_at)),
        usage && [
          fact("Prompt tokens", count(usage.input_tokens)),
          fact("Generated tokens", count(usage.output_tokens)),
        ],
      ),
      h("p", {}, h("a", { href: link("jobs", { batch: id }) }, "Show its jobs")),
      metadata.length > 0 && [
        h("h3", {}, "Metadata"),
        h(
          "dl.facts",
          { key: "metadata" },
          metadata.map((pair) => fact(...pair)),
        ),
      ],
    );
  }
}

/** A plain link could not send the key. */
async function save(fileId, filename) {
  const href = URL.createObjectURL(await reach((await request(path`v1/files/${fileId}/content`)).blob()));
  build(h("a", { href, download: filename })).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
