// Asking again and again, for as long as someone is looking.

import { report } from "./connection.js";

const REST = 3; // times as long as the work took, so that a slow answer is asked for less often
const LONGEST_REST = 10_000;

/** Repeats `work` until `signal` aborts. Returns a function that asks for the next round at once. */
export function poll(work, seconds, signal) {
  let wake = () => {};
  let hurried = false;
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  signal.addEventListener("abort", () => report(work, undefined));

  (async () => {
    for (let first = true; !signal.aborted; first = false) {
      const began = performance.now();
      hurried = false;
      if (first || !document.hidden) {
        const error = await work().then(
          () => null,
          (thrown) => thrown,
        );
        if (!signal.aborted) report(work, error);
      }
      const rest = Math.max(seconds * 1000, Math.min(LONGEST_REST, REST * (performance.now() - began)));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
  })();
  return hurry;
}
