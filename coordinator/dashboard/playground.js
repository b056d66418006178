// Trying a prompt. Each run is an ordinary job, which goes on while another view is shown and through a reload.

import { exactNumber, get, parseExactly, post, query, Unreachable } from "./api.js";
import { attempt, connection, dropAge, report } from "./connection.js";
import { h, render } from "./dom.js";
import { duration, plural, rate } from "./format.js";
import { joinHelp } from "./join.js";
import { Output } from "./output.js";
import { persist, poll } from "./poll.js";
import { link } from "./route.js";
import { cancelJob, isOpen, watchJob } from "./watch.js";
import { badge, options } from "./widgets.js";

const RUN = "towline-run"; // in the tab's storage, the job of the last run
const UNANSWERED = "towline-unanswered"; // likewise, the text and key of a request that may have become a job

const form = document.querySelector("#playground-view form");
const fields = form.elements;
const [refusal, answer] = document.getElementById("answer").children;
let examined = ""; // the model whose chat template has been looked for
let run = null; // the one that is shown: its job's `id`, its `watching` controller, and whether it has `ended`
let sending = null; // a promise of the job that the coordinator has yet to accept
let reloaded = true;

export function showPlayground(_, signal) {
  if (reloaded) abandonUnanswered();
  reloaded = false;
  if (!run && sessionStorage.getItem(RUN)) watch(sessionStorage.getItem(RUN), refill);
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
    form,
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
  if (sending) return;
  render(refusal);
  sending = send();
  drawButtons();
  try {
    const { id } = await sending;
    // Only now, so that a run that is refused costs the one before it nothing.
    if (run && !run.ended) abandon(run.id);
    watch(id);
  } catch (error) {
    refuse(error);
  }
  sending = null;
  drawButtons();
};

/** Sending a request again after a lost answer gives the job that it made, and leaves none running unseen. */
async function send() {
  const text = JSON.stringify(body());
  if (unanswered()?.text !== text) abandonUnanswered();
  const request = unanswered() ?? { text, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  sessionStorage.setItem(UNANSWERED, JSON.stringify(request));
  try {
    const job = await submit(request);
    sessionStorage.removeItem(UNANSWERED);
    return job;
  } catch (error) {
    if (!(error instanceof Unreachable)) sessionStorage.removeItem(UNANSWERED);
    throw error;
  }
}

function submit({ text, key }) {
  return post("jobs", parseExactly(text), { "Idempotency-Key": key });
}

function unanswered() {
  return JSON.parse(sessionStorage.getItem(UNANSWERED));
}

/** Only sending it again tells which job it made. If that is refused, it made none. */
function abandonUnanswered() {
  const request = unanswered();
  sessionStorage.removeItem(UNANSWERED);
  if (!request) return;
  persist(() => submit(request)).then(
    ({ id }) => abandon(id),
    () => {},
  );
}

function refuse(error) {
  const outcome = error instanceof Unreachable ? "may not have started" : "did not start";
  render(refusal, h("p.notice.error", { role: "alert" }, `The new run ${outcome}. ${error.message}`));
  connection.removeEventListener("restored", clearRefusal);
  if (!(error instanceof Unreachable)) return;
  report(send, error); // the polls may miss a short outage, and then its end too
  connection.addEventListener("restored", clearRefusal, { once: true });
}

function clearRefusal() {
  render(refusal);
}

async function watch(id, loaded) {
  run?.watching.abort();
  const own = (run = { id, watching: new AbortController(), ended: false });
  sessionStorage.setItem(RUN, id);
  const { signal } = own.watching;
  const output = new Output();
  drawButtons();
  try {
    await watchJob(id, { output, draw: (job) => draw(job, output), element: answer, loaded }, signal);
  } catch (error) {
    if (signal.aborted) return;
    sessionStorage.removeItem(RUN);
    render(answer, h("p.notice.error", { role: "alert" }, error.message));
  }
  own.ended = true;
  dropAge(answer);
  drawButtons();
}

/** Cancels a run that is no longer shown, so that nobody could press Stop again if this failed. */
function abandon(id) {
  attempt(() => persist(() => cancelJob(id)));
}

function stop() {
  if (sending) sending.then(({ id }) => attempt(() => cancelJob(id)), abandonUnanswered);
  else abandonUnanswered();
  if (run && !run.ended) attempt(() => cancelJob(run.id));
  drawButtons();
}

function drawButtons() {
  fields.run.ariaDisabled = String(!!sending);
  fields.stop.ariaDisabled = String(!sending && !unanswered() && (!run || run.ended));
}

/** Puts the request of a job, given as JSON, back in a form that a reload has emptied. */
function refill(text) {
  if (fields.prompt.value) return;
  const { model, messages, prompt, logprobs, top_logprobs: top, ...settings } = parseExactly(text).request;
  fields.prompt.value = prompt ?? messages[0].content;
  fields.kind.value = messages ? "chat" : "completion";
  for (const [name, value] of Object.entries({ ...settings, alternatives: top ?? logprobs }))
    fields[name].value = value === null ? "" : JSON.stringify(value);
  if (!model) return;
  const listed = [...fields.model.options].map((option) => option.value).filter(Boolean);
  render(fields.model, options([...new Set([...listed, model])]));
  fields.model.value = model;
}

function body() {
  const [text, alternatives] = [fields.prompt.value, number("alternatives")];
  const ofKind =
    fields.kind.value === "chat"
      ? { messages: [{ role: "user", content: text }], logprobs: true, top_logprobs: alternatives }
      : { prompt: text, logprobs: alternatives };
  const settings = { max_tokens: number("max_tokens"), temperature: number("temperature"), seed: number("seed") };
  return { model: fields.model.value || null, ...ofKind, ...settings };
}

function number(name) {
  const text = fields[name].value.trim();
  return text === "" ? null : /^-?\d+$/.test(text) ? exactNumber(String(BigInt(text))) : Number(text);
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
