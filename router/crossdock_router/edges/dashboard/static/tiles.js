// The figures at the top. Each is unknown by itself, since each comes from a read of its own.

import { count, counted, dollars, dollarsOrPart, html, quiet, seconds, sum } from "./draw.js";

// More callers than this giving up would put the true p95 beyond any time that was measured.
const SHARE_BEYOND_P95 = 0.05;

function firstToken({ health, goal }) {
  const { first_token_p95: p95, gave_up: gaveUp, timed_calls: timed } = health;
  const isBad = (goal && p95 > goal) || gaveUp > SHARE_BEYOND_P95 * timed;
  return {
    figure: p95 ? `≈ ${seconds(p95)}` : "–",
    note: [goal ? `goal ${seconds(goal)}` : "no goal set", gaveUp > 0 && `${counted(gaveUp, "caller")} gave up`],
    tone: isBad ? "bad" : goal && p95 && !gaveUp ? "good" : "",
  };
}

function tokens({ flows, since, now, window }) {
  const work = flows.filter((flow) => flow.kind === "work");
  return { figure: count(sum(work, "tokens")), note: [`last ${seconds(Math.min(window, Math.max(1, now - since)))}`] };
}

function errors({ ended: { interactive, batch, lines }, health }) {
  const failed = interactive.failed + batch.failed;
  const calls = failed + interactive.served + batch.served + health.gave_up;
  return {
    figure: count(failed + lines.failed),
    note: [`${count(failed)} of ${counted(calls, "call")}`, `${count(lines.failed)} of ${counted(lines.failed + lines.served, "line")}`],
    tone: failed + lines.failed ? "bad" : "",
  };
}

function tokensKept({ report }) {
  const resumes = report.rows.filter((row) => row.kind === "reread");
  return { figure: count(sum(resumes, "kept_tokens")), note: [`resumes: ${count(sum(resumes, "requests"))}`, "last hour"] };
}

function spend({ report }) {
  const saved = report.savings_usd !== null && `${dollars(report.savings_usd)} saved by routing`;
  return {
    figure: dollarsOrPart(report.total_usd, report.known_usd),
    note: ["last hour", report.total_usd === null ? "a price is missing" : saved],
  };
}

// A tile's name, the field of the state without which it is unknown, and its content.
const TILES = [
  ["First token, p95", "health", firstToken],
  ["Tokens", "flows", tokens],
  ["Errors, bad requests aside", "ended", errors],
  ["Job lines left", "lines_left", (state) => ({ figure: count(state.lines_left), note: ["in all active jobs"] })],
  ["Tokens kept", "report", tokensKept],
  ["Spend", "report", spend],
];

export const tiles = (width, { state }) =>
  TILES.map(([name, field, content]) => {
    const unknown = { figure: "unknown", note: [state.problem ? "without Redis" : "until it has been read"] };
    const { figure, note, tone = "" } = state[field] == null ? unknown : content(state);
    return html(
      "div",
      { class: "card" },
      quiet(name),
      html("div", { class: `figure ${tone}` }, figure),
      quiet(note.filter(Boolean).join(" · ")),
    );
  });
