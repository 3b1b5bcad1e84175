"""What a policy file may say. `load.py` reads one and checks the names that refer to each other."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from crossdock_backends.dialects import EngineName, features_of
from crossdock_policies.policy.conditions import Condition
from crossdock_policies.policy.values import (
    BodyField,
    Count,
    Dollars,
    Duration,
    DurationOrOff,
    Feature,
    FeatureChange,
    HeaderName,
    HeaderValue,
    JsonValue,
    LowerCase,
    ModelNames,
    Name,
    Number,
    ObjectName,
    OneOrMany,
    PositiveCount,
    PositiveNumber,
    RuleName,
    Sha256,
    Share,
    Text,
    Url,
    VariableName,
    WebhookUrl,
    Word,
)

Lane = Literal["interactive", "batch"]
Billing = Literal["reserved", "on_demand", "spot"]
PoolNames = Annotated[list[str], OneOrMany]
SomePools = Annotated[list[str], Field(min_length=1), OneOrMany]


class Section(BaseModel):
    """The base of every mapping in a policy file. Unknown keys are errors."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, use_attribute_docstrings=True
    )


class TokenPrice(Section):
    """Dollars per million tokens."""

    input: Dollars
    cached_input: Dollars | None = None
    """The price of the prompt tokens that the engine reports as cached. The default is `input`."""
    output: Dollars


class Profile(Section):
    """How fast one endpoint is. Only the simulator reads it."""

    prefill_tokens_per_second: PositiveNumber
    """The speed of prefill."""
    step_ms: PositiveNumber
    """The fixed time of one engine step."""
    sequence_ms: Number = 0.0
    """What each decoding sequence adds to a step."""
    context_ms: Number = 0.0
    """What each 1,000 tokens of context in the batch add to a step."""
    prefill_chunk: PositiveCount = 2048
    """The most prompt tokens in one step."""
    cache_tokens: PositiveCount = 400_000
    """The size of the KV cache, which also holds reusable prefixes."""
    min_speed: Annotated[PositiveNumber, Field(le=1)] = 0.9
    """The min real speed, as a multiple of this profile's. The default suits a fitted profile."""
    max_speed: Annotated[PositiveNumber, Field(ge=1)] = 1.1
    """The max real speed, as a multiple of this profile's."""


class Scale(Section):
    """The Deployment whose replicas the router sets."""

    deployment: ObjectName
    """Its name, in the namespace of the pool's Service."""
    min: Count = 0
    max: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, which is more than the max of {self.max}")
        return self


