"""A job as callers see it: OpenAI's Batch object, and the gRPC message."""

from typing import Any

import msgspec

from crossdock.v1 import inference_pb2, jobs_pb2
from crossdock_policies.deadlines.demand import Forecast
from crossdock_policies.policy.durations import format_duration
from crossdock_router.jobs.storage.costs import costs_of, named
from crossdock_router.jobs.storage.records import Job


def _file(file_id: str | None) -> str | None:
    return f"file-{file_id}" if file_id else None


def _why_waiting(job: Job, forecast: Forecast) -> str | None:
    if job.is_at_max_usd:
        return f"it has reached its max_usd of ${job.max_usd:,.10g}; an update can raise that"
    return forecast.waiting


def _ours(job: Job, forecast: Forecast) -> dict[str, Any]:
    plan = job.plan
    sample = plan and plan.sample
    running = job.status == "in_progress"
    return {
        "tenant": job.submission.tenant,
        "eval": plan.eval if plan else job.submission.eval,
        "pool": plan.pool if plan else job.submission.pool,
        "models": list(dict.fromkeys(part.model for part in plan.parts)) if plan else [],
        "paused": job.paused,
        "waiting": None if job.end else _why_waiting(job, forecast),
        "revision": job.submission.revision,
        "max_usd": job.max_usd,
        "reused_lines": (sample or plan).reused_lines if plan else 0,
        "why_late": (running and forecast.why_late) or None,
        "estimated_finish_at": forecast.finish_at if running else None,
        "plan": msgspec.to_builtins(list(forecast.plan)) if running else [],
        "warnings": plan.warnings if plan else [],
        "lines_by_pool": named(job.totals, "pool"),
        "estimated_prompt_tokens": plan.prompt_tokens if plan else 0,
        **costs_of(job),
        **({"sampled_from": sample.of_lines, "slots": sample.slots} if sample else {}),
    }


def batch_object(job: Job, forecast: Forecast) -> dict[str, Any]:
    submission, plan, end = job.submission, job.plan, job.end
    ours = _ours(job, forecast)
    if plan and (sample := plan.sample):
        ours["whole_file"] = {
            "estimated_prompt_tokens": sample.prompt_tokens,
            "max_tokens": sample.max_tokens,
            "priced_by_time": sample.priced_by_time,
        }
    times = {
        "in_progress_at": plan.at if plan else None,
        "expires_at": job.deadline_at,
        "cancelling_at": job.stop.at if job.stop and job.stop.status == "cancelled" else None,
        "finalizing_at": end.at if end and end.status == "completed" else None,
    } | {
        f"{status}_at": end.at if end and end.status == status else None
        for status in ("completed", "failed", "expired", "cancelled")
    }
    problems = [
        {"code": problem.code, "message": problem.message, "line": problem.line, "param": None}
        for problem in (end.problems if end else ())
    ]
    prompt, completion = (job.totals.get(f"{kind}_tokens", 0) for kind in ("prompt", "completion"))
    earlier = {"retry_of": submission.retry_of, "reuse_of": submission.reuse_of}
    hours, rest = divmod(submission.window, 3600)
    return {
        "id": job.public_id,
        "object": "batch",
        "endpoint": submission.endpoint,
        "model": ours["models"][0] if len(ours["models"]) == 1 else None,
        "status": job.status,
        "errors": {"object": "list", "data": problems} if problems else None,
        "input_file_id": _file(submission.input_file_id),
        "output_file_id": _file(end.output_file_id) if end else None,
        "error_file_id": _file(end.error_file_id) if end else None,
        "completion_window": format_duration(submission.window) if rest else f"{hours:.0f}h",
        "created_at": int(submission.created_at),
        **{name: None if time is None else int(time) for name, time in times.items()},
        "request_counts": {"total": job.total, "completed": job.completed, "failed": job.failed},
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": job.totals.get("cached_tokens", 0)},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": job.totals.get("reasoning_tokens", 0)},
            "total_tokens": prompt + completion,
        },
        "metadata": submission.labels or None,
        "crossdock": ours
        | {name: job_id and f"batch_{job_id}" for name, job_id in earlier.items()},
    }


def job_message(job: Job, forecast: Forecast) -> jobs_pb2.Job:
    return jobs_pb2.Job(
        id=job.public_id,
        status=job.status,
        ended=job.end is not None,
        total=job.total,
        completed=job.completed,
        failed=job.failed,
        usage=inference_pb2.Usage(
            prompt_tokens=job.totals.get("prompt_tokens", 0),
            completion_tokens=job.totals.get("completion_tokens", 0),
            cached_tokens=job.totals.get("cached_tokens", 0),
            reasoning_tokens=job.totals.get("reasoning_tokens", 0),
        ),
        created_at=job.submission.created_at,
        deadline_at=job.deadline_at,
        labels=job.submission.labels,
        errors=[str(problem) for problem in (job.end.problems if job.end else ())],
        batch_json=msgspec.json.encode(batch_object(job, forecast)).decode(),
        **_ours(job, forecast),
    )
