"use strict";
// Only one page of rows is ever in the document, so the list is as quick with 100,000 events as with 100.
const PAGE_ROWS = 25;

// A link to a stage opens it.
function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) {
    target.open = true;
    target.querySelector("summary").focus();
  }
}
addEventListener("hashchange", openTarget);
openTarget();

function listEvents(events) {
  const [search, found, earlier, later] = ["search", "found", "earlier", "later"].map((id) => document.getElementById(id));
  const body = document.querySelector("#events tbody");
  let texts;
  let matches = events.map((_, index) => index);
  let first = 0;

  function show() {
    const shown = matches.slice(first, first + PAGE_ROWS);
    body.replaceChildren();
    for (const index of shown) {
      const row = body.insertRow();
      for (const cell of [index, ...events[index]]) {
        row.insertCell().textContent = String(cell).replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, "\ufffd");
      }
    }
    const [from, to, all] = [first + 1, first + shown.length, matches.length].map((number) => number.toLocaleString("en"));
    found.textContent = shown.length ? `${from}–${to} of ${all}` : "No event matches";
    // A disabled button would drop the focus.
    earlier.ariaDisabled = first === 0;
    later.ariaDisabled = first + PAGE_ROWS >= matches.length;
  }

  function turn(pages) {
    const next = first + pages * PAGE_ROWS;
    if (next >= 0 && next < matches.length) first = next;
    show();
  }

  search.addEventListener("input", () => {
    texts ??= events.map((cells, index) => `#${index} ${cells.join(" ")}`.toLowerCase());
    const words = search.value.toLowerCase().split(/\s+/).map((word) => (/^#\d+$/.test(word) ? `${word} ` : word));
    matches = [];
    texts.forEach((text, index) => words.every((word) => text.includes(word)) && matches.push(index));
    first = 0;
    show();
  });
  earlier.addEventListener("click", () => turn(-1));
  later.addEventListener("click", () => turn(1));
  addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
    }
  });
  show();
}

const data = document.getElementById("data");
if (data) listEvents(JSON.parse(data.textContent));
