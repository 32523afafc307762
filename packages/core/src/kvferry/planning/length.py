"""The longest request that vLLM allows a model unless it is told otherwise."""

from typing import Any

from kvferry.planning.fields import ModelFields

_LIMITS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# With these, the config's length is already the stretched one.
_ALREADY_SCALED = ("llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling", "longrope", "su")


def declared_length(fields: ModelFields) -> int | None:
    limits = [limit for name in _LIMITS if (limit := fields.optional_count(name))]
    length = fields.optional_count("model_max_length") or min(limits, default=None)
    if length is None or fields.model_type.startswith("gemma3"):
        return length
    factor = 1.0
    for rope in _ropes(fields):
        kind = rope.get("rope_type", rope.get("type"))
        if kind in ("longrope", "su"):
            return fields.optional_count("original_max_position_embeddings") or length
        if kind not in _ALREADY_SCALED and rope.get("factor") is not None:
            factor = rope["factor"]
            if not isinstance(factor, int | float) or not 1 <= length * factor < 2**63:
                raise fields.wrong("rope_parameters", "an object whose factor is above zero")
    return int(length * factor)


def _ropes(fields: ModelFields) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    ropes = fields.get("rope_parameters") or {}
    if not isinstance(ropes, dict):
        raise fields.wrong("rope_parameters", "an object")
    return [rope for rope in ropes.values() if isinstance(rope, dict)] or [ropes]
