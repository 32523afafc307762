"""Element sizes by dtype name, as torch and vLLM spell them."""

from kvferry.errors import SettingError, suggest

DTYPE_BYTES = {
    "float64": 8,
    "int64": 8,
    "float32": 4,
    "int32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "fp8": 1,
    "fp8_e4m3": 1,
    "fp8_e5m2": 1,
    "int8": 1,
    "uint8": 1,
}


def dtype_bytes(name: str) -> int:
    if name not in DTYPE_BYTES:
        raise SettingError(f"Unknown dtype {name}. {suggest(name, DTYPE_BYTES)}")
    return DTYPE_BYTES[name]
