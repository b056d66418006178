// The view of the whole cluster.

import { get } from "./api.js";
import { h, render } from "./dom.js";
import { clock, count, plural } from "./format.js";
import { followCluster, joinPanel, showJoin, stranded } from "./join.js";
import { pipelinePanel, workerProgress } from "./pipeline.js";
import { plots, showHistory } from "./plots.js";
import { poll } from "./poll.js";
import { link } from "./route.js";
import { waitingFor } from "./watch.js";
import { badge, device, name, names, slowPaths } from "./widgets.js";

const section = document.getElementById("cluster-view");
joinPanel.remove(); // until there is a cluster to show it with

export function showCluster({ join }, signal) {
  section.ariaBusy = "true"; // what it holds is from the last visit
  showJoin(join, signal);
  poll(async () => showHistory(await get("cluster/history", signal)), 2, signal, plots);
  poll(
    async () => {
      const [cluster, { data: models }] = await Promise.all([get("cluster", signal), get("cluster/models", signal)]);
      const queued = cluster.jobs.submitted ? (await get("jobs?status=submitted", signal)).data : [];
      followCluster(cluster, models, queued);
      draw(cluster, queued, models);
      section.ariaBusy = null;
    },
    1,
    signal,
    section,
  );
}

function draw(cluster, queued, models) {
  const { workers, pipelines, incidents } = cluster;
  const byId = new Map(workers.map((worker) => [worker.id, worker]));
  const fingerprints = new Map(models.map((model) => [model.name, model.system_fingerprint]));
  const replaced = new Set(models.filter((model) => model.replacement).map((model) => model.name));
  const placed = new Set(pipelines.flatMap((pipeline) => pipeline.workers));
  const others = workers.filter((worker) => !placed.has(worker.id));
  const inOrder = pipelines.toSorted((a, b) => a.id.localeCompare(b.id, "en", { numeric: true }));
  render(
    section,
    heading(cluster),
    blockers(cluster, queued, models),
    joinPanel,
    plots,
    inOrder.map((pipeline) =>
      pipelinePanel(
        pipeline,
        pipeline.workers.map((id) => byId.get(id)),
        !replaced.has(pipeline.model) && fingerprints.get(pipeline.model), // it may hold the old weights or the new
      ),
    ),
    h(
      "div.columns",
      {},
      others.length > 0 && spares(others),
      swappedOutModels(cluster, queued, fingerprints),
      incidents.length > 0 && incidentList(incidents),
    ),
  );
}

function heading({ workers, pipelines, jobs }) {
  const tally = (status) =>
    h(
      "a",
      { key: status, href: link("jobs", { status }) },
      h("b", {}, count(jobs[status])),
      status === "submitted" ? " waiting" : ` ${status}`, // beside a count, "submitted" would read as all there are
    );
  return h(
    "div.heading",
    {},
    h("h1", {}, "Cluster"),
    h("span.muted", {}, `${plural(workers.length, "worker")}, ${plural(pipelines.length, "pipeline")}`),
    h("span.tallies", {}, ["running", "submitted", "finished", "failed"].map(tally)),
  );
}

/** What keeps jobs from running, or a model from having any pipeline. */
function blockers({ workers, pipelines }, queued, models) {
  const unserved = stranded({ workers, pipelines });
  const ofJobs = new Set(queued.map(waitingFor).filter(Boolean));
  const ofWorkers = new Set(unserved.map((worker) => /^waiting for (.*)/s.exec(worker.detail)?.[1]).filter(Boolean));
  const lines = [
    ...[...ofJobs].map((reason) => `Jobs are waiting for ${reason}.`),
    ...[...ofWorkers].filter((reason) => !ofJobs.has(reason)).map((reason) => `Workers are waiting for ${reason}.`),
  ];
  const toModels = h("a", { href: link("models") }, "Models");
  const failed = models.filter((model) => model.requested && model.state === "failed");
  const isIdle = workers.some((worker) => worker.offers) && !models.some((model) => model.requested);
  return h(
    "div.blockers",
    { role: "status" },
    lines.map((line) => h("p.notice", { key: line }, line)),
    isIdle && h("p.notice", {}, "Workers are waiting for a model. Name one under ", toModels, "."),
    failed.map((model) => h("p.notice.error", {}, name(model.name), " has failed. See why under ", toModels, ".")),
  );
}

function spares(workers) {
  const row = (worker) =>
    h(
      "li",
      { key: worker.id },
      h("div.line", {}, h("b", {}, name(worker.id)), badge(worker.state), worker.draining && badge("draining")),
      h("div.muted", {}, worker.model ? name(worker.model) : "No model,", " on ", device(worker)),
      workerProgress(worker),
      slowPaths(worker),
    );
  return h("section.panel.spares", {}, h("h2", {}, "Workers in no pipeline"), h("ul", {}, workers.map(row)));
}

/** The models that have no pipeline because the workers that they share hold another. */
function swappedOutModels({ workers, pipelines }, queued, fingerprints) {
  const resting = (worker) => worker.models.filter((model) => model !== worker.model);
  const unserved = (model) => pipelines.every((pipeline) => pipeline.model !== model);
  const models = [...new Set(workers.flatMap(resting))].filter(unserved).sort();
  const ids = (some) => names(some.map((worker) => worker.id));
  const where = (words, some) => some.length > 0 && h("div.muted", { key: words }, words, ids(some));
  const row = (model) => {
    const hosts = workers.filter((worker) => resting(worker).includes(model));
    const holders = hosts.filter((worker) => worker.offloaded.includes(model));
    const others = hosts.filter((worker) => !holders.includes(worker));
    const wanted = queued.some((job) => job.model === model);
    return h(
      "li",
      { key: model },
      h("div.line", {}, h("b", {}, name(model)), wanted && h("span.waiting", {}, "jobs are waiting")),
      fingerprints.get(model) && h("div.muted", {}, "Fingerprint ", h("code", {}, fingerprints.get(model))),
      where("In host memory on ", holders),
      where("Not loaded on ", others),
    );
  };
  return (
    models.length > 0 && h("section.panel.resting", {}, h("h2", {}, "Models out of turn"), h("ul", {}, models.map(row)))
  );
}

function incidentList(incidents) {
  const row = ({ time, message }) =>
    h("li", { key: `${time} ${message}` }, h("span.muted", {}, clock(time)), h("span", {}, message));
  return h("section.panel.incidents", {}, h("h2", {}, "Incidents"), h("ul", {}, incidents.toReversed().map(row)));
}
