// The list of batches. OpenAI's route filters only by user, so the page applies the others as it reads.

import { get, path } from "./api.js";
import { batchProgress, cancelBatch, canCancel } from "./batch.js";
import { h } from "./dom.js";
import { bindFilters, drawStatuses, fillFilters } from "./filters.js";
import { clock } from "./format.js";
import { PAGE_SIZE, showListing } from "./listing.js";
import { amended } from "./route.js";
import { offerUsers, queryFor, userCell, withUserColumn } from "./users.js";
import { badge } from "./widgets.js";

const ENDED = ["completed", "failed", "cancelled", "expired"];
const COLUMNS = [
  ["Status", "status"],
  ["Batch", "main"],
  ["Requests", "requests"],
  ["Submitted", "figure.time"],
];
const MOST_AT_ONCE = 100;

const section = document.getElementById("batches-view");
const form = section.querySelector("form");
bindFilters(form);
drawStatuses(form, ["active", ...ENDED]);

export function showBatches(params, signal) {
  offerUsers(form, params.user, signal);
  fillFilters(form, params);
  const none = ["No batches yet. Make one with OpenAI's batch API, at ", h("code", {}, "/v1/batches"), "."];
  showListing(
    section.querySelector(".listing"),
    {
      title: "Batches",
      columns: withUserColumn(COLUMNS),
      empty: params.status || params.search || params.user || params.after ? "No batch matches." : none,
      page: () => page(params, signal),
      refresh: (batch) => get(path`v1/batches/${batch.id}`, signal),
      cells,
      isOpen: canCancel,
      cancel: cancelBatch,
    },
    signal,
  );
}

async function page({ status, search = "", user, after }, signal) {
  const matches = (batch) =>
    (!status || status === (ENDED.includes(batch.status) ? batch.status : "active")) &&
    folded(`${batch.id} ${describe(batch)}`).includes(folded(search));
  const limit = status || search ? MOST_AT_ONCE : PAGE_SIZE + 1;
  const found = [];
  for (let read = { has_more: true, last_id: after }; read.has_more && found.length <= PAGE_SIZE;) {
    read = await get(`v1/batches?${queryFor(user, { after: read.last_id, limit })}`, signal);
    found.push(...read.data.filter(matches));
  }
  return { data: found.slice(0, PAGE_SIZE), has_more: found.length > PAGE_SIZE };
}

/** Without case or white space, which a list shows differently from how it was sent. */
function folded(text) {
  return text.toLowerCase().replace(/\s/g, "");
}

function describe({ metadata }) {
  return Object.entries(metadata ?? {})
    .map(([name, value]) => `${name}: ${value}`)
    .join(", ");
}

function cells(batch) {
  return [
    h("td.status", {}, badge(batch.status)),
    h(
      "td.main",
      {},
      h("a", { href: amended({ open: batch.id }) }, batch.id),
      describe(batch) && h("div.muted", {}, describe(batch)),
      batch.errors && h("div.error", {}, batch.errors.data[0].message),
    ),
    userCell(batch),
    h("td.requests", {}, batchProgress(batch)),
    h("td.figure.time", {}, clock(batch.created_at)),
  ];
}
