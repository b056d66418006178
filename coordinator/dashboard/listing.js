// One page of a live list. While the user may be aiming at a row, the rows change but keep their places.

import { attempt, dropAge } from "./connection.js";
import { h, render } from "./dom.js";
import { disableMoved, guardedButton } from "./guard.js";
import { poll } from "./poll.js";
import { amended, current } from "./route.js";

export const PAGE_SIZE = 25;

const contents = new WeakMap(); // the address of the page that each list's element holds
let hovers = matchMedia("(hover: hover)").matches; // whether the pointer in use can be seen before it presses
for (const type of ["pointerdown", "pointermove"])
  addEventListener(type, (event) => (hovers = event.pointerType === "mouse"), true);

/**
 * `source` has the `title` and `columns` of the table, and these functions:
 * `page()` gives `{data, has_more}`, `refresh(item)` gives an item that has left that page as it is now,
 * `cells(item)` draws it, `isOpen(item)` says that it can be cancelled, and `cancel(item)` does so.
 * `empty` is what stands in for no rows, and `caption` goes above them.
 */
export function showListing(element, source, signal) {
  let items = [];
  let hasMore = false;
  let moveOn = true;
  let touched = false; // since the list last moved on
  const place = amended({ open: null });
  element.ariaBusy = "true";
  element.addEventListener("pointerdown", (event) => (touched ||= !!event.target.closest("tbody")), { signal });

  // The banner, or filters that wrap, move the whole list.
  const layout = new ResizeObserver(() => disableMoved(element));
  layout.observe(document.body);
  signal.addEventListener("abort", () => layout.disconnect());

  const hurry = poll(
    async () => {
      const page = await source.page().catch(dropOtherPage);
      const fresh = new Map(page.data.map((item) => [item.id, item]));
      const held = !moveOn && items.length > 0 && isAimedAt();
      moveOn = false; // before the next wait, in which it may be asked for again
      const refreshed = (item) => fresh.get(item.id) ?? (source.isOpen(item) ? refresh(item) : item);
      items = held ? (await Promise.all(items.map(refreshed))).filter(Boolean) : page.data;
      if (signal.aborted) return;
      touched &&= held;
      hasMore = page.has_more || (held && hasMore); // without its pager, a list that is scrolled to its end would move
      draw(held, held && page.data.map(idOf).join() !== items.map(idOf).join());
    },
    1,
    signal,
    element,
  );

  /** The rows of other filters stay while these load, but must not pass for the answer if that fails. */
  function dropOtherPage(error) {
    if (!signal.aborted && contents.get(element) !== place) {
      render(element);
      dropAge(element);
    }
    throw error;
  }

  /** Null for an item that has been deleted. */
  function refresh(item) {
    return source.refresh(item).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  }

  /** A finger gives no sign before it lands, so without a mouse any row that can be cancelled may be its target. */
  function isAimedAt() {
    const [rows, selection] = [element.querySelector("tbody"), getSelection()];
    return (
      document.getElementById("drawer").open || // or its row, to which the focus returns, could be gone
      rows.querySelector(":focus-visible") ||
      (hovers ? rows.matches(":hover") : touched || items.some(source.isOpen)) ||
      (!selection.isCollapsed && selection.containsNode(rows, true))
    );
  }

  function catchUp() {
    moveOn = true;
    hurry();
  }

  function row(item, height) {
    const cancel = ({ currentTarget }) => {
      currentTarget.closest("tr").querySelector("a").focus({ preventScroll: true }); // the button is about to go
      attempt(() => source.cancel(item)).then(hurry);
    };
    return h(
      "tr",
      { key: item.id, "data-id": item.id, "--least-height": height && `${height}px` },
      source.cells(item),
      h("td.action", {}, source.isOpen(item) && guardedButton("Cancel", cancel, { "aria-label": `Cancel ${item.id}` })),
    );
  }

  function draw(held, behind) {
    const before = [...element.querySelectorAll("tbody tr")];
    // A held row keeps its height when it loses a line or its button, or else the next row would move up.
    const heights = new Map(held ? before.map((it) => [it.dataset.id, it.getBoundingClientRect().height]) : []);
    const rows = items.map((item) => row(item, heights.get(item.id)));
    const head = source.columns.map(([label, style]) => h(`th.${style}`, { scope: "col" }, label));
    const corner = h("th.action", { scope: "col", "aria-label": "Actions" });
    const newest = current().params.after && amended({ after: null, open: null });
    const older = hasMore && items.length > 0 && amended({ after: items.at(-1).id, open: null });
    render(
      element,
      source.caption,
      h(
        "div.panel",
        {},
        behind && h("button.behind", { type: "button", onclick: catchUp }, "Show the latest"),
        items.length
          ? h(
              "table",
              { "aria-label": source.title },
              h("thead", {}, h("tr", {}, head, corner)),
              h("tbody", {}, rows),
            )
          : h("p.empty", {}, source.empty),
      ),
      (newest || older) && h("div.pager", {}, turn(newest, "Newest"), turn(older, "Older")),
    );
    element.ariaBusy = null;
    contents.set(element, place);
    disableMoved(element, { exceptNew: before.length === 0 });
  }
}

function turn(href, label) {
  return h("a", { href, onclick: () => void (href && scrollTo(0, 0)) }, label);
}

function idOf(item) {
  return item.id;
}
