import struct

from hypothesis import given, strategies as st

from aloader.wire.messages import Done, Drop, Parser, Ready, Settle, frame

messages = st.one_of(
    st.builds(Done, st.integers(), st.binary(), st.integers(), *[st.none()] * 4),
    st.builds(Drop, st.integers()),
    st.builds(Settle, st.integers()),
    st.just(Ready()),
)


@given(st.lists(st.lists(messages, max_size=3)), st.integers(1, 200))
def test_messages_survive_any_splitting_of_their_bytes(frames, size):
    data, parser = b"".join(map(frame, frames)), Parser()
    parsed = [m for at in range(0, len(data), size) for m in parser.feed(data[at : at + size])]
    assert [(type(m), m) for m in parsed] == [(type(m), m) for sent in frames for m in sent]


@given(messages, st.integers(0), st.integers(1, 255), st.integers(1, 200))
def test_nothing_is_read_from_a_damaged_frame_or_after_it(message, where, change, size):
    damaged, parser = bytearray(frame([message])), Parser()
    damaged[where % len(damaged)] ^= change
    data = frame([Drop(1)]) + damaged + frame([Drop(2)])
    parsed = [m for at in range(0, len(data), size) for m in parser.feed(data[at : at + size])]
    assert parsed == [Drop(1)]
    assert parser.junk == damaged + frame([Drop(2)])


def test_an_oversized_frame_is_refused_by_its_header():
    parser = Parser(limit=100)
    header = frame([Done(0, bytes(200), 0, None, None, 0, ())])[: struct.calcsize("<III")]
    assert parser.feed(header) == [] and parser.junk == header
