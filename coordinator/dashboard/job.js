// One job in full, with its output as it comes.

import { parseExactly } from "./api.js";
import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { focusDrawer } from "./drawer.js";
import { clock, count, duration } from "./format.js";
import { guardedButton } from "./guard.js";
import { Output } from "./output.js";
import { link } from "./route.js";
import { cancelJob, isOpen, watchJob } from "./watch.js";
import { badge, fact, meter, name } from "./widgets.js";

const LONGEST_TEXT = 20_000; // characters
const MOST_PROMPTS = 16;

export function showJob(id, element, signal) {
  const output = new Output();
  let sent = "";
  const loaded = (text) => (sent = clipped(JSON.stringify(parseExactly(text).request, null, 2)));
  const cancel = () => {
    focusDrawer();
    attempt(() => cancelJob(id));
  };
  const draw = (job) =>
    render(
      element,
      h("div.line", {}, badge(job.status), isOpen(job) && guardedButton("Cancel job", cancel)),
      job.waiting_for && h("p.notice", {}, `Waiting for ${job.waiting_for}.`),
      job.error && h("p.notice.error", {}, job.error.message),
      facts(job),
      h("h3", { key: "prompt" }, "Prompt"),
      prompts(job.request),
      h("h3", { key: "output" }, "Output"),
      output.element,
      h("details", {}, h("summary", {}, "Request as sent"), h("pre", {}, sent)),
    );
  watchJob(id, { output, draw, element, loaded }, signal).catch(
    (error) => signal.aborted || render(element, h("p.notice.error", {}, error.message)),
  );
}

function facts({ request, progress, ...job }) {
  const written = progress.completion_tokens;
  const most =
    (request.max_completion_tokens ?? request.max_tokens) * (request.best_of ?? request.n ?? 1) * texts(request).length;
  const bounded = isOpen(job) && most > 0;
  return h(
    "dl.facts",
    {},
    fact("Model", job.model ? name(job.model) : "–"),
    job.system_fingerprint && fact("Fingerprint", h("code", {}, name(job.system_fingerprint))),
    job.batch && fact("Batch", h("a", { href: link("batches", { open: job.batch }) }, name(job.batch))),
    fact("Prompt tokens", count(progress.prompt_tokens)),
    fact(
      "Generated tokens",
      count(written),
      bounded && [h("span.muted", {}, ` of up to ${count(most)}`), meter(written / most)],
    ),
    fact("Submitted", clock(job.created_at)),
    fact("Queued for", duration(job.started_at && job.started_at - job.created_at)),
    fact("Ran for", duration(job.started_at && job.ended_at && job.ended_at - job.started_at)),
  );
}

/** A request's prompts, each a string or a list of ids. A chat is one prompt. */
function texts({ prompt, messages }) {
  return !messages && Array.isArray(prompt) && typeof prompt[0] !== "number" ? prompt : [prompt];
}

function prompts(request) {
  const parts = request.messages
    ? request.messages.map(({ role, content }) => [
        role,
        Array.isArray(content) ? content.map((part) => part.text).join("\n") : content,
      ])
    : texts(request).map((text) => (typeof text === "string" ? [null, text] : ["token ids", text.join(" ")]));
  const block = ([label, text]) =>
    h("div.quote", {}, label && h("span.label", {}, label), h("div.text", { dir: "auto" }, clipped(text ?? "")));
  return h(
    "div.prompts",
    {},
    parts.slice(0, MOST_PROMPTS).map(block),
    parts.length > MOST_PROMPTS && h("p.muted", {}, `And ${count(parts.length - MOST_PROMPTS)} more.`),
  );
}

function clipped(text) {
  return text.length > LONGEST_TEXT
    ? `${text.slice(0, LONGEST_TEXT)}… (${count(text.length - LONGEST_TEXT)} more characters)`
    : text;
}
