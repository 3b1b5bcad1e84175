// A page of jobs.

import { bar, code, dollars, empty, html, pill, prose, quiet, rows, seconds, spread, tags, unknown } from "./draw.js";

const toned = (tone, text) => html("span", { class: tone }, text);
const whole = (value) => value.toLocaleString("en");

function outlook(job, now) {
  if (job.ended && job.status !== "completed") return toned("bad", job.status);
  if (job.ended && !job.failed) return toned("good", "completed");
  if (job.ended) return toned("bad", job.completed ? "completed with failures" : "every line failed");
  if (job.paused || job.status !== "in_progress") return job.paused ? "paused" : job.status;
  const due = `due in ${seconds(Math.max(0, job.deadline_at - now))}`;
  if (job.waiting) return toned("bad", prose(`waiting: ${job.waiting}`));
  const finish = job.estimated_finish_at;
  const words = [job.late && "late", finish && `ends in about ${seconds(Math.max(1, finish - now))}`, due];
  return toned(job.late ? "bad" : "", words.filter(Boolean).join(" · "));
}

function jobRow(job, now) {
  const causes = Object.entries(job.failures).map(([cause, lines]) => `${whole(lines)} ${cause}`);
  const failed = job.failed > 0 && `${whole(job.failed)} failed${causes.length ? `: ${causes.join(", ")}` : ""}`;
  return [
    spread(
      tags(
        code(job.id),
        job.eval && pill(`eval on ${job.pool}`, "batch"),
        job.tenant && pill(job.tenant),
        Object.entries(job.labels).map(([name, value]) => pill(`${name}=${value}`)),
      ),
      quiet([`${whole(job.completed)} of ${whole(job.total)} · `, job.usd > 0 && `${dollars(job.usd)} · `, outlook(job, now)]),
    ),
    bar([job.completed / job.total, job.ended ? "good" : "batch"], [job.failed / job.total, "bad"]),
    [failed, ...job.errors.slice(0, 2)].filter(Boolean).map((text) => html("div", { class: "quiet bad" }, prose(text))),
  ];
}

export function jobs(width, { jobs: page, state }) {
  if (!page?.jobs) return unknown(page);
  if (!page.jobs.length) return empty(page.ended_only ? "No job has ended." : "No jobs yet.");
  return rows(page.jobs, (job) => jobRow(job, state.now), (job) => job.id);
}
