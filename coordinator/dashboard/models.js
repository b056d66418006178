// The view of the models: naming one, how far each has come, and removing one.

import { get, path, post, remove } from "./api.js";
import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { plural } from "./format.js";
import { workerProgress } from "./pipeline.js";
import { poll } from "./poll.js";
import { link } from "./route.js";
import { badge, fact, name } from "./widgets.js";

const section = document.getElementById("models-view");
const form = section.querySelector("form");
const fields = form.elements;
const list = section.querySelector(".models");
let hurry = () => {};

// The browser cannot point at a field that is folded away.
form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
form.oninput = drawButton;
form.onsubmit = async (event) => {
  event.preventDefault();
  if (fields.add.ariaDisabled === "true") return;
  fields.add.ariaDisabled = "true";
  const refusal = await post("cluster/models", request()).then(
    () => form.reset(),
    (error) => error.message,
  );
  fields.add.ariaDisabled = null;
  render(form.querySelector(".error"), refusal);
  drawButton();
  hurry();
};

export function showModels(_, signal) {
  list.ariaBusy = "true"; // what it holds is from the last visit
  hurry = poll(
    async () => {
      const [models, cluster] = await Promise.all([get("cluster/models", signal), get("cluster", signal)]);
      draw(models.data, cluster.workers);
      list.ariaBusy = null;
    },
    1,
    signal,
    list,
  );
}

function request() {
  const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value.trim());
  const given = [...form.querySelectorAll(".settings [name]")].filter((field) => field.value.trim());
  return { ...Object.fromEntries(given.map((field) => [field.name, value(field)])), replace: fields.replace.checked };
}

function drawButton() {
  render(fields.add, fields.replace.checked ? "Replace model" : "Add model");
}

function draw(models, workers) {
  const offering = workers.filter((worker) => worker.offers);
  const started = new Set(workers.filter((worker) => !worker.offers).flatMap((worker) => worker.models));
  const join = h("a", { href: link("cluster", { join: "offer" }) }, "Add workers");
  render(section.querySelector(".heading .muted"), `${plural(offering.length, "worker")} for requested models`);
  render(
    list,
    !offering.length &&
      h("p.notice", {}, "A model that is added here needs workers that have no ", h("code", {}, "--model"), ". ", join),
    models.map((model) => modelPanel(model, started.has(model.name))),
    !models.length && h("p.panel.empty", {}, "No models yet."),
  );
}

/** The name of one that `isStarted` belongs to its workers for as long as they run. */
function modelPanel(model, isStarted) {
  const button = (label, onclick) =>
    h("button.small", { key: label, type: "button", onclick, "aria-label": `${label} ${model.name}` }, label);
  const { replacement } = model;
  return h(
    "section.panel.entry",
    { key: model.name, "aria-label": model.name },
    h(
      "header.line",
      {},
      h("h2", {}, name(model.name)),
      badge(model.state),
      h(
        "span.line",
        {},
        model.requested && button("Replace", () => offerReplacement(model)),
        !isStarted && button("Remove", () => attempt(() => removeModel(model)).then(hurry)),
      ),
    ),
    standing(model),
    replacement &&
      h(
        "div.replacement",
        {},
        h("div.line", {}, h("h3", {}, "Replacement"), badge(replacement.state)),
        standing(replacement),
      ),
  );
}

function standing({ model, requested, stages, replicas, state, detail, system_fingerprint: fingerprint, workers }) {
  const tone = { failed: "p.notice.error", waiting: "p.notice" }[state] ?? "p.muted";
  const row = (worker) =>
    h(
      "li",
      { key: worker.id },
      h("div.line", {}, h("b", {}, name(worker.id)), badge(worker.state)),
      workerProgress(worker),
    );
  return [
    h(
      "dl.facts",
      {},
      fact("Source", requested ? name(model) : ["its workers' ", h("code", {}, "--model")]),
      (requested || stages) && fact("Stages", stages ?? "automatic"),
      replicas && fact("Replicas", `up to ${replicas}`),
      fingerprint && fact("Fingerprint", h("code", {}, fingerprint)),
    ),
    detail && h(tone, {}, detail.replace(/^waiting/, "Waiting")),
    workers.length > 0 && h("ul.holders", {}, workers.map(row)),
  ];
}

function offerReplacement(model) {
  form.reset();
  fields.served_name.value = model.name;
  fields.replace.checked = true;
  fields.model.value = (model.replacement ?? model).model;
  fields.model.focus();
  fields.model.select();
  drawButton();
}

async function removeModel({ name }) {
  if (confirm(`Remove ${name}? Its running jobs finish. Its queued jobs and new calls fail.`))
    await remove(path`cluster/models/${name}`);
}
