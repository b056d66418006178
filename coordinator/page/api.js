// Calls to the coordinator. The key travels in a header, and is kept for this tab alone.

const KEY = "towline-api-key";
const PATIENCE = 15_000; // milliseconds, after which a frozen coordinator counts as unreachable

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

export function get(url, signal) {
  return json(url, {}, signal);
}

export function post(url, body = {}) {
  return json(url, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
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
  throw message ? new Refused(response.status, message) : new Unreachable(); // only a proxy answers in another shape
}

export function reach(transfer) {
  return transfer.catch((cause) => Promise.reject(new Unreachable(undefined, { cause })));
}

async function json(url, options, signal) {
  const limits = [AbortSignal.timeout(PATIENCE), signal].filter(Boolean);
  return reach((await request(url, { ...options, signal: AbortSignal.any(limits) })).json());
}
