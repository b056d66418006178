// Trying a prompt, or holding a chat. Each run is an ordinary job, which goes on while another view is shown and
// through a reload. The last chat job's request and reply are the whole conversation.

import { get, parseExactly, post, Unreachable } from "./api.js";
import { clearPrompt, fields, form, isChat, makeRequest, offerModels } from "./composer.js";
import { attempt, connection, dropAge, report } from "./connection.js";
import { h, render } from "./dom.js";
import { duration, plural, rate } from "./format.js";
import { isOperator } from "./lock.js";
import { messageList } from "./messages.js";
import { Output } from "./output.js";
import { persist, poll } from "./poll.js";
import { link } from "./route.js";
import { cancelJob, isOpen, watchJob } from "./watch.js";
import { badge } from "./widgets.js";

const RUNS = { chat: "towline-chat", completion: "towline-completion" }; // in the tab's storage, each kind's last job
const RESULTS = "towline-results"; // likewise, the typed result of each open call, by its id
const UNANSWERED = "towline-unanswered"; // likewise, the text and key of a request that may have become a job
const NEAR_END = 48; // pixels

const [refusal, thread, answer] = document.getElementById("answer").children;
// The one that is shown: its job's `id` and `request`, its `output`, its `watching` controller, and if it has `ended`.
let run = null;
let kind = null; // whose last run that is
let sending = null; // a promise of the job that the coordinator has yet to accept
let reloaded = true;

export function showPlayground(_, signal) {
  if (reloaded) abandonUnanswered();
  reloaded = false;
  showKind();
  fields.model.onchange = poll(
    async () => {
      const { data: models } = await get("v1/models", signal);
      render(document.getElementById("unserved"), !models.some((model) => model.served) && unserved());
      await offerModels(models, signal);
      showKind(); // a model without a chat template changes it
    },
    2,
    signal,
    form,
  );
}

function unserved() {
  const remedy = isOperator()
    ? [h("a", { href: link("cluster") }, "Add workers"), ", or ", h("a", { href: link("models") }, "name a model"), "."]
    : "A run waits until an operator starts one.";
  return h("p.notice", {}, "No model is being served. ", remedy);
}

form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
};
fields.stop.onclick = stop;
fields.clear.onclick = startAfresh;
fields.retry.onclick = () => run?.request?.messages && start(turns);
fields.kind.onchange = showKind;
answer.oninput = () => sessionStorage.setItem(RESULTS, JSON.stringify(typedResults()));
form.onsubmit = async (event) => {
  event.preventDefault();
  const [chat, text] = [isChat(), fields.prompt.value];
  const accepted = await start(() => chat && nextTurns(text));
  if (accepted && chat && fields.prompt.value === text) clearPrompt();
};

// A chat that was scrolled to its end stays there as it grows, unless a click has unfolded something in it.
let height = 0;
form.addEventListener("click", (event) => event.target.closest("summary, .output") && (height = Infinity));
new ResizeObserver(() => {
  const wasAtEnd = scrollY + innerHeight >= height - NEAR_END;
  height = document.documentElement.scrollHeight;
  if (wasAtEnd && run?.request?.messages && isChat() && form.checkVisibility()) scrollTo(0, height);
}).observe(form);

/** Chats and completions each keep their last run, so that trying a completion does not cost the conversation. */
function showKind() {
  if (sending || kind === fields.kind.value) return;
  kind = fields.kind.value;
  hideRun();
  if (sessionStorage.getItem(RUNS[kind])) watch(sessionStorage.getItem(RUNS[kind]), null);
}

function hideRun() {
  run?.watching.abort();
  run = null;
  for (const element of [refusal, thread, answer]) render(element);
  dropAge(answer);
  drawButtons();
}

function typedResults() {
  return Object.fromEntries([...answer.querySelectorAll(".result textarea")].map((it) => [it.dataset.call, it.value]));
}

/** The messages that the run was given, less the system prompt, which the form holds. */
function turns() {
  return (run?.request?.messages ?? []).filter((message) => message.role !== "system");
}

