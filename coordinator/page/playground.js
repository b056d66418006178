// Trying a prompt. Each run is an ordinary job, which goes on while another view is shown.

import { get, post, query } from "./api.js";
import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { duration, plural, rate } from "./format.js";
import { joinHelp } from "./join.js";
import { Output } from "./output.js";
import { poll } from "./poll.js";
import { link } from "./route.js";
import { cancelJob, isOpen, watchJob } from "./watch.js";
import { badge, options } from "./widgets.js";

const form = document.querySelector("#playground-view form");
const fields = form.elements;
const answer = document.getElementById("answer");
let examined = ""; // the model whose chat template has been looked for
let latest = null; // the last run: its `watching` controller, and a promise of its `job`

export function showPlayground(_, signal) {
  fields.model.onchange = poll(
    async () => {
      const [cluster, { data: models }] = await Promise.all([get("cluster", signal), get("v1/models", signal)]);
      render(document.getElementById("playground-join"), !cluster.workers.length && joinHelp(models.at(-1)?.id));
      const served = new Set(cluster.workers.map((worker) => worker.model));
      const names = models.map((model) => model.id).sort((a, b) => served.has(b) - served.has(a));
      const known = [...fields.model.options].map((option) => option.value).filter((name) => names.includes(name));
      // Reordering them would move the user's choice.
      render(
        fields.model,
        names.length ? options([...new Set([...known, ...names])]) : h("option", { value: "" }, "The first to join"),
      );
      await offerChat(fields.model.value, signal);
    },
    2,
    signal,
  );
}

async function offerChat(model, signal) {
  if (model === examined || !model) return;
  const { chat_template: template } = await get(`tokenizer_info?${query({ model })}`, signal);
  examined = model;
  fields.kind.options[0].disabled = !template;
  if (!template) fields.kind.value = "completion";
}

form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
fields.stop.onclick = stop;
form.onsubmit = async (event) => {
  event.preventDefault();
  stop();
  latest?.watching.abort();
  latest = { watching: new AbortController(), job: post("jobs", body()) };
  const { signal } = latest.watching;
  const output = new Output();
  fields.stop.ariaDisabled = "false";
  try {
    await watchJob((await latest.job).id, output, (job) => draw(job, output), signal);
  } catch (error) {
    if (!signal.aborted) render(answer, h("p.notice.error", { role: "alert" }, error.message));
  }
  if (!signal.aborted) fields.stop.ariaDisabled = "true";
};

function stop() {
  if (fields.stop.ariaDisabled === "false")
    latest.job.then(
      ({ id }) => attempt(() => cancelJob(id)),
      () => {},
    );
}

function body() {
  const number = (name) => (fields[name].value === "" ? null : fields[name].valueAsNumber);
  const [text, alternatives] = [fields.prompt.value, number("alternatives")];
  const ofKind =
    fields.kind.value === "chat"
      ? { messages: [{ role: "user", content: text }], logprobs: true, top_logprobs: alternatives }
      : { prompt: text, logprobs: alternatives };
  const settings = { max_tokens: number("max_tokens"), temperature: number("temperature"), seed: number("seed") };
  return { model: fields.model.value || null, ...ofKind, ...settings };
}

function draw(job, output) {
  const written = job.progress.completion_tokens;
  const seconds = !isOpen(job) && job.started_at && job.ended_at - job.started_at;
  render(
    answer,
    h(
      "section.panel",
      { "aria-label": "Answer" },
      h(
        "header.line",
        {},
        h("span", { role: "status" }, badge(job.status)),
        h(
          "span.muted",
          {},
          written > 0 && plural(written, "token"),
          seconds > 0 && ` in ${duration(seconds)}, ${rate(written / seconds)} tokens/s`,
        ),
        h("a", { href: link("jobs", { open: job.id }) }, job.id),
      ),
      job.waiting_for && job.waiting_for !== "its turn" && h("p.notice", {}, `Waiting for ${job.waiting_for}.`),
      job.error && h("p.notice.error", {}, job.error.message),
      output.element,
    ),
  );
}
