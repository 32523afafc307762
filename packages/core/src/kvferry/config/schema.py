"""The type and default of every setting. Building one of these checks its values."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from kvferry.config.sizes import parse_size
from kvferry.errors import SettingError, suggest
from kvferry.managers.policies import DEFAULT_POLICY, POLICIES

STRATEGIES = ("auto", "staged", "dma", "kernel", "torch")
# The package that has each benchmark.
SUITES = {"transfer": "kvferry-kernels", "scheduler": "kvferry-vllm"}


def check_choice(setting: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise SettingError(f"Unknown {setting} {value}. {suggest(value, choices)}")


def check_at_least(setting: str, value: int, least: int) -> None:
    if value < least:
        raise SettingError(f"{setting}={value} must be at least {least}.")


@dataclass
class HostSettings:
    size: str | None = None

    @property
    def bytes(self) -> int:
        if self.size is None:
            raise SettingError("kvferry needs a memory budget. Set one, such as host.size=64GiB.")
        return parse_size(self.size, "host.size")

    def __post_init__(self) -> None:
        if self.size is not None:
            parse_size(self.size, "host.size")


@dataclass
class PolicySettings:
    name: str = DEFAULT_POLICY

    def __post_init__(self) -> None:
        check_choice("policy", self.name, POLICIES)


@dataclass
class TiersSettings:
    name: str = "host"

    def __post_init__(self) -> None:
        check_choice("tiers", self.name, ["host"])


@dataclass
class TransferSettings:
    strategy: str = "auto"
    staging_size: str = "16MiB"

    @property
    def staging_bytes(self) -> int:
        return parse_size(self.staging_size, "transfer.staging_size")

    def __post_init__(self) -> None:
        check_choice("transfer.strategy", self.strategy, STRATEGIES)
        parse_size(self.staging_size, "transfer.staging_size")


@dataclass
class RecordSettings:
    path: str | None = None
    max_size: str = "1GiB"

    @property
    def max_bytes(self) -> int:
        return parse_size(self.max_size, "record.max_size")

    def __post_init__(self) -> None:
        parse_size(self.max_size, "record.max_size")
        if self.path is not None and self.path.endswith(".gz"):
            raise SettingError(f"record.path={self.path} would be plain text. Leave out .gz.")


@dataclass
class VllmSettings:
    allow_untested_version: bool = False


@dataclass
class OffloadSettings:
    """All that an engine reads."""

    host: HostSettings = field(default_factory=HostSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    tiers: TiersSettings = field(default_factory=TiersSettings)
    transfer: TransferSettings = field(default_factory=TransferSettings)
    record: RecordSettings = field(default_factory=RecordSettings)
    vllm: VllmSettings = field(default_factory=VllmSettings)


@dataclass
class CommandSettings:
    OUTPUTS: ClassVar[tuple[str, ...]] = ("table", "json")

    output: str = "table"

    def __post_init__(self) -> None:
        check_choice("output", self.output, self.OUTPUTS)


@dataclass
class ConfigSettings(CommandSettings, OffloadSettings):
    OUTPUTS: ClassVar[tuple[str, ...]] = ("table", "json", "vllm")


@dataclass
class ServeSettings(CommandSettings, OffloadSettings):
    model: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise SettingError("Name the model, as model=NAME or model=FOLDER.")


@dataclass
class DemoSettings(ServeSettings):
    prompt_tokens: int = 1000
    rounds: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("prompt_tokens", self.prompt_tokens, 64)
        check_at_least("rounds", self.rounds, 1)


@dataclass
class TransferBenchSettings:
    size: str = "256MiB"
    page_sizes: list[str] = field(
        default_factory=lambda: ["2KiB", "4KiB", "8KiB", "32KiB", "128KiB", "512KiB", "2MiB"]
    )
    models: bool = True
    repeats: int = 5

    @property
    def bytes(self) -> int:
        return parse_size(self.size, "transfer.size")

    @property
    def page_bytes(self) -> list[int]:
        return [parse_size(size, "transfer.page_sizes") for size in self.page_sizes]

    def __post_init__(self) -> None:
        check_at_least("transfer.repeats", self.repeats, 1)
        if not self.page_bytes or any(size % 64 or size > self.bytes for size in self.page_bytes):
            raise SettingError(
                "transfer.page_sizes must list multiples of 64 bytes up to transfer.size, "
                "such as [8KiB,2MiB]."
            )


@dataclass
class SchedulerBenchSettings:
    blocks: list[int] = field(default_factory=lambda: [10_000, 100_000, 1_000_000])
    chain_blocks: int = 64

    def __post_init__(self) -> None:
        check_at_least("scheduler.chain_blocks", self.chain_blocks, 1)
        check_at_least("scheduler.blocks", min(self.blocks, default=0), 4 * self.chain_blocks)


@dataclass
class BenchSettings(CommandSettings):
    suite: str = "transfer"
    plot: str | None = None
    transfer: TransferBenchSettings = field(default_factory=TransferBenchSettings)
    scheduler: SchedulerBenchSettings = field(default_factory=SchedulerBenchSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("suite", self.suite, SUITES)