/** The conversation so far, the results of its last calls, and `text`. A message that got no reply is left out. */
function nextTurns(text) {
  if (run && !run.request && !run.ended) throw new Error("The conversation has not loaded yet.");
  const [before, reply] = [turns(), run?.request?.messages && run.output.reply];
  const asked = text ? [{ role: "user", content: text }] : [];
  if (!reply?.hasBegun)
    return [...(before.at(-1)?.role === "user" ? before.slice(0, -1) : before), ...asked];
  const typed = typedResults();
  const results = reply.calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: typed[id] ?? "" }));
  return [...before, reply.message, ...results, ...asked];
}

/** `messages` gives those of a chat, or nothing for a completion. Returns whether the coordinator took the job. */
async function start(messages) {
  if (sending) return false;
  render(refusal);
  sending = send(messages);
  drawButtons();
  try {
    const { id, request } = await sending;
    // Only now, so that a run that is refused costs the one before it nothing.
    if (run && !run.ended) abandon(run.id);
    watch(id, request);
    height = 0; // which counts as being at the end
    if (request.messages) scrollTo(0, document.documentElement.scrollHeight);
    return true;
  } catch (error) {
    refuse(error);
    return false;
  } finally {
    sending = null;
    showKind();
    drawButtons();
  }
}

/** Sending a request again after a lost answer gives the job that it made, and leaves none running unseen. */
async function send(messages) {
  const body = await makeRequest(messages());
  const text = JSON.stringify(body);
  if (unanswered()?.text !== text) abandonUnanswered();
  const request = unanswered() ?? { text, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  sessionStorage.setItem(UNANSWERED, JSON.stringify(request));
  try {
    const job = await submit(request);
    sessionStorage.removeItem(UNANSWERED);
    return { id: job.id, request: body };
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
  refusal.scrollIntoView({ block: "nearest" });
  connection.removeEventListener("restored", clearRefusal);
  if (!(error instanceof Unreachable)) return;
  report(send, error); // the polls may miss a short outage, and then its end too
  connection.addEventListener("restored", clearRefusal, { once: true });
}

function clearRefusal() {
  render(refusal);
}

/** After a reload, `request` is null until the job has loaded. */
async function watch(id, request) {
  run?.watching.abort();
  const own = (run = { id, request, output: new Output(), watching: new AbortController(), ended: false });
  sessionStorage.setItem(RUNS[kind], id);
  const { signal } = own.watching;
  const loaded = (text) => {
    own.request = parseExactly(text).request;
    render(thread, messageList(turns()));
  };
  drawButtons();
  try {
    await watchJob(id, { output: own.output, draw, element: answer, loaded }, signal);
  } catch (error) {
    if (signal.aborted) return;
    sessionStorage.removeItem(RUNS[kind]);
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

function startAfresh() {
  if (sending) return;
  abandonUnanswered();
  if (run && !run.ended) abandon(run.id);
  sessionStorage.removeItem(RUNS[kind]);
  hideRun();
  fields.prompt.focus();
}

function drawButtons() {
  fields.run.ariaDisabled = String(!!sending);
  fields.stop.ariaDisabled = String(!sending && !unanswered() && (!run || run.ended));
  fields.retry.ariaDisabled = String(!!sending || !run?.request?.messages);
  fields.clear.ariaDisabled = String(!!sending || !run);
  fields.prompt.required = !(isChat() && answer.querySelector(".result")); // results alone make a turn
}

function draw(job) {
  const { output } = run;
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
      !isOpen(job) && output.reply?.calls.map(resultField),
    ),
  );
  drawButtons();
}

function resultField({ id, function: { name } }, index, calls) {
  const label = ["Result of ", h("bdi.tool", {}, name), calls.length > 1 && `, call ${index + 1}`];
  const hint = "Type what the tool gives, then press Run.";
  const typed = JSON.parse(sessionStorage.getItem(RESULTS))?.[id];
  const field = h("textarea", { rows: 2, dir: "auto", placeholder: hint, "data-call": id }, typed);
  return h("label.result", { key: id }, h("span", {}, label), field);
}
