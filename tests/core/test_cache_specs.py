from dataclasses import FrozenInstanceError, replace
from itertools import product

import pytest

from kvferry import KVFerryError
from kvferry.specs import (
    AttentionSpec,
    ChunkedLocalAttentionSpec,
    CrossAttentionSpec,
    EncoderOnlyAttentionSpec,
    EngineLimits,
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    KVCacheTensor,
    MambaSpec,
    MLAAttentionSpec,
    SinkFullAttentionSpec,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
)
from kvferry.specs.cache import OpaqueSpec

SIZES = {"block_size": 16, "num_kv_heads": 8, "head_size": 128, "dtype": "bfloat16"}
LIMITS = EngineLimits(
    max_model_len=10_000, max_num_batched_tokens=512, max_num_encoder_input_tokens=1500
)
FULL = FullAttentionSpec(**SIZES)
MLA = MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype="bfloat16")
SINK = SinkFullAttentionSpec(**SIZES, sink_len=128)
WINDOW = SlidingWindowSpec(**SIZES, sliding_window=1025)
CHUNKED = ChunkedLocalAttentionSpec(**SIZES, attention_chunk_size=1025)
MAMBA = MambaSpec(block_size=16, shapes=((3, 100), (4, 8, 16)), dtypes=("bfloat16", "float32"))


def uniform(*specs):
    return UniformTypeKVCacheSpecs.from_specs({f"layer{n}": spec for n, spec in enumerate(specs)})


@pytest.mark.parametrize(
    ("spec", "page", "peak_pages"),
    [
        (AttentionSpec(**SIZES), 65536, 625),
        (FULL, 65536, 625),
        (replace(FULL, dtype="fp8"), 32768, 625),
        (replace(FULL, head_size_v=64), 49152, 625),
        (replace(FULL, sliding_window=32), 65536, 625),
        (replace(FULL, page_size_padded=70000), 70000, 625),
        (replace(FULL, num_head_slots=16, state_content_bytes=72), 18432, 625),
        (MLA, 73728, 157),
        (replace(MLA, dtype="uint8", cache_dtype_str="fp8_ds_mla"), 41984, 157),
        (SINK, 65536, 625),
        (WINDOW, 65536, 97),
        (replace(WINDOW, sliding_window=20_000), 65536, 626),
        (CHUNKED, 65536, 97),
        (replace(CHUNKED, attention_chunk_size=20_000), 65536, 625),
        (CrossAttentionSpec(**SIZES), 65536, 94),
        (EncoderOnlyAttentionSpec(**SIZES), 65536, 0),
        (MAMBA, 2648, 1),
        (replace(MAMBA, state_alignment=16), 2656, 1),
        (replace(MAMBA, num_speculative_blocks=3, page_size_padded=4096), 4096, 4),
        (replace(MAMBA, num_speculative_blocks=3, mamba_cache_mode="align"), 2648, 5),
        (replace(MAMBA, num_speculative_blocks=3, mamba_cache_mode="all"), 2648, 625),
        (uniform(FULL, replace(FULL, num_kv_heads=2)), 81920, 625),
        (uniform(MAMBA, replace(MAMBA, mamba_cache_mode="align")), 5296, 2),
    ],
)
def test_worked_figures(spec, page, peak_pages):
    assert spec.page_size_bytes == page
    assert spec.max_memory_usage_bytes(LIMITS) == peak_pages * page


def test_context_parallel_ranks_share_full_attention_but_not_a_window():
    limits = replace(LIMITS, decode_context_parallel_size=2, prefill_context_parallel_size=3)
    assert (FULL.max_num_pages(limits), MLA.max_num_pages(limits)) == (105, 27)
    with pytest.raises(KVFerryError, match="dcp=1"):
        WINDOW.max_memory_usage_bytes(limits)


