"""Follow a vLLM request's keys as the chain that core's manager works on."""

import time
from collections.abc import Mapping
from itertools import compress, islice
from typing import NamedTuple, cast

from kvferry import Request
from kvferry.managers.resuming import GroupReach
from kvferry_vllm import vllm_api as vllm
from kvferry_vllm.recorder import Served


class Group(NamedTuple):
    number: int
    """Among the offloaded groups, as the pool counts them."""
    tokens_per_chunk: int
    window_chunks: int | None = None
    """How many chunks before a token it takes to resume there; None for all."""


class Chain:
    """vLLM notes each key with the token at which it ends, and adds keys as a request grows."""

    __slots__ = ("_arrived", "_end", "_ends", "_groups", "_seen", "request")

    def __init__(self, context: vllm.ReqContext, groups: Mapping[int, Group]) -> None:
        self._ends = context._offload_key_positions
        self._groups = groups
        self._seen = self._end = 0
        self._arrived = time.time()
        reaches = None
        if len(groups) > 1 or any(group.window_chunks for group in groups.values()):
            reaches = [GroupReach(g.tokens_per_chunk, g.window_chunks) for g in groups.values()]
        self.request = Request(reaches=reaches)

    def catch_up(self) -> None:
        """Take in the keys added since the last call."""
        if len(self._ends) == self._seen:
            return
        if not self._extend_one_group():
            self._extend(list(islice(self._ends.items(), self._seen, None)))
        self._seen = len(self._ends)

    def note_first_lookup(self, key: vllm.OffloadKey | None) -> None:
        """vLLM looks from where its own cache ends, and not at all if that has everything."""
        if key is None:
            self.request.keys_on_device = self.request.chain_length
        # It searches windows backwards, which tells nothing.
        elif self._groups[vllm.get_offload_group_idx(key)].window_chunks is None:
            self.request.keys_on_device = self.request.positions[key]

    def served(self, context: vllm.ReqContext) -> Served:
        """The prompt, in the chunks of one group: a full-attention one if there is any."""
        request = self.request
        group = min(self._groups.values(), key=lambda group: group.window_chunks is not None)
        keys = request.keys[: request.chain_length]
        if len(self._groups) > 1:
            keys = list(compress(keys, map(group.number.__eq__, request.groups)))
        size = group.tokens_per_chunk
        # vLLM may not know the length, or may not have keys for all of it.
        prompt = min(context.num_prompt_tokens or len(keys) * size, (len(keys) + 1) * size - 1)
        output = max(0, (context.num_tokens or 0) - prompt)
        return Served(
            self._arrived, prompt, output, size, cast(list[bytes], keys[: prompt // size])
        )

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
            if end % group.tokens_per_chunk:
                self.request.add_loose_key(key, group.number)
            elif end <= self._end:
                self._start_over()
                return
            else:
                links.append((end, group.number, key))
        if links:
            ends, groups, keys = zip(*sorted(links), strict=True)
            self.request.extend(keys, groups)
            self._end = ends[-1]

    def _start_over(self) -> None:
        """vLLM has hashed a resumed request again. A new key outdates its group's from there on."""
        current: dict[tuple[int, int], vllm.OffloadKey] = {}
        for key, end in self._ends.items():
            group = vllm.get_offload_group_idx(key)
            if (group, end) in current:
                current = {(g, e): k for (g, e), k in current.items() if g != group or e < end}
            current[group, end] = key
        self.request, self._end = Request(reaches=self.request.reaches), 0
        self._extend([(key, end) for (_, end), key in current.items()])