class Pool(Section):
    """Endpoints of one kind of hardware at one price."""

    accelerator: Annotated[Word, LowerCase]
    """gpu, tpu, cpu or any other word."""
    endpoints: Annotated[list[Url], OneOrMany]
    """Base URLs. dns+http://HOST:PORT stands for every address of a name, and
    k8s+http://SERVICE.NAMESPACE:PORT for every pod of a Service."""
    chip: Text | None = None
    """For reports, and to pick the simulator's profile."""
    engine: Annotated[EngineName, LowerCase] = "openai"
    """The dialect that the endpoints speak."""
    max_concurrency: Annotated[PositiveCount, Field(le=1_000_000)] = 64
    """Calls and lines at once on each endpoint, across all replicas."""
    cache_tokens: PositiveCount | None = None
    """The size of an endpoint's KV cache, where its metrics do not say or say more."""
    context: PositiveCount | None = None
    """The most tokens of a prompt and its answer, in place of the engine's max_model_len."""
    models: ModelNames | None = None
    """The models served, in place of what the endpoints list. A map gives the engine's names."""
    revision: Annotated[Text, Field(max_length=200)] | None = None
    """Names the weights. An answer resumes only among pools that state the same revision."""
    start_time: Duration | None = None
    """From asking for an endpoint to its first token. Without it, that time is measured."""
    scale: Scale | None = None
    """Makes the router set the replicas of the pool's Deployment."""
    quota: Name | None = None
    """The entry of `quotas` whose endpoints this pool shares with others."""
    features: Annotated[list[FeatureChange], OneOrMany] = []
    """Added to the dialect's features; -name removes one."""
    key_env: VariableName | None = None
    """The variable that holds the engine's API key."""
    ca_file: Text | None = None
    """Certificates to trust for https endpoints."""
    priority: Annotated[Literal["auto", "off", "low_first", "high_first"], LowerCase] = "auto"
    """How to pass priority to the engine; auto follows the dialect."""
    timeout: Duration = 600.0
    """The longest silence from an engine."""
    load_balanced: bool = False
    """Each address is a gateway or a Service, with several engines behind it."""
    forward_headers: Annotated[list[HeaderName], OneOrMany] = []
    """The callers' headers that are passed on."""
    headers: dict[Lane, dict[HeaderName, HeaderValue]] = {}
    """Headers to add to each lane's requests. They replace the caller's."""
    body: dict[Lane, dict[BodyField, JsonValue]] = {}
    """Fields to set in each lane's requests. They replace the caller's, and null removes one."""
    usd_per_endpoint_hour: Dollars | None = None
    """The price of one endpoint for one hour."""
    usd_per_million_tokens: TokenPrice | None = None
    """The price of a pool that bills by the token."""
    billing: Annotated[Billing, LowerCase] = "reserved"
    """on_demand and spot endpoints are paid for only while they are up. Spot ones may vanish."""
    profile: Profile | None = None
    """Speed figures for the simulator, in place of the chip's."""

    @field_validator("priority", mode="before")
    @classmethod
    def _false_is_off(cls, value: object) -> object:
        # A YAML 1.1 tool that rewrites the file, such as Helm, turns a bare `off` into `false`.
        return "off" if value in (False, "false") else value

    @model_validator(mode="after")
    def _one_price(self) -> Self:
        if self.usd_per_endpoint_hour is not None and self.usd_per_million_tokens is not None:
            raise ValueError("give usd_per_endpoint_hour or usd_per_million_tokens, not both")
        return self

    @model_validator(mode="after")
    def _scales_one_service(self) -> Self:
        if self.scale and [url.startswith("k8s+") for url in self.endpoints] != [True]:
            raise ValueError("with `scale`, `endpoints` is one k8s+http://SERVICE.NAMESPACE:PORT")
        return self

    @property
    def is_spot(self) -> bool:
        return self.billing == "spot"

    @property
    def min_endpoints(self) -> int:
        return self.scale.min if self.scale else 0

    def price(
        self, seconds: float, prompt: float, completion: float, cached: float = 0
    ) -> float | None:
        """Returns the dollars for work that held a slot for `seconds`, or None with no price.

        `cached` is the part of the prompt's tokens that the engine had cached.
        """
        if self.usd_per_endpoint_hour is not None:
            return self.usd_per_endpoint_hour / 3600 * seconds / self.max_concurrency
        if (rate := self.usd_per_million_tokens) is not None:
            discount = 0.0 if rate.cached_input is None else rate.input - rate.cached_input
            return (prompt * rate.input - cached * discount + completion * rate.output) / 1e6
        return None

    def features_with(self, engine: str) -> frozenset[str]:
        features = features_of(engine, self.accelerator, self.features)
        # The engine that reports its weights need not be the one that gets the next request.
        return features - {"resume"} if self.load_balanced and not self.revision else features

    @property
    def metered(self) -> bool:
        """Whether more work costs more money."""
        price = self.usd_per_million_tokens
        if price is not None:
            return price.input > 0 or price.output > 0
        return self.billing != "reserved"


class Rule(Section):
    """Classifies the requests that match a condition."""

    name: RuleName
    """Reported with every call that the rule decides."""
    when: Text
    """A CEL condition."""
    lane: Annotated[Lane, LowerCase] | None = None
    """Without it, the rule only adds its other keys, and later rules are still tried."""
    eval: bool = False
    """Marks the work as an eval, which stays on one pool."""
    needs: Annotated[list[Feature], OneOrMany] = []
    """Features that the pool must have."""
    pools: SomePools | None = None
    """Narrows where the work may run."""
    ttft_p95: Duration | None = None
    """Replaces the interactive lane's goal for the time to the first token."""
    tpot_p95: Duration | None = None
    """Replaces the interactive lane's goal for the time per output token."""

    @field_validator("when")
    @classmethod
    def _compiles(cls, text: str) -> str:
        Condition(text)
        return text

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not any((self.lane, self.eval, self.needs, self.pools, self.ttft_p95, self.tpot_p95)):
            raise ValueError(
                "the rule does nothing; give it `lane`, `eval` or `needs`, or `pools` or a goal"
            )
        return self


