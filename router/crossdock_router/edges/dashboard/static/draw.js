// Builds nodes and formats numbers. Text always goes in as text, never as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const quiet = (text) => html("div", { class: "quiet" }, text);
export const empty = (text) => html("p", { class: "empty" }, text);
export const spread = (...parts) => html("div", { class: "spread" }, parts);
export const tags = (...parts) => html("span", { class: "tags" }, parts);
export const pill = (text, tone = "quiet") => html("span", { class: `pill ${tone}` }, text);
export const code = (text) => html("code", {}, text);

// The router's messages put commands and names between backticks, as they are read in a terminal.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? code(part) : part));

export const unknown = (data) => empty(data?.problem ? prose(`Unknown. ${data.problem}`) : "Loading.");

// A row with a key keeps its nodes, and so a selection in it, when others come and go.
export const rows = (items, body, key) =>
  html("ol", { class: "rows" }, items.map((item) => html("li", key ? { "data-key": key(item) } : {}, body(item))));

export function bar(...parts) {
  const piece = ([share, tone]) =>
    html("span", { class: tone, style: { width: `${Math.min(share || 0, 1) * 100}%` } });
  return html("div", { class: "bar" }, parts.map(piece));
}

export const count = (value) =>
  new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format(value);

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function seconds(value) {
  if (value === null || value === undefined) return "–";
  if (value < 1) return `${Math.round(value * 1000)} ms`;
  if (value < 90) return `${Number(value.toFixed(value < 10 ? 1 : 0))} s`;
  if (value < 5400) return `${Math.round(value / 60)} min`;
  return value < 172800 ? `${Math.round(value / 3600)} h` : `${Math.round(value / 86400)} days`;
}

export const ago = (at, now) => `${seconds(Math.max(1, now - at))} ago`;

export const timeOfDay = (at) => new Date(at * 1000).toLocaleTimeString("en", { timeStyle: "short" });

export const dateAndTime = (at) => new Date(at * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });

export function dollars(value) {
  if (value === null || value === undefined) return "unknown";
  const digits = Math.abs(value) >= 0.1 || value === 0 ? 2 : 4;
  const fixed = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `${value < 0 ? "−" : ""}$${Math.abs(value).toLocaleString("en", fixed)}`;
}

// A cost of which some has no price is shown as the part that is known.
export const dollarsOrPart = (whole, known) => (whole === null && known > 0 ? `≥ ${dollars(known)}` : dollars(whole));

export const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
