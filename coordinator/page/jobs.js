// The list of jobs. The coordinator filters and pages it, so its length costs the page nothing.

import { get, path, query } from "./api.js";
import { h, render } from "./dom.js";
import { bindFilters, drawStatuses, fillFilters } from "./filters.js";
import { clock, count, duration } from "./format.js";
import { PAGE_SIZE, showListing } from "./listing.js";
import { poll } from "./poll.js";
import { amended, link } from "./route.js";
import { cancelJob, isOpen, obstacle } from "./watch.js";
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
let counts = {};
let models = [];
bindFilters(form);

export function showJobs(params, signal) {
  const { status, model, batch, search, after } = params;
  drawChoices(model);
  fillFilters(form, params);
  poll(
    async () => {
      const [cluster, listed] = await Promise.all([get("cluster", signal), get("v1/models", signal)]);
      [counts, models] = [cluster.jobs, listed.data.map((each) => each.id)];
      drawChoices(model);
    },
    2,
    signal,
  );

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
      columns: COLUMNS,
      caption:
        batch &&
        h("p.caption", {}, "Only the jobs of ", h("a", { href: link("batches", { open: batch }) }, batch), ". ", all),
      empty: status || model || batch || search || after ? "No job matches." : none,
      page: () =>
        get(`jobs?${query({ status, model, batch, search: search?.trim(), after, limit: PAGE_SIZE })}`, signal),
      refresh: (job) => get(path`jobs/${job.id}`, signal),
      cells,
      isOpen,
      cancel: (job) => cancelJob(job.id),
    },
    signal,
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
      obstacle(job) && h("div.waiting", {}, `Waiting for ${obstacle(job)}`),
    ),
    h("td.model", {}, job.model ? name(job.model, job.model.replace(/.*\/(?=.)/, "")) : "–"),
    h("td.figure.progress", {}, h("span.muted", {}, `${count(read)} → `), count(written)),
    h("td.figure.time", {}, clock(job.created_at)),
    h("td.figure.took", {}, job.ended_at && duration(job.ended_at - job.created_at)),
  ];
}