class Canary(Section):
    """Tries another pool on a share of a lane's work."""

    pool: str
    share: Share
    """The share of the lane's work that goes to the pool, such as 5%."""


class InteractiveLane(Section):
    """Calls that someone is waiting for."""

    pools: PoolNames
    """The lane's own pools."""
    canary: Canary | None = None
    spill: PoolNames = []
    """Pools to use when the lane's own would miss ttft_p95."""
    ttft_p95: Duration | None = None
    """The goal for the time to the first token."""
    tpot_p95: Duration | None = None
    """The goal for the time per output token. Backfill shrinks to hold it."""
    max_queue: Count = 1000
    """The most callers waiting on one replica."""
    max_wait: Duration = 60.0
    """The longest wait for a slot."""


class BatchLane(Section):
    """Jobs, and callers who can wait."""

    pools: PoolNames
    """The lane's own pools."""
    canary: Canary | None = None
    backfill: PoolNames = []
    """Pools whose idle slots the lane may borrow."""
    deadline: Duration = 86_400.0
    """The deadline of a job that states none."""
    max_queue: Count = 10_000
    """The most callers waiting, on all replicas together."""
    max_wait: Duration = 240.0
    """The longest wait of a caller who states no deadline."""
    max_attempts: PositiveCount = 3
    """Tries for a line that an engine fails. Preemptions do not count."""
    max_preemptions: PositiveCount = 3
    """After this many preemptions that restart a line, it goes where it is not preempted."""


class Lanes(Section):
    """Where each lane runs. A lane that is left out shares the other's pools."""

    interactive: InteractiveLane
    batch: BatchLane

    @model_validator(mode="before")
    @classmethod
    def _share_pools(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) == 1:
            ((name, lane),) = value.items()
            if name in cls.model_fields and isinstance(lane, dict) and "pools" in lane:
                return {other: {"pools": lane["pools"]} for other in cls.model_fields} | value
        return value

    def pools_of(self, lane: Lane) -> tuple[list[str], list[str]]:
        """A lane's own pools, and the others that it may spill or backfill to."""
        if lane == "interactive":
            own, others = self.interactive.pools, self.interactive.spill
        else:
            own, others = self.batch.pools, self.batch.backfill
        return own, [name for name in others if name not in own]

    def canary_of(self, lane: Lane) -> Canary | None:
        return self.interactive.canary if lane == "interactive" else self.batch.canary

    def used_pools(self, lane: Lane | None = None) -> list[str]:
        """Every pool that `lane`, or else either lane, may use for any of its work."""
        lanes: tuple[Lane, ...] = (lane,) if lane else ("interactive", "batch")
        names = (name for each in lanes for tier in self.pools_of(each) for name in tier)
        return list(dict.fromkeys(names))


class Key(Section):
    """Where to find one API key."""

    key_env: VariableName | None = None
    """The variable that holds the key."""
    key_file: Text | None = None
    """The file that holds the key."""
    key_sha256: Sha256 | None = None
    """The key's SHA-256, in hex."""

    @property
    def sources(self) -> int:
        return 3 - [self.key_env, self.key_file, self.key_sha256].count(None)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.sources != 1:
            several = ", or a list of `keys`" * ("keys" in type(self).model_fields)
            raise ValueError(f"give exactly one of key_env, key_file and key_sha256{several}")
        return self


class Webhook(Section):
    """Where a tenant is told that a job or a background response has ended."""

    url: WebhookUrl
    secret_env: VariableName
    """The variable that holds the secret with which events are signed."""


class Tenant(Key):
    """A team with its own key, or several."""

    keys: list[Key] = []
    """Several keys, in place of one. All of them work, so they can be rotated one at a time."""
    weight: PositiveNumber = 1.0
    """The tenant's share of a busy lane, relative to the others."""
    urgent_weight: PositiveNumber | None = None
    """A higher weight for the lines of its jobs whose deadlines are at risk."""
    lane: Annotated[Lane, LowerCase] | None = None
    """batch keeps the tenant's calls in the batch lane, whatever they hint."""
    pools: SomePools | None = None
    """The only pools where its work may run."""
    models: Annotated[list[Text], Field(min_length=1), OneOrMany] | None = None
    """The only models that it may use."""
    admin: bool = False
    """May change the policy and see every tenant's work."""
    monitor: bool = False
    """May read /metrics and /scale, and nothing else."""
    tokens_per_minute: PositiveCount | None = None
    """Above this limit, the tenant's batch work waits and its interactive calls are refused."""
    tokens_per_month: PositiveCount | None = None
    """A limit like tokens_per_minute, for each UTC calendar month."""
    usd_per_month: Annotated[Dollars, Field(gt=0)] | None = None
    """A limit like tokens_per_month, in dollars at the pools' prices."""
    webhook: Webhook | None = None

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        if self.admin and self.monitor:
            raise ValueError("give `admin` or `monitor`, not both; an admin can read metrics too")
        return self

    @property
    def sources(self) -> int:
        return super().sources + bool(self.keys)

    @property
    def all_keys(self) -> list[Key]:
        one = {name: getattr(self, name) for name in Key.model_fields}
        return self.keys or [Key(**one)]

    @property
    def has_limit(self) -> bool:
        return bool(self.tokens_per_minute or self.tokens_per_month or self.usd_per_month)


