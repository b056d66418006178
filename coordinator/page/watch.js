// Following one job to its end, through any break in the connection.

import { get, path, post, reach, request, Unreachable } from "./api.js";
import { poll } from "./poll.js";

const RETRY = 1000; // milliseconds

export function isOpen(job) {
  return job.status === "submitted" || job.status === "running";
}

/** What it waits for, unless that is only its turn. */
export function obstacle(job) {
  return job.waiting_for?.startsWith("its turn") ? null : job.waiting_for;
}

export function cancelJob(id) {
  return post(path`jobs/${id}/cancel`);
}

/** Writes its tokens to `output`, and gives the job to `draw` at each change. */
export async function watchJob(id, output, draw, signal) {
  let job = await get(path`jobs/${id}`, signal);
  draw(job);
  if (!job.result) {
    // Events say nothing of progress, or of what the job waits for.
    const ended = new AbortController();
    const open = AbortSignal.any([signal, ended.signal]);
    const look = async () => {
      const now = await get(path`jobs/${id}`, open);
      if (isOpen(now)) draw(now); // its end is shown only after its last token
    };
    const hurry = poll(look, 1, open);
    try {
      for await (const { event, data } of events(path`jobs/${id}/events`, signal)) {
        if (event === "status") hurry();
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
      for await (const block of blocks(await request(url, { headers, signal }))) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
        if (fields.id) headers["Last-Event-ID"] = fields.id;
        if (fields.data) yield { event: fields.event, data: JSON.parse(fields.data) };
        if (fields.event === "end") return;
      }
    } catch (error) {
      if (!(error instanceof Unreachable || error.status === 503)) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY));
  }
}

async function* blocks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reach(reader.read())).done;) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    yield* whole;
  }
}
