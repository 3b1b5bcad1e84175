// Spend, budgets, and canaries beside their lanes.

import { bar, count, counted, dateAndTime, dollars, dollarsOrPart, empty, html, quiet, rows, seconds, spread, sum, unknown } from "./draw.js";

const NOTES_ABOVE = 2;
const strong = (text) => html("strong", {}, text);
const known = (lines) => sum(lines, "known_usd");
const cost = (lines) => dollarsOrPart(lines.some((line) => line.usd === null) ? null : known(lines), known(lines));

// The rows come from the ledger, not from the policy, so they add up after a pool is removed.
export function costs(width, { spend }) {
  const report = spend?.report;
  if (!report) return unknown(spend);
  if (!report.rows.length) return empty("No work in this period.");
  const [by] = report.by;
  const groups = [...Map.groupBy(report.rows, (line) => line.group[by])].sort(([, a], [, b]) => known(b) - known(a));
  const dearest = known(groups[0][1]);
  const groupRow = ([name, lines]) => {
    const rate = lines.find((line) => line.kind === "work")?.usd_per_million_tokens;
    return [
      spread(strong(name || `no ${by.replace(":", " ")}`), html("span", { class: "amount" }, cost(lines))),
      bar([known(lines) / dearest, "interactive"]),
      quiet(lines.map((line) => `${line.kind} ${cost([line])}`).join(" · ")),
      rate > 0 && quiet(`${dollars(rate)} a million tokens`),
    ];
  };
  return [
    spread(quiet(`Total since ${dateAndTime(report.start)}`), strong(dollarsOrPart(report.total_usd, report.known_usd))),
    // There can be a note for every pool, and those must not push the rows out of sight.
    report.notes.slice(0, NOTES_ABOVE).map(quiet),
    rows(groups, groupRow, ([name]) => `${by} ${name}`),
    report.notes.slice(NOTES_ABOVE).map(quiet),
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
  const rate = usd_per_million_tokens == null ? "cost unknown" : `${dollars(usd_per_million_tokens)} a million tokens`;
  return quiet(`${name} (${pools.join(", ")}): ${figures} · ${rate}`);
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
