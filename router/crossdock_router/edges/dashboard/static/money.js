// Spend, budgets, and canaries beside their lanes.

import { bar, count, counted, dollars, empty, html, quiet, rows, seconds, spread, sum, unknown } from "./draw.js";

const strong = (text) => html("strong", {}, text);
const usdOf = (lines) => (lines.some((line) => line.usd === null) ? null : sum(lines, "usd"));

// The rows come from the ledger, not from the policy, so they add up after a pool is removed.
export function costs(width, { spend }) {
  const report = spend?.report;
  if (!report) return unknown(spend);
  if (!report.rows.length) return empty("No work in this period.");
  const [by] = report.by;
  const groups = [...Map.groupBy(report.rows, (line) => line.group[by])];
  const dearest = Math.max(...groups.map(([, lines]) => usdOf(lines) ?? 0));
  const groupRow = ([name, lines]) => {
    const rate = lines.find((line) => line.kind === "work")?.usd_per_million_tokens;
    return [
      spread(strong(name || `no ${by}`), html("span", { class: "amount" }, dollars(usdOf(lines)))),
      bar([usdOf(lines) / dearest, "interactive"]),
      quiet(lines.map((line) => `${line.kind} ${dollars(line.usd)}`).join(" · ")),
      rate > 0 && quiet(`${dollars(rate)} a million tokens`),
    ];
  };
  const start = new Date(report.start * 1000).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  return [
    spread(quiet(`Total since ${start}`), strong(dollars(report.total_usd))),
    report.notes.map(quiet),
    rows(groups, groupRow, ([name]) => `${by} ${name}`),
  ];
}

export function budgets(width, { state }) {
  if (!state.budgets) return unknown(state);
  if (!state.budgets.length) return empty("No tenant has a monthly limit.");
  const budgetRow = ({ tenant, key, used, limit }) => {
    const amount = key === "usd_per_month" ? dollars : (tokens) => `${count(tokens)} tokens`;
    return [
      spread(strong(tenant), quiet(`${amount(used)} of ${amount(limit)}`)),
      bar([used / limit, used < limit ? "good" : "bad"]),
    ];
  };
  return rows(state.budgets.toSorted((a, b) => b.used / b.limit - a.used / a.limit), budgetRow);
}

function side(name, { pools, requests, errors, mean_first_token_seconds, usd_per_million_tokens }) {
  const figures = `${counted(errors, "error")} in ${count(requests)} · first token ${seconds(mean_first_token_seconds)}`;
  const cost = usd_per_million_tokens == null ? "cost unknown" : `${dollars(usd_per_million_tokens)} a million tokens`;
  return quiet(`${name} (${pools.join(", ")}): ${figures} · ${cost}`);
}

export function canaries(width, { state }) {
  if (!state.report) return unknown(state);
  if (!state.report.canaries.length) return empty("No canary has had work.");
  return rows(state.report.canaries, (pair) => [
    strong(`${pair.lane}, ${pair.model}`),
    side("Canary", pair.canary),
    side("The rest", pair.rest),
    quiet(`Errors: ${pair.errors}. First token: ${pair.first_token}. Later tokens: ${pair.output_token}.`),
  ]);
}
