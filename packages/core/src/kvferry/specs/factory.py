"""A registry of offloading specs that imports each one only when it is used."""

from importlib import import_module
from typing import ClassVar

from kvferry.errors import SettingError, suggest
from kvferry.specs.offloading import OffloadingConfig, OffloadingSpec


class OffloadingSpecFactory:
    _registry: ClassVar[dict[str, tuple[str, str]]] = {
        "CPUOffloadingSpec": ("kvferry.specs.offloading", "CPUOffloadingSpec"),
    }

    @classmethod
    def register_spec(cls, name: str, module_path: str, class_name: str) -> None:
        if name in cls._registry:
            raise SettingError(f"A spec named {name} is already registered. Pick another name.")
        cls._registry[name] = (module_path, class_name)

    @classmethod
    def create_spec(cls, config: OffloadingConfig) -> OffloadingSpec:
        """Build `config.spec_name`, from the registry or else from `config.spec_module_path`."""
        name = config.spec_name
        module_path, class_name = cls._registry.get(name, (config.spec_module_path, name))
        if module_path is None:
            raise SettingError(
                f"Unknown spec {name}. {suggest(name, cls._registry)} "
                "For a spec of your own, set spec_module_path."
            )
        try:
            spec_class = getattr(import_module(module_path), class_name)
        except (ImportError, AttributeError) as error:
            raise SettingError(f"Cannot load {module_path}.{class_name}: {error}.") from error
        if not (isinstance(spec_class, type) and issubclass(spec_class, OffloadingSpec)):
            raise SettingError(f"{module_path}.{class_name} must subclass kvferry.OffloadingSpec.")
        return spec_class(config)
