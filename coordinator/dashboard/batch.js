// One batch in full.

import { get, path, post, reach, request } from "./api.js";
import { attempt } from "./connection.js";
import { build, h, render } from "./dom.js";
import { focusDrawer } from "./drawer.js";
import { failureList, failureReader } from "./failures.js";
import { clock, count } from "./format.js";
import { guardedButton } from "./guard.js";
import { poll } from "./poll.js";
import { amended, current, link } from "./route.js";
import { userFact } from "./users.js";
import { badge, fact, meter, name } from "./widgets.js";

export function canCancel(batch) {
  return batch.status === "validating" || batch.status === "in_progress";
}

export async function cancelBatch(batch) {
  if (confirm(`Cancel ${batch.id}? The requests that have finished are kept.`))
    await post(path`v1/batches/${batch.id}/cancel`);
}

export function batchProgress(batch) {
  const { total, completed, failed } = batch.request_counts;
  if (!total) return null;
  const ending = batch.status === "expired" ? "expired" : "cancelled";
  const href = current().view === "batches" ? amended({ open: batch.id }) : link("batches", { open: batch.id });
  // A batch stored by an earlier release has no count of the requests that were stopped.
  const unsorted = batch.stopped_requests === undefined && batch.status === ending;
  const stopped = batch.stopped_requests ?? 0;
  const failures = unsorted
    ? h("a", { href }, `${count(failed)} ${ending} or failed`)
    : h("a.error", { href }, `${count(failed - stopped)} failed`);
  return [
    `${count(completed)} of ${count(total)} done`,
    failed > stopped && [", ", failures],
    stopped > 0 && h("span.muted", {}, `, ${count(stopped)} ${ending}`),
    meter((unsorted ? completed : completed + failed - stopped) / total),
  ];
}

export function showBatch(id, element, signal) {
  const readFailures = failureReader(signal);
  const hurry = poll(
    async () => {
      try {
        const batch = await get(path`v1/batches/${id}`, signal);
        const failures = await readFailures(batch);
        if (!signal.aborted) draw(batch, failures);
      } catch (error) {
        if (error.status !== 404) throw error;
        render(element, h("p.notice.error", {}, error.message));
      }
    },
    1,
    signal,
    element,
  );

  function draw(batch, failures) {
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
        canCancel(batch) && guardedButton("Cancel batch", cancel),
      ),
      batch.errors?.data.map(({ line, message }) => h("p.notice.error", {}, line && `Line ${line}: `, message)),
      batch.request_counts.total > 0 && h("div.requests", {}, batchProgress(batch)),
      h(
        "dl.facts",
        {},
        userFact(batch),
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
      failures?.length !== 0 && [
        h("h3", { key: "failures" }, "Failed requests"),
        failureList(failures, batch),
      ],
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
