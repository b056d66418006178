// Numbers and times as text. Each gives a dash for a value that is not known.

const LONGEST_TEXT = 20_000; // characters

const known = (write) => (value) => (value == null ? "–" : write(value));
const whole = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });
const twoDigits = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 2 });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });

export const count = known(whole.format);
export const rate = known((value) => (value >= 100 ? whole : threeDigits).format(value));
export const percent = known((share) => `${Math.round(share * 100)}%`);

export const probability = known((logprob) => {
  const share = Math.exp(logprob) * 100;
  return share < 0.01 ? "<0.01%" : `${share.toFixed(share < 1 ? 2 : 1)}%`;
});

export const bytes = known((size) => (size < 1e9 ? `${count(size / 1e6)} MB` : `${rate(size / 1e9)} GB`));

export const duration = known((seconds) => {
  if (seconds < 0.01) return `${twoDigits.format(seconds * 1000)} ms`;
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${rate(seconds)} s`;
  return seconds < 7200 ? `${count(seconds / 60)} min` : `${twoDigits.format(seconds / 3600)} h`;
});

/** Of Unix seconds. The day is left out if it is today. */
export const clock = known((time) => {
  const date = new Date(time * 1000);
  return (date.toDateString() === new Date().toDateString() ? timeOfDay : dayAndTime).format(date);
});

export const layers = known(([first, end]) => (end - first === 1 ? `${first}` : `${first}–${end - 1}`));

export function clipped(text) {
  return text.length > LONGEST_TEXT
    ? `${text.slice(0, LONGEST_TEXT)}… (${count(text.length - LONGEST_TEXT)} more characters)`
    : text;
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}