class Signals(Section):
    """Built-in reasons to put a call in the batch lane."""

    eval: bool = True
    """The call is an eval."""
    flex: bool = True
    """It has service_tier: flex."""
    background: bool = True
    """It has background: true."""
    deadline: bool = True
    """It states a deadline of 15 minutes or more."""


class Affinity(Section):
    """Sends a prompt to the endpoint that has seen its prefix."""

    enabled: bool = True
    max_load: Annotated[PositiveNumber, Field(ge=1)] = 1.25
    """An endpoint is preferred for its cache only up to this multiple of the mean load."""


class Responses(Section):
    """What the Responses API stores."""

    keep: DurationOrOff = 24 * 3600.0
    """How long a response can be retrieved or continued."""


class Plugin(Section):
    """An installed filter or scorer."""

    name: Text
    """Its entry point in the group crossdock.plugins."""
    weight: PositiveNumber = 1.0
    """What a scorer counts for; load and prefix affinity count 1 each."""
    options: dict[str, str] = {}
    """Passed to the plug-in, as text."""


class Policy(Section):
    """A Crossdock routing policy."""

    version: Literal[1]
    pools: Annotated[dict[Name, Pool], Field(min_length=1)]
    lanes: Lanes
    quotas: dict[Name, Count] = {}
    """The endpoints that the pools which name a quota may have between them."""
    aliases: dict[Text, Text] = {}
    """Other names for models."""
    classify: list[Rule] = []
    """The first match that names a lane decides it. Every match's pools and needs apply."""
    tenants: dict[Name, Tenant] = {}
    """Once present, every call needs a key."""
    prefix_cache: Annotated[Literal["shared", "per_tenant"], LowerCase] = "per_tenant"
    """per_tenant salts engines' caches, so that timing cannot tell what another tenant sent."""
    guard: Duration | None = None
    """How long to guard the edit that makes this policy live, unless `apply --guard` says."""
    signals: Signals = Signals()
    affinity: Affinity = Affinity()
    responses: Responses = Responses()
    plugins: list[Plugin] = []

    @field_validator("version", mode="before")
    @classmethod
    def _version_from_text(cls, value: object) -> object:
        return 1 if value in ("1", "1.0") else value

    @field_validator("signals", mode="before")
    @classmethod
    def _one_switch_for_all(cls, value: object) -> object:
        if isinstance(value, str | bool):
            return dict.fromkeys(Signals.model_fields, value)
        return value

    @property
    def has_private_caches(self) -> bool:
        return self.prefix_cache == "per_tenant" and bool(self.tenants)

    def with_pools(self, changes: Mapping[str, Mapping[str, object]]) -> Self:
        """A copy in which these pools have other values for some keys. Nothing is validated."""
        pools = {name: self.pools[name].model_copy(update=keys) for name, keys in changes.items()}
        return self.model_copy(update={"pools": self.pools | pools})

    def weight_of(self, tenant: str, urgent: bool = False) -> float:
        """The tenant's weight, or with `urgent` the weight of its jobs at risk."""
        settings = self.tenants.get(tenant)
        if settings is None:
            return 1.0
        return max(settings.weight, settings.urgent_weight or 0) if urgent else settings.weight

    def models_of(self, tenant: str) -> frozenset[str] | None:
        """The models that the tenant is held to, after aliases."""
        listed = self.tenants[tenant].models if tenant in self.tenants else None
        return None if listed is None else frozenset(self.aliases.get(m, m) for m in listed)