def test_a_prefix_needs_the_blocks_of_the_tokens_that_the_next_one_reads():
    for reach, blocks in product(range(1, 20), range(8)):
        sizes, end = SIZES | {"block_size": 4}, 4 * blocks
        reads = {
            FullAttentionSpec(**sizes, sliding_window=reach): range(end),
            SlidingWindowSpec(**sizes, sliding_window=reach): [
                token for token in range(end) if end - token < reach
            ],
            ChunkedLocalAttentionSpec(**sizes, attention_chunk_size=reach): [
                token for token in range(end) if token // reach == end // reach
            ],
            MAMBA.copy_with_new_block_size(4): range(end)[-1:],
            CrossAttentionSpec(**sizes): [],
            EncoderOnlyAttentionSpec(**sizes): [],
        }
        for spec, tokens in reads.items():
            assert set(uniform(spec).blocks_to_resume(end)) == {token // 4 for token in tokens}


def test_a_new_block_size_makes_a_new_spec():
    assert WINDOW.copy_with_new_block_size(32) == SlidingWindowSpec(
        **SIZES | {"block_size": 32}, sliding_window=1025
    )
    assert uniform(FULL, FULL).copy_with_new_block_size(32).page_size_bytes == 4 * 65536
    assert len({uniform(FULL), uniform(FULL)}) == 1
    with pytest.raises(FrozenInstanceError):
        FULL.block_size = 32


@pytest.mark.parametrize("spec", [FULL, MLA, SINK, WINDOW, CHUNKED, MAMBA, uniform(FULL)])
def test_equal_specs_merge(spec):
    assert type(spec).merge([spec, replace(spec)]) == spec


@pytest.mark.parametrize("name", ["sliding_window", "attention_chunk_size"])
@pytest.mark.parametrize("spec", [FULL, SINK])
def test_merge_keeps_the_one_recorded_value(spec, name):
    recording = replace(spec, **{name: 64})
    assert type(spec).merge([spec, recording, spec]) == recording


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([replace(FULL, sliding_window=n) for n in (8, None, 9)], "sliding_window=8 and .*=9"),
        ([replace(FULL, attention_chunk_size=n) for n in (8, 9)], "attention_chunk_size=8"),
        ([replace(FULL, sliding_window=8), replace(FULL, attention_chunk_size=8)], "both"),
        ([FULL, MLA], "FullAttentionSpec and MLAAttentionSpec"),
        ([FULL, WINDOW], "SlidingWindowSpec"),
        ([FULL, replace(FULL, head_size_v=64)], "head_size_v"),
        ([FULL, replace(FULL, page_size_padded=70000)], "page_size_padded"),
        ([MLA, replace(MLA, cache_dtype_str="fp8_ds_mla")], "cache_dtype_str"),
        ([SINK, replace(SINK, sink_len=4)], "sink_len"),
        ([WINDOW, replace(WINDOW, sliding_window=4)], "sliding_window"),
        ([MAMBA, replace(MAMBA, mamba_type="mamba1")], "mamba_type"),
    ],
)
def test_merge_names_what_differs(specs, message):
    with pytest.raises(KVFerryError, match=message):
        type(specs[0]).merge(specs)


@pytest.mark.parametrize(
    "specs",
    [
        (),
        (FULL, WINDOW),
        (WINDOW, CHUNKED),
        (FULL, FULL.copy_with_new_block_size(32)),
        (WINDOW, replace(WINDOW, sliding_window=4)),
        (CHUNKED, replace(CHUNKED, attention_chunk_size=4)),
        (MAMBA, replace(MAMBA, num_speculative_blocks=1)),
    ],
)
def test_layers_that_keep_different_blocks_are_not_uniform(specs):
    assert uniform(*specs) is None


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replace(FULL, block_size=0), "block_size=0"),
        (lambda: replace(FULL, head_size=64.0), "head_size=64.0"),
        (lambda: replace(FULL, num_kv_heads=True), "num_kv_heads=True"),
        (lambda: replace(FULL, dtype="bflaot16"), "Did you mean bfloat16"),
        (lambda: replace(FULL, page_size_padded=65535), "at least 65536"),
        (lambda: replace(FULL, page_size_padded=65536).copy_with_new_block_size(32), "131072"),
        (lambda: replace(MLA, head_size_v=128), "no V"),
        (lambda: replace(WINDOW, sliding_window=None), "sliding_window=None"),
        (lambda: replace(MAMBA, page_size_padded=2647), "at least 2648"),
        (lambda: replace(MAMBA, dtypes=("float32",)), "2 shapes and 1 dtypes"),
        (lambda: replace(MAMBA, shapes=((-1,), (-1,))), "must be sizes"),
        (lambda: replace(MAMBA, mamba_cache_mode="aling"), "Did you mean align"),
        (lambda: replace(LIMITS, max_model_len=0), "max_model_len=0"),
        (lambda: FullAttentionSpec.merge([]), "at least one"),
        (lambda: FullAttentionSpec.merge([MLA, MLA]), "cannot merge MLAAttentionSpec"),
        (lambda: replace(uniform(FULL), block_size=32), "block_size=32"),
        (lambda: OpaqueSpec(name="X", block_size=8, page_bytes=1).copy_with_new_block_size(4), "X"),
        (lambda: KVCacheGroupSpec(["other"], uniform(FULL)), "lacks its layer other"),
        (lambda: KVCacheConfig(1, [], [KVCacheGroupSpec(["a"], FULL)] * 2), "a is listed 2 times"),
        (lambda: KVCacheConfig(1, [KVCacheTensor(8, ["a"])], []), "a has a tensor but no group"),
    ],
)
def test_a_bad_spec_is_refused_by_field(build, message):
    with pytest.raises(KVFerryError, match=message):
        build()


def test_a_group_offloads_its_own_layers_without_padding():
    padded = replace(MAMBA, page_size_padded=4096)
    group = KVCacheGroupSpec(["a", "b"], padded)
    assert (group.block_bytes, group.max_memory_usage_bytes(LIMITS)) == (5296, 8192)
    one_stage = KVCacheGroupSpec(["layer1"], uniform(FULL, replace(FULL, num_kv_heads=2)))
    assert one_stage.block_bytes == 16384
