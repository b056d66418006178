// The list of jobs. The coordinator filters and pages it, so its length costs the page nothing.

import { get, path } from "./api.js";
import { batchProgress } from "./batch.js";
import { dropAge } from "./connection.js";
import { h, render } from "./dom.js";
import { failureList, failureReader, jobOf } from "./failures.js";
import { bindFilters, drawStatuses, fillFilters } from "./filters.js";
import { clock, count, duration } from "./format.js";
import { PAGE_SIZE, showListing } from "./listing.js";
import { poll } from "./poll.js";
import { amended, link } from "./route.js";
import { offerUsers, queryFor, userCell, withUserColumn } from "./users.js";
import { cancelJob, isOpen, waitingFor } from "./watch.js";
import { badge, name, options } from "./widgets.js";

const STATUSES = ["submitted", "running", "finished", "failed", "cancelled"];
const COLUMNS = [
  ["Status", "status"],
  ["Prompt", "main"],
  ["Model", "model"],
  ["Tokens in → out", "figure.progress"],
  ["Submitted", "figure.time"],
  ["Took", "figure.took"],
];

const section = document.getElementById("jobs-view");
const form = section.querySelector("form");
const batchPanel = section.querySelector(".of-batch");
let counts = {};
let counted = ""; // the filters that `counts` are for, as a query
let models = [];
bindFilters(form);

export function showJobs(params, signal) {
  const { status, model, batch, search, user, after } = params;
  const filters = { model, batch, search: search?.trim() };
  if (counted !== queryFor(user, filters)) {
    [counts, counted] = [{}, queryFor(user, filters)];
    dropAge(form);
  }
  drawChoices(model);
  offerUsers(form, user, signal);
  fillFilters(form, params);
  const recount = poll(
    async () => {
      const [found, listed] = await Promise.all([get(`jobs/counts?${counted}`, signal), get("v1/models", signal)]);
      counts = Object.fromEntries(STATUSES.map((each) => [each, found[each] ?? 0]));
      models = listed.data.map((each) => each.id);
      drawChoices(model);
    },
    2,
    signal,
    form,
  );
  render(batchPanel);
  if (batch && status === "failed") showRefused(batch, signal);

  const all = h("a", { href: amended({ batch: null, after: null, open: null }) }, "Show all jobs");
  const none = [
    "No jobs yet. Try the ",
    h("a", { href: "#playground" }, "playground"),
    ", or ",
    h("code", {}, "towline submit"),
    ".",
  ];
  showListing(
    section.querySelector(".listing"),
    {
      title: "Jobs",
      columns: withUserColumn(COLUMNS),
      caption:
        batch &&
        h("p.caption", {}, "Only the jobs of ", h("a", { href: link("batches", { open: batch }) }, batch), ". ", all),
      empty: empty(params) ?? none,
      page: () => get(`jobs?${queryFor(user, { ...filters, status, after, limit: PAGE_SIZE })}`, signal),
      refresh: (job) => get(path`jobs/${job.id}`, signal),
      cells,
      isOpen,
      cancel: (job) => cancelJob(job.id).then(recount),
    },
    signal,
  );
}

function empty({ status, model, batch, search, user, after }) {
  if (batch && status === "failed" && !(model || search || user || after)) return "No job of this batch has failed.";
  return status || model || batch || search || user || after ? "No job matches." : null;
}

/** The batch's own counts, and the failures that the list cannot have because they never became jobs. */
function showRefused(id, signal) {
  const readFailures = failureReader(signal);
  poll(
    async () => {
      const batch = await get(path`v1/batches/${id}`, signal).catch((error) =>
        error.status === 404 ? null : Promise.reject(error),
      );
      if (!batch?.request_counts.failed) return render(batchPanel);
      const refused = (await readFailures(batch))?.filter((failure) => !jobOf(failure));
      render(
        batchPanel,
        h("div.requests", {}, "The batch's requests: ", batchProgress(batch)),
        refused?.length > 0 && h("h2", {}, "Failed before they became jobs"),
        refused?.length !== 0 && failureList(refused, batch),
      );
    },
    2,
    signal,
    batchPanel,
  );
}

function drawChoices(chosen) {
  drawStatuses(form, STATUSES, counts);
  const names = [...new Set([...models, chosen].filter(Boolean))];
  render(form.elements.model, h("option", { value: "" }, "All models"), options(names));
}

function cells(job) {
  const { prompt_tokens: read, completion_tokens: written } = job.progress;
  return [
    h("td.status", {}, badge(job.status)),
    h(
      "td.main",
      {},
      h("a", { href: amended({ open: job.id }), dir: "auto" }, job.preview.trim() || job.id),
      job.error && h("div.error", {}, job.error.message),
      waitingFor(job) && h("div.waiting", {}, `Waiting for ${waitingFor(job)}`),
    ),
    userCell(job),
    h("td.model", {}, job.model ? name(job.model, job.model.replace(/.*\/(?=.)/, "")) : "–"),
    h("td.figure.progress", {}, h("span.muted", {}, `${count(read)} → `), count(written)),
    h("td.figure.time", {}, clock(job.created_at)),
    h("td.figure.took", {}, job.ended_at && duration(job.ended_at - job.created_at)),
  ];
}
