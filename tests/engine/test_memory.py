import csv
import itertools
import random

import ascend_runner as ar
import pytest
from hypothesis import given
from hypothesis import strategies as st


def height(buffers, offsets):
    """The packing's size, after checking that it is one."""
    placed = [(*buffer, offset) for buffer, offset in zip(buffers, offsets, strict=True)]
    for (l1, u1, s1, o1), (l2, u2, s2, o2) in itertools.combinations(placed, 2):
        assert max(l1, l2) >= min(u1, u2) or max(o1, o2) >= min(o1 + s1, o2 + s2)
    return max((offset + size for _, _, size, offset in placed), default=0)


def test_alignment_and_offsets():
    assert [ar.memory.align(size) for size in (0, 1, 512, 1000)] == [0, 512, 512, 1024]
    assert ar.memory.stream_offsets([2049, 3000, 1]) == [0, 2560, 5632]
    assert ar.memory.stream_offsets([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ar.memory.align(-1), "given -1"),
        (lambda: ar.memory.align(1.5), "given 1.5"),
        (lambda: ar.memory.align(2**64 - 1), "overflows"),
        (lambda: ar.memory.stream_offsets([2**63, 2**63]), "overflows"),
        (lambda: ar.memory.stream_offsets(5), "expected a sequence"),
        (lambda: ar.memory.pack([(0, 1, 2**63)] * 2), "overflows"),
        (lambda: ar.memory.pack([(0, 1, 1), (2, 1, 1)]), "buffer 1: its life ends at 1"),
        (lambda: ar.memory.pack([(0, 1)]), "buffer 0"),
        (lambda: ar.memory.pack([], seconds=-1), "seconds"),
    ],
)
def test_bad_numbers(call, message):
    with pytest.raises(ar.Error, match=message):
        call()


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8), st.integers(0, 99)), max_size=30))
def test_buffers_alive_together_do_not_overlap(lives):
    buffers = [(lower, lower + length, size) for lower, length, size in lives]
    assert height(buffers, ar.memory.pack(buffers)) <= sum(size for *_, size in buffers)


def test_two_small_buffers_take_the_place_of_a_large_one():
    buffers = [(0, 1, 8), (1, 2, 4), (1, 3, 4), (2, 3, 4)]
    assert height(buffers, ar.memory.pack(buffers, seconds=5)) == 8


def smallest_height(buffers):
    """Some order of dropping the buffers gives the best packing."""
    best = sum(size for *_, size in buffers)
    for order in itertools.permutations(buffers):
        tops = []
        for lower, upper, size in order:
            floor = max((top for lo, up, top in tops if lo < upper and lower < up), default=0)
            tops.append((lower, upper, floor + size))
        best = min(best, max(top for *_, top in tops))
    return best


@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=6))
def test_a_patient_search_finds_the_best_packing(lives):
    buffers = [(lower, lower + length, size) for lower, length, size in lives]
    assert height(buffers, ar.memory.pack(buffers, seconds=60)) == smallest_height(buffers)


@pytest.mark.parametrize("seed", range(3))
def test_a_rectangle_that_was_cut_up_is_put_together_again(seed):
    rng, pieces = random.Random(seed), [(0, 1000, 1000)]
    while len(pieces) < 120:
        lower, upper, size = pieces.pop(rng.randrange(len(pieces)))
        when, part = rng.randint(lower, upper), rng.randint(0, size)
        by_time = [(lower, when, size), (when, upper, size)]
        halves = rng.choice([by_time, [(lower, upper, part), (lower, upper, size - part)]])
        pieces += [half for half in halves if half[0] < half[1] and half[2]]
    assert height(pieces, ar.memory.pack(pieces, seconds=60)) == 1000


def test_hard_cases_beat_the_greedy_packer(shared):
    cases = sorted((shared / "samples/minimalloc").glob("*.csv"))
    assert cases
    for path in cases:
        rows = csv.DictReader(path.read_text().splitlines())
        buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]
        bound = max(sum(s for lo, up, s in buffers if lo <= t < up) for t, _, _ in buffers)
        assert height(buffers, ar.memory.pack(buffers)) <= 1.2 * bound, path.name
