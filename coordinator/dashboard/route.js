// Where the user is, kept in the address as #view?name=value, so that links and the Back button work.

import { query } from "./api.js";

export function current() {
  const [view, ...rest] = location.hash.slice(1).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}

export function link(view, params = {}) {
  return query(params) ? `#${view}?${query(params)}` : `#${view}`;
}

/** The present place, with some of its params changed. */
export function amended(changes) {
  const { view, params } = current();
  return link(view, { ...params, ...changes });
}

/** Goes there without adding to the history. */
export function amend(changes) {
  location.replace(amended(changes));
}
