// Every pool, with why any of its endpoints is ejected.

import { bar, html, pill, prose, quiet, rows, seconds, spread, tags } from "./draw.js";

export const inTrouble = (pool) => pool.overdue > 0 || pool.endpoints.some((endpoint) => endpoint.problem);
export const troubleFirst = (pools) => pools.toSorted((a, b) => inTrouble(b) - inTrouble(a));

export function health(pool) {
  const healthy = pool.endpoints.filter((endpoint) => endpoint.healthy).length;
  const words = [pool.draining ? "draining" : `${healthy}/${pool.endpoints.length} up`];
  if (pool.starting) words.push(`${pool.starting} starting`);
  if (pool.overdue) words.push(`${pool.overdue} overdue`);
  return html("div", { class: pool.draining || inTrouble(pool) ? "quiet bad" : "quiet" }, words.join(" · "));
}

// More can run than there are slots: work stays on an endpoint that goes out, and replicas report apart.
export function slots({ running, capacity }, state) {
  if (!state.waiting) return quiet(`${capacity} slots; their use is unknown`);
  return [
    bar([running / capacity, "good"]),
    quiet(running > capacity ? `about ${running} running` : `${running} of ${capacity} slots`),
  ];
}

function device(pool) {
  const reported = [...new Set(pool.endpoints.map((endpoint) => endpoint.device).filter(Boolean))];
  return `on ${reported.join(", ") || `${pool.accelerator} ${pool.chip}`}`;
}

const poolRow = (pool, state) => [
  spread(tags(html("strong", {}, pool.name), quiet(device(pool)), pool.roles.map((role) => pill(role))), health(pool)),
  slots(pool, state),
  pool.starting > 0 && pool.start_seconds !== null && quiet(`A start takes about ${seconds(pool.start_seconds)}.`),
  pool.endpoints
    .filter((endpoint) => endpoint.problem)
    .map(({ url, problem }) => html("div", { class: "quiet bad" }, prose(`${url}: ${problem}`))),
];

export const pools = (width, { state }) =>
  rows(troubleFirst(state.pools), (pool) => poolRow(pool, state), (pool) => pool.name);
