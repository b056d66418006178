// The requests of a batch that failed, read from its error file. Some never became jobs, so no list of jobs has them.

import { path, records } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { link } from "./route.js";
import { name } from "./widgets.js";

const MOST_SHOWN = 100;
const STOPPED = ["cancelled", "batch_cancelled", "batch_expired"]; // error codes that are not failures

/** A function that gives a batch's first failures as lines of its error file. It reads only when they can differ. */
export function failureReader(signal) {
  let [version, failures] = [null, []];
  return async (batch) => {
    const { id, error_file_id: file } = batch;
    const now = `${file} ${countFailures(batch)}`;
    if (now === version) return failures;
    const url = file ? path`v1/files/${file}/content` : path`v1/batches/${id}/errors`;
    failures = await read(url, Math.min(MOST_SHOWN, countFailures(batch)), signal);
    version = now;
    return failures;
  };
}

/** OpenAI's `failed` includes the requests that were cancelled or that expired. */
export function countFailures(batch) {
  return batch.request_counts.failed - (batch.stopped_requests ?? 0);
}

/** Null if the file has been deleted, or has expired. */
async function read(url, wanted, signal) {
  const found = [];
  if (!wanted) return found;
  try {
    for await (const record of records(url, "\n", { signal })) {
      const line = JSON.parse(record);
      if (!STOPPED.includes(line.error.code) && found.push(line) === wanted) break;
    }
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
  return found;
}

export function jobOf({ response }) {
  return response?.request_id;
}

export function failureList(failures, batch) {
  if (!failures) return h("p.muted", {}, "The batch's error file has been deleted, or has expired.");
  const item = (failure) =>
    h(
      "li",
      { key: failure.id },
      h(
        "div.line",
        {},
        h("b", {}, `Line ${failure.error.line}`),
        failure.custom_id && h("span.muted", {}, name(failure.custom_id)),
        jobOf(failure) && h("a", { href: link("jobs", { open: jobOf(failure) }) }, "Show its job"),
      ),
      h("div.error", {}, failure.error.message),
    );
  return [
    h("ul.failures", {}, failures.map(item)),
    countFailures(batch) > MOST_SHOWN &&
      h("p.muted", {}, `Only the first ${count(MOST_SHOWN)} failures are read. The batch's error file has them all.`),
  ];
}
