"""The type and default of every setting. Building one of these checks its values."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from kvferry.config.sizes import parse_size
from kvferry.errors import SettingError, suggest
from kvferry.managers.policies import DEFAULT_POLICY, POLICIES

STRATEGIES = ("auto", "staged", "dma", "kernel", "torch")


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
class VllmSettings:
    allow_untested_version: bool = False


@dataclass
class OffloadSettings:
    """All that an engine reads."""

    host: HostSettings = field(default_factory=HostSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    tiers: TiersSettings = field(default_factory=TiersSettings)
    transfer: TransferSettings = field(default_factory=TransferSettings)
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
    rounds: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("prompt_tokens", self.prompt_tokens, 64)
        check_at_least("rounds", self.rounds, 1)
