// Single calls, and the runs of agents.

import {
  ago, code, count, dateAndTime, dollarsOrPart, empty, html, pill, quiet, rows, seconds, spread, tags, unknown,
} from "./draw.js";

const TONES = { ok: "good", queued: "batch", running: "interactive" };
const NONE_IN_LIST = { failed: "No call has failed", rejected: "No request has been rejected" };

function attemptRow(attempt, number) {
  const how = `${attempt.outcome} ${attempt.outcome === "running" ? "for" : "after"} ${seconds(attempt.seconds)}`;
  return [
    quiet(`${number + 1}. ${attempt.pool} ${attempt.endpoint} (${attempt.via}): ${how}`),
    attempt.message && html("div", { class: "quiet bad message" }, attempt.message),
  ];
}

function callRow(call, now) {
  const facts = [call.tenant, call.model, call.lane, `rule ${call.rule || "none"}`, call.run && `run ${call.run}`];
  const hasEnded = !["queued", "running"].includes(call.outcome);
  const times = [
    `waited ${seconds(call.queue_seconds)}`,
    `first token ${seconds(call.first_token_seconds)}`,
    hasEnded ? `took ${seconds(call.seconds)}` : `${seconds(call.seconds)} so far`,
    call.resumes > 0 && `resumes: ${call.resumes}`,
  ];
  const outcome = pill(call.gave_up ? "caller gave up" : call.outcome, TONES[call.outcome] ?? "bad");
  return [
    spread(tags(code(call.request_id), outcome), quiet(ago(call.at, now))),
    quiet(facts.filter(Boolean).join(" · ")),
    quiet(times.filter(Boolean).join(" · ")),
    call.attempts.flatMap(attemptRow),
  ];
}

export function calls(width, { calls: found, state }) {
  if (!found?.calls) return unknown(found);
  if (found.calls.length) return rows(found.calls, (call) => callRow(call, state.now), (call) => `${call.request_id} ${call.at}`);
  if (found.id) return empty("No running or recent call has such an id.");
  return empty(`${NONE_IN_LIST[found.list]} since the record began, on ${dateAndTime(found.began)}.`);
}

export function runs(width, { runs: found, state }) {
  if (!found?.runs) return unknown(found);
  if (!found.runs.length) return empty("No recent call names a run.");
  const runRow = (run) => {
    const cached = Math.round((100 * run.cached_tokens) / (run.prompt_tokens || 1));
    return [
      spread(tags(code(run.run), run.tenant && pill(run.tenant)), quiet(ago(run.at, state.now))),
      quiet(`steps: ${run.steps} · ${count(run.prompt_tokens)} prompt tokens, ${cached}% cached · cost ${dollarsOrPart(run.usd, run.known_usd)}`),
      run.failed > 0 && html("div", { class: "quiet bad" }, `${run.failed} failed`),
    ];
  };
  return rows(found.runs, runRow, (run) => `${run.tenant} ${run.run}`);
}
