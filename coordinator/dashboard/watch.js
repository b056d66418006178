// Following one job to its end, through any break in the connection.

import { get, getText, isTemporary, path, post, records } from "./api.js";
import { pause, persist, poll } from "./poll.js";

export function isOpen(job) {
  return job.status === "submitted" || job.status === "running";
}

/** What it waits for, unless that is only its turn. */
export function waitingFor(job) {
  return job.waiting_for?.startsWith("its turn") ? null : job.waiting_for;
}

export function cancelJob(id) {
  return post(path`jobs/${id}/cancel`);
}

/**
 * Writes its tokens to `output`, and at each change gives the job to `draw`, which fills `element`.
 * Before that, `loaded` gets the job's JSON as text, in which no number has been rounded.
 */
export async function watchJob(id, { output, draw, element, loaded }, signal) {
  const text = await persist(() => getText(path`jobs/${id}`, signal), signal, element);
  loaded?.(text);
  let job = JSON.parse(text);
  draw(job);
  if (!job.result) {
    // Events say nothing of progress, or of what the job waits for.
    const ended = new AbortController();
    const open = AbortSignal.any([signal, ended.signal]);
    const look = async () => {
      const now = await get(path`jobs/${id}`, open);
      if (isOpen(now)) draw(now); // its end is shown only after its last token
    };
    const hurry = poll(look, 1, open, element);
    try {
      for await (const { event, data } of events(path`jobs/${id}/events`, signal)) {
        if (event === "status") hurry();
        if (event === "reset") output.reset();
        if (event === "tokens") output.add(data.choices);
        if (event === "end") job = data;
      }
    } finally {
      ended.abort();
    }
  }
  signal.throwIfAborted();
  output.finish(job.result?.choices ?? []);
  draw(job);
}

/** Server-sent events, up to the one called "end". `EventSource` cannot send the key. */
async function* events(url, signal) {
  const headers = {};
  while (!signal.aborted) {
    try {
      for await (const block of records(url, "\n\n", { headers, signal })) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
        if (fields.event === "reset") delete headers["Last-Event-ID"];
        if (fields.id) headers["Last-Event-ID"] = fields.id;
        if (fields.data) yield { event: fields.event, data: JSON.parse(fields.data) };
        if (fields.event === "end") return;
      }
    } catch (error) {
      if (!isTemporary(error)) throw error;
    }
    await pause();
  }
}
