"""The copy kernel. Gathers, scatters and conversions differ only in their table.

A table row is one strided copy of the plan, as int64:

    source, destination, their block strides      addresses and bytes
    units in all, units in a run
    (extent, source stride, destination stride)   in units, for each loop, innermost first
"""

import triton.language as tl


def copy_blocks(
    table: tl.tensor,
    ids: tl.tensor,
    source_at: tl.int32,
    destination_at: tl.int32,
    num_pairs: tl.int32,
    num_rows: tl.int32,
    num_tiles: tl.int32,
    LOOPS: tl.constexpr,
    WORD: tl.constexpr,
    WORDS_PER_UNIT: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program takes tiles of `TILE` units in turn, over all pairs of ids and all rows."""
    item = tl.program_id(0)
    # Triton 3.6's interpreter cannot run `range` with run-time bounds.
    while item < num_pairs * num_rows * num_tiles:
        pair = item // (num_rows * num_tiles)
        row = table + (item // num_tiles) % num_rows * (6 + 3 * LOOPS)
        source = tl.load(row) + tl.load(ids + source_at + pair) * tl.load(row + 2)
        destination = tl.load(row + 1) + tl.load(ids + destination_at + pair) * tl.load(row + 3)
        # The alignment hint only yields wide accesses if it comes after the cast.
        source = tl.multiple_of(source.to(tl.pointer_type(WORD)), UNIT)
        destination = tl.multiple_of(destination.to(tl.pointer_type(WORD)), UNIT)

        unit = item % num_tiles * TILE + tl.arange(0, TILE)[:, None]
        in_range = unit < tl.load(row + 4).to(tl.int32)
        run = tl.load(row + 5).to(tl.int32)
        rest = unit // run
        # Counts fit 32 bits, where division is cheap. Offsets do not: layers lie GiBs apart.
        read_at = (unit - rest * run).to(tl.int64)
        write_at = read_at
        for loop in tl.static_range(LOOPS):
            step = rest
            if loop < LOOPS - 1:
                extent = tl.load(row + 6 + 3 * loop).to(tl.int32)
                rest = step // extent
                step -= rest * extent
            read_at += step * tl.load(row + 7 + 3 * loop)
            write_at += step * tl.load(row + 8 + 3 * loop)

        words = tl.arange(0, WORDS_PER_UNIT)[None, :]
        # The bytes are read once, so they should not push the model's data out of the L2 cache.
        data = tl.load(
            source + read_at * WORDS_PER_UNIT + words, mask=in_range, eviction_policy="evict_first"
        )
        tl.store(destination + write_at * WORDS_PER_UNIT + words, data, mask=in_range)
        item += tl.num_programs(0)
