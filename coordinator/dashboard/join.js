// The line that joins a worker. Its panel opens by itself while workers are missing.

import { key } from "./api.js";
import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { inviteList, inviteNotes, loadInvites, makeInvite, usableInvite } from "./invites.js";
import { poll } from "./poll.js";

const CHOICES = "towline-join"; // in the tab's storage, so that the line is the same after a reload
const CHOSEN = ["way", "model", "served_name", "layout", "stages"];
const SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const LOOPBACK = /^(localhost|127\.[\d.]+|\[::1\])$/;

export const joinPanel = document.getElementById("join");
const [choices, inviting] = joinPanel.querySelectorAll("form");
const fields = choices.elements;
const folded = joinPanel.querySelector(".inviting");
let inUse = false; // since the page loaded. The panel then closes only by hand
let wasShort = false;
let reloadInvites = () => {};

fill(JSON.parse(sessionStorage.getItem(CHOICES)) ?? { model: SMALL_MODEL });
joinPanel.addEventListener("click", () => (inUse = true));
joinPanel.ontoggle = () => reloadInvites();
joinPanel.oncopy = keepChoices;
choices.onsubmit = (event) => event.preventDefault();
choices.oninput = () => {
  keepChoices();
  draw();
};
inviting.onsubmit = async (event) => {
  event.preventDefault();
  const { expires, url, make } = inviting.elements;
  if (make.ariaDisabled === "true") return;
  make.ariaDisabled = "true";
  const refusal = await makeInvite(Number(expires.value) || null, url.value.trim()).catch((error) => error.message);
  make.ariaDisabled = null;
  render(inviting.querySelector(".error"), refusal);
  keepChoices();
  draw();
  reloadInvites();
};

/** With `way`, the panel opens on that way to join. */
export function showJoin(way, signal) {
  if (way === "offer") {
    fields.way.value = way;
    joinPanel.open = true;
    keepChoices();
  }
  if (needsInvite()) folded.open = true;
  const load = async () => {
    if (joinPanel.open) await loadInvites(signal);
    draw();
  };
  reloadInvites = poll(load, 2, signal);
}

/** `models` are the entries of `/cluster/models`, and `queued` the jobs that wait. */
export function followCluster(cluster, models, queued) {
  const short = isShort(cluster, models);
  if (short && !wasShort) joinPanel.open = true;
  if (!short && !inUse && cluster.pipelines.every((pipeline) => pipeline.state === "ready")) joinPanel.open = false;
  wasShort = short;
  if (!sessionStorage.getItem(CHOICES) && !choices.contains(document.activeElement))
    fill(suggestion(cluster, models, queued));
  render(joinPanel.querySelector("h2"), cluster.workers.length ? "Add workers" : "No workers yet");
  draw();
}

/** The spares whose model has no pipeline. One that offers its device may have only opened some models, or none. */
export function stranded({ workers, pipelines }) {
  const served = new Set(pipelines.map((pipeline) => pipeline.model));
  const modelsOf = (worker) => (worker.model ? [worker.model] : worker.models);
  return workers.filter((worker) => worker.state === "spare" && modelsOf(worker).some((name) => !served.has(name)));
}

/** Whether more workers would give a model its first whole pipeline. */
function isShort(cluster, models) {
  const { workers, pipelines } = cluster;
  const isOpened = ({ name }) => workers.some((worker) => worker.models.includes(name));
  return (
    !pipelines.length ||
    pipelines.some((pipeline) => pipeline.shrunk) ||
    stranded(cluster).length > 0 ||
    models.some((model) => model.requested && model.state === "waiting" && !isOpened(model))
  );
}

/** The line that would add to what the cluster has, or waits for. */
function suggestion({ workers }, models, queued) {
  const like = workers.find((worker) => worker.state === "spare" && worker.model) ?? workers.at(-1);
  if (like ? like.offers : models.some((model) => model.requested)) return { way: "offer" };
  const known = like?.model ?? models.at(-1)?.name;
  const wanted = queued.find((job) => job.model && !job.user)?.model; // a user has no say in what an operator runs
  const name = (!like && wanted) || known || SMALL_MODEL;
  const stages = like ? like.stages : 2;
  // The coordinator knows only the served name, which is most likely not the source if it has no slash.
  const isAlias = name === known && !name.includes("/");
  return {
    way: "model",
    model: isAlias ? "" : name,
    served_name: isAlias ? name : "",
    layout: stages > 1 ? "split" : stages ? "whole" : "auto",
    stages: Math.max(2, stages),
  };
}

