// Shows the view that the address names. A view runs until its signal aborts.

import { showBatch } from "./batch.js";
import { showBatches } from "./batches.js";
import { showCluster } from "./cluster.js";
import { connection, showConnection } from "./connection.js";
import { closeDrawer, openDrawer } from "./drawer.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { identify, isOperator, unlock } from "./lock.js";
import { showModels } from "./models.js";
import { showPlayground } from "./playground.js";
import { poll } from "./poll.js";
import { current, link } from "./route.js";

const VIEWS = new Map([
  ["cluster", { show: showCluster, forOperators: true }],
  ["models", { show: showModels, forOperators: true }],
  ["jobs", { show: showJobs, detail: showJob }],
  ["batches", { show: showBatches, detail: showBatch }],
  ["playground", { show: showPlayground }],
]);

let running = new AbortController();
let shown = null; // as a link
let known = false; // whose key is in use
let locked = false;

function navigate() {
  if (locked || !known) return;
  const {
    view: asked,
    params: { open, ...params },
  } = current();
  const allowed = VIEWS.has(asked) && (isOperator() || !VIEWS.get(asked).forOperators);
  const name = allowed ? asked : isOperator() ? "cluster" : "playground";
  const view = VIEWS.get(name);
  if (shown !== link(name, params)) {
    shown = link(name, params);
    reveal(name);
    view.show(params, running.signal);
  }
  if (open && view.detail) openDrawer(open, view.detail);
  else closeDrawer();
  showConnection();
}

function reveal(name) {
  running.abort();
  running = new AbortController();
  for (const section of document.querySelectorAll(".view")) section.hidden = section.id !== `${name}-view`;
  document.title = "Towline";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
    if (tab.ariaCurrent) document.title = `${tab.textContent} · Towline`;
  }
}

connection.addEventListener("locked", async () => {
  if (locked) return;
  [locked, shown] = [true, null];
  reveal(null);
  closeDrawer();
  await unlock();
  [locked, known] = [false, true];
  navigate();
});
addEventListener("hashchange", navigate);
// Until the first view, or the lock, takes over.
poll(
  async () => {
    await identify();
    known = true;
    navigate();
  },
  1,
  running.signal,
);
