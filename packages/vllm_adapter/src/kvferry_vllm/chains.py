"""Follow a vLLM request's keys as the chain that core's manager works on."""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from kvferry import Request
from kvferry_vllm import vllm_api as vllm


class Group(NamedTuple):
    number: int
    """Among the offloaded groups, as the pool counts them."""
    tokens_per_chunk: int


class Chain:
    """vLLM notes each key with the token at which it ends, and adds keys as a request grows."""

    __slots__ = ("_end", "_ends", "_groups", "_seen", "request")

    def __init__(self, context: vllm.ReqContext, groups: Mapping[int, Group]) -> None:
        self._ends = context._offload_key_positions
        self._groups = groups
        self._seen = self._end = 0
        self.request = Request()

    def catch_up(self) -> None:
        """Take in the keys added since the last call."""
        if len(self._ends) == self._seen:
            return
        if not self._extend_one_group():
            self._extend(list(islice(self._ends.items(), self._seen, None)))
        self._seen = len(self._ends)

    def _extend_one_group(self) -> bool:
        """The usual case, in which keys arrive in chain order."""
        if len(self._groups) > 1:
            return False
        (group,) = self._groups.values()
        step, ends = group.tokens_per_chunk, list(islice(self._ends.values(), self._seen, None))
        if ends != list(range(self._end + step, ends[-1] + 1, step)):
            return False
        self.request.extend(islice(self._ends, self._seen, None))
        self._end = ends[-1]
        return True

    def _extend(self, added: list[tuple[vllm.OffloadKey, int]]) -> None:
        links = []
        for key, end in added:
            group = self._groups[vllm.get_offload_group_idx(key)]
            # Off the chain are part-filled chunks, and keys that vLLM hashed again for a
            # resumed request.
            if end % group.tokens_per_chunk or end <= self._end:
                self.request.add_loose_key(key, group.number)
            else:
                links.append((end, group.number, key))
        if links:
            ends, groups, keys = zip(*sorted(links), strict=True)
            self.request.extend(keys, groups)
            self._end = ends[-1]
