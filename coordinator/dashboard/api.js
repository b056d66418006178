// Calls to the coordinator. The key travels in a header, and is kept for this tab alone.

const KEY = "towline-api-key";
const TIMEOUT = 15_000; // milliseconds, after which a frozen coordinator counts as unreachable
const SILENCE = 45_000; // the same for a stream, on which the coordinator sends something at least every 15 s

export class Unreachable extends Error {
  message = "The coordinator cannot be reached.";
}

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

/** A tag for paths, whose values stay inside their own segment. Paths are relative, for a proxy may add a prefix. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export function query(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
}

/** Whether the same call may succeed later. After a 401 the page asks for a key. */
export function isTemporary(error) {
  return error instanceof Unreachable || [401, 408, 429].includes(error.status) || error.status >= 500;
}

/** The JSON number that `source` spells, in a form that `JSON.stringify` writes back without rounding it. */
export function exactNumber(source) {
  if (String(Number(source)) === source) return Number(source);
  if (!JSON.rawJSON) throw new Error(`This browser cannot send ${source} without rounding it.`);
  return JSON.rawJSON(source);
}

/** For JSON that is to be written out again. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context?.source ? exactNumber(context.source) : value,
  );
}

export function get(url, signal) {
  return call(url, "json", { signal });
}

export function getText(url, signal) {
  return call(url, "text", { signal });
}

export function post(url, body = {}, headers = {}) {
  const options = { body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  return call(url, "json", { method: "POST", ...options });
}

export function remove(url) {
  return call(url, "json", { method: "DELETE" });
}

/** The parts of a streamed response, each of which ends with `separator`. */
export async function* records(url, separator, { headers, signal }) {
  const done = new AbortController();
  const inTime = (transfer) => {
    const timer = setTimeout(() => done.abort(), SILENCE);
    return transfer.finally(() => clearTimeout(timer));
  };
  try {
    const response = await inTime(request(url, { headers, signal: AbortSignal.any([signal, done.signal]) }));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part; !(part = await inTime(reach(reader.read()))).done;) {
      const whole = (rest + part.value).split(separator);
      rest = whole.pop();
      yield* whole;
    }
  } finally {
    done.abort();
  }
}

/** A successful response whose body is yet to be read. */
export async function request(url, { headers, ...options } = {}) {
  const authorization = key.get() && { Authorization: `Bearer ${key.get()}` };
  const response = await reach(
    fetch(url, { ...options, cache: "no-store", headers: { ...headers, ...authorization } }),
  );
  if (response.ok) return response;
  const message = await response.json().then(
    (body) => body.error?.message,
    () => null,
  );
  if (message) throw new Refused(response.status, message);
  // Only a proxy answers in another shape.
  if (response.status !== 413) throw new Unreachable();
  throw new Refused(413, "A proxy refused a request of this size. Raise its limit (client_max_body_size in nginx).");
}

export function reach(transfer) {
  return transfer.catch((cause) => Promise.reject(new Unreachable(undefined, { cause })));
}

async function call(url, format, { signal, ...options }) {
  const limits = [AbortSignal.timeout(TIMEOUT), signal].filter(Boolean);
  return reach((await request(url, { ...options, signal: AbortSignal.any(limits) }))[format]());
}