function fill(values) {
  for (const [name, value] of Object.entries(values)) fields[name].value = value;
}

/** From now on the line no longer follows the cluster, or its second run could differ from its first. */
function keepChoices() {
  inUse = true;
  sessionStorage.setItem(CHOICES, JSON.stringify(Object.fromEntries(CHOSEN.map((name) => [name, fields[name].value]))));
}

/** Over TLS, an invite also tells the worker which key to trust. */
function needsInvite() {
  return !!key.get() || location.protocol === "https:";
}

function draw() {
  const [named, split] = [fields.way.value === "model", fields.layout.value === "split"];
  choices.querySelector(".settings").hidden = !named;
  fields.stages.closest("label").hidden = !split;
  const invite = usableInvite();
  const gap =
    (named && !fields.model.value.trim() && "Type the model that the workers should load.") ||
    (named && split && !fields.stages.validity.valid && "A split has a whole number of stages, from 2.") ||
    (!invite && needsInvite() && "Make an invite below, and the line appears here.");
  const local = !invite && !needsInvite() && LOOPBACK.test(location.hostname);
  const host = h("code", {}, "--host 0.0.0.0");
  render(
    joinPanel.querySelector(".result"),
    h("p", {}, instruction()),
    gap ? h("p.command.muted", {}, gap) : commandBox(command(invite)),
    local && h("p.muted", {}, "This line works only here. For other machines, start the coordinator with ", host, "."),
    inviteNotes(),
  );
  render(folded.querySelector(".listed"), inviteList(draw));
  inviting.elements.make.classList.toggle("primary", !invite && needsInvite());
}

function instruction() {
  const [each, toModels] = ["Run this on each machine.", h("a", { href: "#models" }, "Models")];
  if (fields.way.value !== "model") return [`${each} Then choose a model and its stages under `, toModels, "."];
  if (fields.layout.value === "whole") return `${each} Each holds the whole model, and serves by itself.`;
  if (fields.layout.value === "auto") return `${each} The model is split only as far as it needs to be.`;
  const stages = fields.stages.validity.valid ? fields.stages.valueAsNumber : "several";
  return `Run this on ${stages} machines, or in ${stages} terminals of one. Each worker holds a part of the model.`;
}

function command(invite) {
  const words = ["towline", "worker"];
  if (!invite) words.push("--coordinator", new URL(".", location).href.replace(/\/$/, ""));
  if (fields.way.value === "model") {
    const stages = { split: fields.stages.valueAsNumber, whole: 1 }[fields.layout.value];
    const given = { model: fields.model.value.trim(), "served-name": fields.served_name.value.trim(), stages };
    for (const [option, value] of Object.entries(given)) if (value) words.push(`--${option}`, String(value));
  }
  // A variable is in no process list, and a leading space keeps a line out of many shells' history.
  return (invite ? ` TOWLINE_INVITE=${quoted(invite.invite)} ` : "") + words.map(quoted).join(" ");
}

function commandBox(line) {
  const copy = ({ currentTarget: button }) =>
    attempt(async () => {
      keepChoices();
      if (navigator.clipboard) await navigator.clipboard.writeText(line);
      else copySelected(button.previousSibling);
      button.dataset.done = "";
      setTimeout(() => delete button.dataset.done, 2000);
    });
  return h("div.command", {}, h("code", {}, line), h("button", { type: "button", onclick: copy }, "Copy"));
}

/** A page on plain HTTP, other than on loopback, has no clipboard API. */
function copySelected(element) {
  getSelection().selectAllChildren(element);
  if (!document.execCommand("copy")) throw new Error("The line is selected, but not copied. Copy it by hand.");
}

/** For a POSIX shell. A backslash stands outside the quotes too, since fish reads it inside them. */
function quoted(word) {
  if (/^[\w@+:,./-][\w@%+=:,./-]*$/.test(word)) return word;
  return `'${word.replace(/\p{C}/gu, "").replace(/['\\]/g, "'\\$&'")}'`;
}
