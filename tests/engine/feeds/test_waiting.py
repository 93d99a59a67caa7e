"""Which waiting requests go together, checked against trying every subset."""

import itertools

from hypothesis import given, strategies as st

from aloader.engine.feeds.waiting import Request, Waiting


def queue_of(lengths, batch_size, max_tokens):
    waiting = Waiting(batch_size, max_tokens)
    requests = [Request(number, None, length) for number, length in enumerate(lengths)]
    for request in requests:
        waiting.add(request)
    return waiting, requests


@given(
    st.lists(st.sampled_from([0, 1, 16, 17, 32, 33, 34, 64, 65, 66, 200]), min_size=1, max_size=8),
    st.integers(1, 5),
    st.sampled_from([None, 200, 260]),
    st.sets(st.integers(1, 7)),
)
def test_the_oldest_leaves_in_the_largest_batch_that_keeps_every_limit(lengths, size, budget, gone):
    def fits(lengths):
        is_alike = max(lengths) <= max(32, 2 * min(lengths))
        return is_alike and len(lengths) <= size and len(lengths) * max(lengths) <= (budget or 1e9)

    def of(batch):
        return [request.length for request in batch]

    waiting, requests = queue_of(lengths, size, budget)
    for request in requests * 2:
        if request.item in gone:
            waiting.discard(request)
    left = [request for request in requests if request.item not in gone]
    while left:
        subsets = (itertools.combinations(left, count + 1) for count in range(size))
        batches = [batch for batch in itertools.chain(*subsets) if fits(of(batch))]
        full = [batch for batch in batches if not fits([*of(batch), max(of(batch))])]
        assert waiting.full_batch() == max((max(of(batch)) for batch in full), default=None)
        assert all(waiting.may_fill(request) for batch in full for request in batch)
        assert waiting.oldest is left[0] and len(waiting) == len(left)
        taken = waiting.take_with(left[0])
        assert taken[0] is left[0] and tuple(taken) in batches
        assert len(taken) == max(len(batch) for batch in batches if left[0] in batch)
        left = [request for request in left if request not in taken]
    assert not waiting


def test_equal_lengths_leave_in_order_of_arrival():
    waiting, requests = queue_of([0] * 7, 3, None)
    batches = [waiting.take_with(waiting.oldest) for _ in range(3)]
    assert batches == [requests[:3], requests[3:6], requests[6:]]


def test_a_batch_takes_the_closest_lengths():
    waiting, _ = queue_of([100, 60, 190, 104, 70, 98], 3, None)
    assert [request.length for request in waiting.take_with(waiting.oldest)] == [100, 104, 98]
