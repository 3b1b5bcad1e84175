// Single calls, and the runs of agents.

import { ago, code, count, dollars, empty, html, pill, quiet, rows, seconds, spread, tags, unknown } from "./draw.js";

const outcome = (text) => pill(text, text === "ok" ? "good" : "bad");

function callRow(call, now) {
  const facts = [call.tenant, call.model, call.lane, `rule ${call.rule || "none"}`, call.run && `run ${call.run}`];
  const times = `waited ${seconds(call.queue_seconds)} · first token ${seconds(call.first_token_seconds)}`;
  const attempt = (one, number) =>
    quiet(`${number + 1}. ${one.pool} ${one.endpoint} (${one.via}): ${one.outcome} after ${seconds(one.seconds)}`);
  return [
    spread(tags(code(call.request_id), outcome(call.outcome)), quiet(ago(call.at, now))),
    quiet(facts.filter(Boolean).join(" · ")),
    quiet(`${times} · took ${seconds(call.seconds)}${call.resumes ? ` · resumes: ${call.resumes}` : ""}`),
    call.attempts.map(attempt),
  ];
}

export function calls(width, { calls: found, state }) {
  if (!found?.calls) return unknown(found);
  if (!found.calls.length) return empty(found.id ? "No recent call has such an id." : "No recent call has failed.");
  return rows(found.calls, (call) => callRow(call, state.now), (call) => `${call.request_id} ${call.at}`);
}

export function runs(width, { runs: found, state }) {
  if (!found?.runs) return unknown(found);
  if (!found.runs.length) return empty("No recent call names a run.");
  const runRow = (run) => {
    const cached = Math.round((100 * run.cached_tokens) / (run.prompt_tokens || 1));
    return [
      spread(tags(code(run.run), run.tenant && pill(run.tenant)), quiet(ago(run.at, state.now))),
      quiet(`steps: ${run.steps} · ${count(run.prompt_tokens)} prompt tokens, ${cached}% cached · cost ${dollars(run.usd)}`),
      run.failed > 0 && html("div", { class: "quiet bad" }, `${run.failed} failed`),
    ];
  };
  return rows(found.runs, runRow, (run) => `${run.tenant} ${run.run}`);
}
