// Asking again and again, for as long as someone is looking.

import { isTemporary } from "./api.js";
import { dropSource, report } from "./connection.js";

const REST = 3; // times as long as the work took, so that a slow answer is asked for less often
const LONGEST_REST = 10_000;
const RETRY = 1000; // milliseconds

/** Repeats `work`, which fills `element`, until `signal` aborts. Returns a function that asks for a round at once. */
export function poll(work, seconds, signal, element) {
  let wake = () => {};
  let hurried = false;
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  signal.addEventListener("abort", () => dropSource(work));

  (async () => {
    for (let first = true; !signal.aborted; first = false) {
      const began = performance.now();
      hurried = false;
      if (first || !document.hidden) {
        const error = await work().then(
          () => null,
          (thrown) => thrown,
        );
        if (!signal.aborted) report(work, error, element);
      }
      const rest = Math.max(seconds * 1000, Math.min(LONGEST_REST, REST * (performance.now() - began)));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
  })();
  return hurry;
}

/** The result of `work`, which is tried again through an outage. */
export async function persist(work, signal, element) {
  try {
    for (; ; await pause()) {
      signal?.throwIfAborted();
      try {
        const result = await work();
        signal?.throwIfAborted();
        report(work, null, element);
        return result;
      } catch (error) {
        if (signal?.aborted || !isTemporary(error)) throw error;
        report(work, error);
      }
    }
  } finally {
    dropSource(work);
  }
}

export function pause() {
  return new Promise((resolve) => setTimeout(resolve, RETRY));
}
