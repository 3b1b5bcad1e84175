"""The Admin service."""

from dataclasses import dataclass

from crossdock.v1 import admin_pb2 as pb
from crossdock.v1 import admin_pb2_grpc
from crossdock_router import limits
from crossdock_router.admin.call_search import CallSearch
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.problems.watch import Problems
from crossdock_router.edges.grpc.calls import Context, caller, method, seconds_of
from crossdock_router.errors import invalid
from crossdock_router.policy.editor import Edit, PolicyEditor
from crossdock_router.policy.versions import PolicyVersion
from crossdock_router.store.keys import DAY
from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.traffic import Traffic


def _version_message(record: PolicyVersion, with_text: bool = True) -> pb.PolicyVersion:
    return pb.PolicyVersion(
        version=record.version,
        text=record.text if with_text else "",
        at=record.at,
        author=record.author,
        source=record.source,
        note=record.note,
        changes=record.changes,
        guard_until=record.guard.until if record.guard else None,
    )


def _call_message(record: Completion) -> pb.Call:
    fields = {field.name: getattr(record, field.name) for field in pb.Call.DESCRIPTOR.fields}
    fields["attempts"] = [attempt.summary() for attempt in record.attempts]
    fields["needs"] = sorted(record.needs)
    return pb.Call(**fields)


def _edit(
    source: str,
    request: pb.ApplyPolicyRequest | pb.RollbackPolicyRequest,
    guard: float | None = None,
) -> Edit:
    # The key proves the tenant. The name is only what the client says.
    name, tenant = request.author[: limits.NAME_CHARS], caller().tenant
    author = f"{name} ({tenant})" if name and tenant else name or tenant
    seen = request.if_version if request.HasField("if_version") else None
    note = request.note[: limits.NAME_CHARS]
    return Edit(source, author or "anonymous", note, seen, request.force, guard)


@dataclass(eq=False)
class AdminService(admin_pb2_grpc.AdminServicer):
    """Implements `crossdock.v1.Admin`. Every method but `GetReport` needs an admin key."""

    _operations: Operations
    _editor: PolicyEditor
    _traffic: Traffic
    _search: CallSearch
    _problems: Problems

    @method
    async def ListPools(self, _: pb.ListPoolsRequest, context: Context) -> pb.ListPoolsResponse:
        caller().require_admin()
        return pb.ListPoolsResponse(
            pools=self._operations.pools(), plugin_errors=self._operations.plugin_errors()
        )

    @method
    async def DrainPool(
        self, request: pb.DrainPoolRequest, context: Context
    ) -> pb.ListPoolsResponse:
        caller().require_admin()
        await self._operations.drain(request.pool, request.endpoint, request.drain)
        return pb.ListPoolsResponse(pools=self._operations.pools())

    @method
    async def ListProblems(
        self, _: pb.ListProblemsRequest, context: Context
    ) -> pb.ListProblemsResponse:
        caller().require_admin()
        await self._problems.check()
        return pb.ListProblemsResponse(problems=self._problems.current)

    @method
    async def GetReport(self, request: pb.GetReportRequest, context: Context) -> pb.Report:
        since = seconds_of(request, "since") or DAY
        if request.HasField("hour"):
            caller().require_admin()
            return await self._operations.report_hour(request.hour, request.by)
        if not caller().admin:
            return await self._operations.tenants_report(caller().tenant, since, request.by)
        return await self._operations.report(since, request.by)

    @method
    async def ListCalls(self, request: pb.ListCallsRequest, context: Context) -> None:
        caller().require_admin()
        left = request.limit if request.limit > 0 else None
        prefix, name = request.request_id or request.request_id_prefix, request.list or "all"
        if name not in self._traffic.lists:
            raise invalid(f"list must be one of {', '.join(self._traffic.lists)}.", "list")
        with_running = request.include_running and prefix and name == "all"
        pages = self._search.find(prefix) if with_running else self._traffic.read(name, prefix)
        async for records in pages:
            if request.request_id:
                records = [call for call in records if call.request_id == request.request_id]
            if request.HasField("run"):
                records = [call for call in records if call.run and request.run in ("", call.run)]
            if wanted := records[:left]:
                await context.write(pb.Calls(calls=map(_call_message, wanted)))
            if left is not None and not (left := left - len(wanted)):
                return

    @method
    async def GetPolicy(self, request: pb.GetPolicyRequest, context: Context) -> pb.PolicyVersion:
        caller().require_admin()
        return _version_message(await self._editor.get(request.version))

    @method
    async def ListPolicyVersions(
        self, request: pb.ListPolicyVersionsRequest, context: Context
    ) -> pb.ListPolicyVersionsResponse:
        caller().require_admin()
        history = await self._editor.history(min(request.limit or 20, 1000))
        versions = [_version_message(record, with_text=False) for record in history]
        return pb.ListPolicyVersionsResponse(versions=versions)

    @method
    async def ApplyPolicy(
        self, request: pb.ApplyPolicyRequest, context: Context
    ) -> pb.PolicyVersion:
        caller().require_admin()
        edit = _edit("apply", request, seconds_of(request, "guard"))
        record, is_new = await self._editor.apply(request.text, request.filename or "policy", edit)
        reply = _version_message(record)
        reply.already_live = not is_new
        return reply

    @method
    async def RollbackPolicy(
        self, request: pb.RollbackPolicyRequest, context: Context
    ) -> pb.PolicyVersion:
        caller().require_admin()
        edit = _edit("rollback", request)
        return _version_message(await self._editor.roll_back(request.to_version, edit))
