// One page of a live list. While the user points at it or is in it, its rows change but keep their places.

import { attempt } from "./connection.js";
import { h, render } from "./dom.js";
import { poll } from "./poll.js";
import { amended, current } from "./route.js";

export const PAGE_SIZE = 25;

/**
 * `source` has the `title` and `columns` of the table, and these functions:
 * `page()` gives `{data, has_more}`, `refresh(item)` gives an item that has left that page as it is now,
 * `cells(item)` draws it, `isOpen(item)` says that it can be cancelled, and `cancel(item)` does so.
 * `empty` is what stands in for no rows, and `caption` goes above them.
 */
export function showListing(element, source, signal) {
  let items = [];
  let moveOn = true;
  element.ariaBusy = "true";

  const hurry = poll(
    async () => {
      const page = await source.page();
      const fresh = new Map(page.data.map((item) => [item.id, item]));
      const held = !moveOn && items.length > 0 && inUse(element.querySelector("tbody"));
      moveOn = false; // before the next wait, in which it may be asked for again
      const refreshed = (item) => fresh.get(item.id) ?? (source.isOpen(item) ? source.refresh(item) : item);
      items = held ? await Promise.all(items.map(refreshed)) : page.data;
      if (signal.aborted) return;
      element.ariaBusy = null;
      draw(page.has_more, held && page.data.map(idOf).join() !== items.map(idOf).join());
    },
    1,
    signal,
  );

  function catchUp() {
    moveOn = true;
    hurry();
  }

  function row(item) {
    const onclick = ({ currentTarget }) => {
      currentTarget.closest("tr").querySelector("a").focus({ preventScroll: true }); // the button is about to go
      attempt(() => source.cancel(item)).then(hurry);
    };
    const cancel = h("button", { type: "button", "aria-label": `Cancel ${item.id}`, onclick }, "Cancel");
    return h(
      "tr",
      { key: item.id, "data-id": item.id },
      source.cells(item),
      h("td.action", {}, source.isOpen(item) && cancel),
    );
  }

  function draw(hasMore, behind) {
    const head = source.columns.map(([label, style]) => h(`th.${style}`, { scope: "col" }, label));
    const corner = h("th.action", { scope: "col", "aria-label": "Actions" });
    const newest = current().params.after && amended({ after: null, open: null });
    const older = hasMore && amended({ after: items.at(-1).id, open: null });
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
              h("tbody", {}, items.map(row)),
            )
          : h("p.empty", {}, source.empty),
      ),
      (newest || older) && h("div.pager", {}, turn(newest, "Newest"), turn(older, "Older")),
    );
  }
}

function turn(href, label) {
  return h("a", { href, onclick: () => void (href && scrollTo(0, 0)) }, label);
}

function idOf(item) {
  return item.id;
}

function inUse(rows) {
  const selection = getSelection();
  return (
    document.getElementById("drawer").open || // or its row, to which the focus returns, could be gone
    rows.querySelector(":focus-visible") ||
    (matchMedia("(hover: hover)").matches && rows.matches(":hover")) ||
    (!selection.isCollapsed && selection.containsNode(rows, true))
  );
}
