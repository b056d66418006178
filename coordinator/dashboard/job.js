// One job in full, with its output as it comes.

import { parseExactly } from "./api.js";
import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { focusDrawer } from "./drawer.js";
import { clipped, clock, count, duration } from "./format.js";
import { guardedButton } from "./guard.js";
import { messageList, quote, toolList } from "./messages.js";
import { Output } from "./output.js";
import { link } from "./route.js";
import { userFact } from "./users.js";
import { cancelJob, isOpen, watchJob } from "./watch.js";
import { badge, fact, meter, name } from "./widgets.js";

const MOST_PROMPTS = 16;

export function showJob(id, element, signal) {
  const output = new Output();
  let prompt, sent; // drawn from the request with no number rounded
  const loaded = (text) => {
    const { request } = parseExactly(text);
    [prompt, sent] = [prompts(request), clipped(JSON.stringify(request, null, 2))];
  };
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
      prompt,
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
  const usage = job.result?.usage;
  const share = (tokens, kind) => tokens > 0 && h("span.muted", {}, ` (${count(tokens)} ${kind})`);
  return h(
    "dl.facts",
    {},
    userFact(job),
    fact("Model", job.model ? name(job.model) : "–"),
    job.system_fingerprint && fact("Fingerprint", h("code", {}, name(job.system_fingerprint))),
    job.batch && fact("Batch", h("a", { href: link("batches", { open: job.batch }) }, name(job.batch))),
    fact("Prompt tokens", count(progress.prompt_tokens), share(usage?.prompt_tokens_details?.cached_tokens, "cached")),
    fact(
      "Generated tokens",
      count(written),
      share(usage?.completion_tokens_details?.reasoning_tokens, "reasoning"),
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
  if (request.messages)
    return h("div.prompts", {}, request.tools?.length > 0 && toolList(request.tools), messageList(request.messages));
  const all = texts(request);
  const block = (text) => (typeof text === "string" ? quote(null, text) : quote("token ids", text.join(" ")));
  return h(
    "div.prompts",
    {},
    all.slice(0, MOST_PROMPTS).map(block),
    all.length > MOST_PROMPTS && h("p.muted", {}, `And ${count(all.length - MOST_PROMPTS)} more.`),
  );
}
