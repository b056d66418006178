// Buttons that destroy something, guarded against a press that was aimed at whatever stood there a moment ago.

import { h } from "./dom.js";

const REACTION = 1000; // milliseconds for which a button that has moved is disabled
const REPEAT = 2000; // milliseconds in which a second press on one spot is taken for a repeat of the first
const FINGER = 10; // pixels by which two taps on one spot can differ

const places = new WeakMap(); // of each button: its `top` and `left` on the page, and the `timer` that enables it
let previous = null; // the last click that was not a repeat

addEventListener("click", (event) => (previous = event.detail > 0 && !event.defaultPrevented ? event : previous));
for (const scrolling of ["wheel", "pointercancel"]) addEventListener(scrolling, () => (previous = null), true);

export function guardedButton(label, action, props = {}) {
  const onclick = (event) => {
    if (event.currentTarget.ariaDisabled === "true" || isRepeat(event)) event.preventDefault();
    else action(event);
  };
  return h("button.guarded", { ...props, type: "button", onclick }, label);
}

/** Disables, for a moment, the buttons in `element` that have moved since the last call. New ones count as moved. */
export function disableMoved(element, { exceptNew = false } = {}) {
  if (!element.checkVisibility()) return;
  for (const button of element.querySelectorAll(".guarded")) {
    const box = button.getBoundingClientRect();
    const [before, now] = [places.get(button), { top: box.top + scrollY, left: box.left + scrollX }];
    if (before && Math.hypot(now.top - before.top, now.left - before.left) < box.height / 4) continue;
    places.set(button, now);
    if (!before && exceptNew) continue;
    clearTimeout(before?.timer);
    button.ariaDisabled = "true";
    now.timer = setTimeout(() => (button.ariaDisabled = null), REACTION);
  }
}

/** Whether the last press hit something else on this spot, such as the Close of a drawer that covered the button. */
function isRepeat({ currentTarget: button, detail, timeStamp }) {
  if (detail === 0 || !previous || previous.target === button || timeStamp - previous.timeStamp > REPEAT) return false;
  const { left, right, top, bottom } = button.getBoundingClientRect();
  const { clientX: x, clientY: y } = previous;
  const margin = previous.pointerType === "touch" ? FINGER : 0;
  return x >= left - margin && x <= right + margin && y >= top - margin && y <= bottom + margin;
}
