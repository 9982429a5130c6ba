"""A pipeline as plain data, which other processes and the broker's records can hold."""

from typing import Any, Literal

from msgspec import Struct, field

from duto.errors import UsageError
from duto.model.batches import NAME_SUFFIX
from duto.model.envelope import DEFAULT_PRIORITY, MAX_BLOB_BYTES
from duto.model.message import Message
from duto.model.sources import SourceSpec

DEFAULT_LEASE_SECONDS = 15.0
DEFAULT_GRACE_SECONDS = 30.0
MAX_WORKERS = 1024


class PipeOptions(Struct, frozen=True, omit_defaults=True):
    capacity: int | None = None
    format: str | None = None
    url: str | None = None
    blobs: str | None = None


class FilterSpec(Struct, frozen=True, kw_only=True):
    name: str
    pipe: str
    to: tuple[str, ...] = ()
    of: str | None = None
    """Set for a join: the pipe whose filter splits."""
    attempts: int = 5
    backoff: float = 2.0
    timeout: float | None = None
    least_workers: int = 1
    most_workers: int = MAX_WORKERS
    max_calls: int | None = None
    concurrency: int = 1
    batch: int | None = None
    batch_wait: float = 0.1
    rate: float | None = None
    ordered: bool = False
    is_async: bool = False
    backoffs: tuple[float, ...] = ()
    """The wait before each retry, if they were listed."""
    retry_on: tuple[str, ...] | None = None
    """The qualified names of exception classes, as in `pause_on`."""
    pause_on: tuple[str, ...] = ()
    dead_to: str | None = None
    limit: int | None = None
    fair: bool = False
    limit_per_key: int | None = None
    rate_per_key: float | None = None
    env: tuple[tuple[tuple[str, str], ...], ...] = ()
    """The variables of each worker. A broker's record has none, as they may be secrets."""
    source: SourceSpec | None = None
    seals: Literal["any", "by_key"] | None = None
    """Set for the first half of a `collect`, which makes batches of up to `batch` messages."""
    collects: str | None = None
    """Set for the second half: the pipe whose messages its batches hold."""
    transaction: bool = False

    @property
    def declared_pipe(self) -> str:
        """The one that its user named."""
        return self.collects or self.pipe

    @property
    def declared_name(self) -> str:
        return self.name.removesuffix(NAME_SUFFIX) if self.seals else self.name

    @property
    def is_limited(self) -> bool:
        """A message that is claimed ahead of its call would use up some of a limit."""
        return bool(self.rate or self.limit or self.limit_per_key or self.rate_per_key)

    @property
    def useful_workers(self) -> int:
        """More than these would be idle."""
        most = len(self.env) or MAX_WORKERS
        return min(most, -(-self.limit // self.concurrency)) if self.limit else most

    @property
    def written_pipes(self) -> tuple[str, ...]:
        return self.to if self.dead_to is None else (*self.to, self.dead_to)

    @property
    def is_serial(self) -> bool:
        """Its workers take a run of messages and call it for one after another."""
        return self.concurrency == 1 and self.batch is None


class CodeRef(Struct, frozen=True):
    """Where a new process finds a filter's code."""

    module: str
    file: str | None
    attribute: str
    """The dotted path of the filter itself, or else of the pipeline that holds it."""
    through_pipeline: bool = False


class Traits(Struct, frozen=True):
    """What a broker can carry, for code that must not import its client."""

    title: str
    features: frozenset[str]
    max_body_bytes: int
    default_format: str | None

    @property
    def is_store(self) -> bool:
        """Otherwise a plain queue, to which any program may write."""
        return "join" in self.features

    def body_limit(self, options: PipeOptions) -> int:
        return MAX_BLOB_BYTES if options.blobs else self.max_body_bytes

    def require(self, feature: str, pipe: str) -> None:
        if feature not in self.features:
            raise UsageError(
                f"Pipe {pipe!r} is on {self.title}, which does not support {feature}. Keep that "
                f"pipe on SQLite, PostgreSQL or Redis, with only the edge pipes on {self.title}."
            )

    def check(self, message: Message[Any], pipe: str) -> None:
        if message.priority not in (None, DEFAULT_PRIORITY) and not message.id:
            self.require("priority", pipe)
        for feature in ("delay", "ttl", "dedupe", "debounce"):
            if getattr(message, feature):
                self.require(feature, pipe)
        if message.cost is not None:
            self.require("rate", pipe)


class BodyPlan(Struct):
    """What a pipeline has declared about its bodies, and where a new process finds it."""

    codecs: list[str] = []
    typed_pipes: list[str] = []
    """Those with a `type`."""
    read_typed: list[str] = []
    """The pipes whose filter asks for a model."""
    shapes: dict[str, str] = {}
    """By pipe: a digest of what its filter's annotations accept."""
    pipeline: CodeRef | None = None
    modules: list[CodeRef] = []
    pickled: bytes | None = None
    """What was declared in a notebook or at the prompt. It goes only to child processes."""
    pickled_code: dict[str, Any] = {}
    """The filters in that, once it is loaded."""
    loaded: Any = None
    """The declarations themselves, in a process that calls filters."""


class Attachments(Struct):
    """What a pipeline has around its calls, and where a new process finds it."""

    hooks: int = 0
    database: str | None = None
    """Either `django:ALIAS` or `in code`."""
    uses_django: bool = False
    is_sandboxed: bool = False
    is_in_test: bool = False
    """Its filters are called in the test's own process."""
    pipeline: CodeRef | None = None
    modules: list[CodeRef] = []
    loaded: Any = None
    """The hooks and the database themselves, in a process that calls filters."""


class Plan(Struct, kw_only=True):
    name: str
    url: str
    declared_url: str | None = None
    """What the code gave as `url=`, which `--url` may have overridden."""
    filters: list[FilterSpec]
    pipes: dict[str, PipeOptions]
    """Every pipe that is declared, read or written."""
    traits: dict[str, Traits]
    """By URL."""
    code: dict[str, CodeRef] = {}
    entry: CodeRef | None = None
    """The module given to `duto run`, which may set things up for filters defined elsewhere."""
    bodies: BodyPlan = field(default_factory=BodyPlan)
    attachments: Attachments | None = None

    def url_of(self, pipe: str) -> str:
        return self.pipes[pipe].url or self.url

    def output_url(self, spec: FilterSpec) -> str:
        """The one broker of all its outputs. For a sink, that of its input."""
        return self.url_of(spec.to[0] if spec.to else spec.pipe)

    def reads_store(self, spec: FilterSpec) -> bool:
        return self.traits[self.url_of(spec.pipe)].is_store


class RunOptions(Struct):
    drain: bool = False
    only: list[str] = []
    workers: int | None = None
    lease: float = DEFAULT_LEASE_SECONDS
    grace: float = DEFAULT_GRACE_SECONDS
    log_format: str = "text"
    is_quiet: bool = False
    """Log only warnings and errors."""
    first_workers: int = 1
    """How many each filter starts with, within its own bounds."""
    heartbeat: str | None = None
    """A file to touch each second."""
