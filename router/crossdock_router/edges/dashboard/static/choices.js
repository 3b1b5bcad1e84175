// Keeps the reader's choices in the page's address, so that they survive a reload and can be shared.

import { html } from "./draw.js";

const fields = () => [...document.querySelectorAll("form[data-route] :is(select, input[type=search])")];
const defaultOf = (field) => field.options?.[0].value ?? "";

export function saveChoices() {
  const chosen = fields().filter((field) => field.value !== defaultOf(field));
  const query = new URLSearchParams(chosen.map((field) => [field.name, field.value]));
  history.replaceState(null, "", query.size ? `#${query}` : location.pathname + location.search);
}

export function restoreChoices() {
  const saved = new URLSearchParams(location.hash.slice(1));
  if (saved.get("by")?.startsWith("label:")) offerLabels([saved.get("by").slice("label:".length)]);
  for (const field of fields()) {
    field.value = saved.get(field.name) ?? defaultOf(field);
    if (field.selectedIndex === -1) field.selectedIndex = 0;
  }
}

// An option is never removed, since the reader may have the list open.
export function offerLabels(names) {
  const select = document.querySelector("select[name=by]");
  const offered = new Set([...select.options].map((option) => option.value));
  for (const name of names.filter((name) => !offered.has(`label:${name}`))) {
    select.append(html("option", { value: `label:${name}` }, `By label ${name}`));
  }
}
