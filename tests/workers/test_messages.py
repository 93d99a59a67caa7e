from hypothesis import given
from hypothesis import strategies as st

from aloader.workers.messages import Done, Drop, Parser, Ready, Settle, frame

messages = st.one_of(
    st.builds(Done, st.integers(), st.binary(), st.integers(), st.none(), st.none()),
    st.builds(Drop, st.integers()),
    st.builds(Settle, st.integers()),
    st.just(Ready()),
)


@given(st.lists(st.lists(messages, max_size=3)), st.integers(1, 200))
def test_messages_survive_any_splitting_of_their_bytes(frames, size):
    data, parser = b"".join(map(frame, frames)), Parser()
    parsed = [m for at in range(0, len(data), size) for m in parser.feed(data[at : at + size])]
    assert [(type(m), m) for m in parsed] == [(type(m), m) for sent in frames for m in sent]
