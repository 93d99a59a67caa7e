"""``Audio``: the samples that it gives, their number from headers alone, and bad files."""

import io
import signal
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings, strategies as st

from aloader import Audio, DataError, Image
from aloader.media.audio import clips
from aloader.media.decoding import Decoding
from tests.media.sounds import KINDS, encoded, sound, tone

ID3 = b"ID3\4\0\0\0\0\2\0" + b"\xff" * 256
ID3_V1 = b"TAG" + b"a title".ljust(125, b"\0")


def decoded(data, *arguments, **options):
    """It is always checked against the header's length."""
    spec = Audio(*arguments, **options)
    samples, _ = clips.decode(data, spec, "a/b.wav")
    assert len(samples) == header_of(data).length(spec)
    assert samples.dtype == np.float32
    return samples


def header_of(data):
    return clips.read_header(*clips.reader_of(data, ""), "a/b.wav")


def refusal(data):
    with pytest.raises(DataError, match=r"can't decode 'a/b\.wav'") as caught:
        clips.decode(data, Audio(), "a/b.wav")
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_sound_at_the_rate_asked_for(kind):
    samples = decoded(sound(kind, channels=2), 16_000)
    assert samples.shape == (16_001,)
    assert np.abs(samples - 0.75 * tone(16_001, 16_000))[1000:-1000].max() < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_without_options_the_samples_are_soundfiles(kind):
    data = sound(kind, channels=2)
    expected, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    np.testing.assert_allclose(decoded(data, mono=False), expected, atol=1e-6)


def test_channels_come_last_even_where_there_is_one():
    assert decoded(sound(), 8000, mono=False).shape == (8000, 1)
    assert decoded(sound(channels=3), 8000, mono=False, seconds=2).shape == (16_000, 3)


def test_what_the_new_rate_cannot_hold_is_filtered_out():
    samples = decoded(encoded(tone(48_000, 48_000, 11_000), 48_000), 16_000)
    assert np.abs(samples[500:-500]).max() < 1e-3


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 3000), *[st.sampled_from([8000, 16_000, 22_050, 32_000, 44_100])] * 2)
def test_the_headers_length_is_the_decoded_one(count, stored, rate):
    samples = decoded(encoded(tone(count, stored), stored, "wav"), rate)
    assert len(samples) == 1 or abs(len(samples) - count * rate / stored) <= 0.5


@pytest.mark.parametrize("kind", ["flac", "mp3", "opus"])
@pytest.mark.parametrize("rate", [None, 8000, 44_100])
def test_seconds_cuts_the_end_or_adds_silence(kind, rate):
    whole = decoded(sound(kind), rate)
    short, long = (decoded(sound(kind), rate, seconds=seconds) for seconds in (0.5, 3))
    assert (len(short), len(long)) == ((rate or 24_000) // 2, (rate or 24_000) * 3)
    np.testing.assert_allclose(short, whole[: len(short)], atol=1e-5)
    assert (long[: len(whole)] == whole).all() and not long[len(whole) :].any()


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_a_header_takes_a_small_part_of_the_file(kind):
    data, lengths = encoded(np.random.default_rng(0).uniform(-1, 1, 1 << 20), 44_100, kind), []

    def read(offset, length):
        lengths.append(length)
        return data[offset : offset + length]

    assert clips.read_header(read, len(data), "").samples == 1 << 20
    assert sum(lengths) < 100_000 < len(data) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    data = sound(kind, channels=2)
    for stop in [*range(0, 120, 7), *range(120, len(data), len(data) // 23), len(data) - 1]:
        assert refusal(data[:stop])
    assert "cut short" in refusal(data[: len(data) * 9 // 10])


@pytest.mark.parametrize(
    ("kind", "mark"), [("ogg", b"OggS"), ("flac", b"\xff\xf8"), ("mp3", b"\xff\xf3")]
)
def test_a_file_that_is_cut_between_frames_is_refused(kind, mark):
    data = sound(kind)
    assert "cut short" in refusal(data[: data.rindex(mark)])


@pytest.mark.parametrize("kind", ["flac", "ogg", "opus"])
def test_one_changed_bit_is_found_where_the_format_has_checksums(kind):
    data = sound(kind)
    for at in range(200, len(data), len(data) // 17):
        assert refusal(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])


def test_a_hole_in_an_mp3_is_found(capfd):
    data = sound("mp3")
    assert "damaged at byte" in refusal(data[:1500] + bytes(800) + data[2300:])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files_are_refused_and_not_given_in_part(kind):
    for second in kind, "wav", "flac", "ogg":
        for between in b"", ID3, ID3_V1, bytes(5000):
            assert "joined" in refusal(sound(kind) + between + sound(second))


def test_long_flac_files_that_were_joined_are_refused():
    noise = np.random.default_rng(0).uniform(-1, 1, 150_000)
    for count in range(100_000, 150_000, 7001):
        assert "joined" in refusal(encoded(noise[:count], 16_000) * 2)


def test_a_wav_with_more_samples_than_it_states_is_refused():
    data = bytearray(sound("wav"))
    data[4:8], data[40:44] = struct.pack("<I", 8036), struct.pack("<I", 8000)
    assert "never finished" in refusal(bytes(data))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert "joined" in refusal(bytes(data) * 2)


@pytest.mark.parametrize("kind", ["wav", "mu-law"])
@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_chunks_and_tags_may_follow_a_wavs_samples(kind, padding):
    chunks = b"LIST\5\0\0\0INFOx" + padding + b"ID3 " + struct.pack("<I", len(ID3)) + ID3
    for end in chunks, chunks + ID3_V1, ID3, bytes(9000), b"\n", b"LIST\xff\0\0\0INFO":
        assert (decoded(sound(kind) + end) == decoded(sound(kind))).all()


def test_a_flac_may_keep_the_header_of_its_wav():
    kept = b"\2\0\0\x30riff" + sound("wav")[:44]
    assert (decoded(sound()[:42] + kept + sound()[42:]) == decoded(sound())).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>404</html>", "starts with b'<html>404"),
        (b"\0\0\0\x1cftypM4A ", "none of WAV, FLAC, MP3, Ogg"),
        (sound("wav", count=0), "no samples"),
        (encoded(np.array([0, np.nan]), 8000, "float"), "NaN"),
        ({"array": [0.5]}, "is a dict"),
        (np.zeros(4, np.float32), "not an audio file's bytes"),
    ],
    ids=range(7),
)
def test_what_is_no_clip_is_named(data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
def test_tags_change_nothing(kind):
    tagged = ID3 * 2 + bytes(100) + sound(kind) + ID3_V1
    assert (decoded(tagged) == decoded(sound(kind))).all()


@pytest.mark.parametrize("stated", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_that_was_written_to_a_pipe_is_whole(stated):
    data = bytearray(sound("wav"))
    data[4:8] = data[40:44] = struct.pack("<I", stated)
    assert (decoded(bytes(data)) == decoded(sound("wav"))).all()


def test_a_flac_that_was_written_to_a_pipe_is_counted():
    data = bytearray(sound(count=70_000))
    data[22:42] = bytes(20)
    assert (decoded(bytes(data)) == decoded(sound(count=70_000))).all()
    assert "cut short" in refusal(bytes(data[:-50]))


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 2), (32_000, 1), (22_050, 2), (8000, 1)])
def test_an_mp3_that_states_no_length_is_given_to_its_end(rate, channels):
    """Its first frames are the largest, so libsndfile's guess would be far too short."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, rate // 4)
    samples = np.concatenate([noise, tone(2 * rate, rate)]).repeat(channels).reshape(-1, channels)
    data = encoded(samples, rate, "mp3")
    bare = data[data.index(data[:2], data.index(b"LAME")) :]
    whole, found = decoded(data), decoded(bare)
    np.testing.assert_allclose(found[576 : 576 + len(whole)], whole, atol=1e-5)  # LAME's delay.
    assert "cut short" in refusal(bare[:-3])


def test_a_clip_past_the_limit_is_refused_before_it_is_decoded():
    data = bytearray(sound())
    data[22:26] = struct.pack(">I", clips.MAX_VALUES + 1)
    assert "more than 536,870,912 values" in refusal(bytes(data))
    assert len(decoded(bytes(data), seconds=0.25)) == 6000


def test_a_failed_read_is_not_taken_for_damage():
    def read(offset, length):
        if length > 100:
            raise ConnectionError("gone")
        return sound()[offset : offset + length]

    with pytest.raises(ConnectionError, match="gone"):
        clips.read_header(read, len(sound()), "")


def test_a_ctrl_c_within_libsndfile_is_not_swallowed(monkeypatch):
    class Interrupted(io.BytesIO):
        def tell(self):
            signal.raise_signal(signal.SIGINT)
            return super().tell()

    data, handler = sound(), signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(io, "BytesIO", Interrupted)
    try:
        with pytest.raises(KeyboardInterrupt):
            clips.decode(data, Audio(), "")
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def test_a_sample_has_the_rate_only_where_it_is_the_files_own():
    sample = {"left.flac": sound(), "audio": sound("wav", rate=8000), "bin": sound()}
    made = Decoding(Audio()).sample(sample)
    assert (made["left.flac_rate"], made["audio_rate"], made["bin"]) == (24_000, 8000, sound())
    assert Decoding(Audio(8000)).sample(sample).keys() == sample.keys()


def test_pictures_and_clips_share_a_sample():
    decoding = Decoding({"cover": Image(4), "song": Audio(8000, seconds=1)})
    made = decoding.sample({"cover": np.zeros((8, 8, 3), np.uint8), "song": sound()})
    assert (made["cover"].shape, made["song"].shape) == ((4, 4, 3), (8000,))
    with pytest.raises(DataError, match="decode names 'song'"):
        decoding.sample({"cover": np.zeros((8, 8, 3), np.uint8)})


def test_equal_options_have_one_key_in_every_release():
    assert (
        Decoding(Audio(16e3, seconds=30)).key == '[1, ["Audio", {"rate": 16000, "seconds": 30.0}]]'
    )


@pytest.mark.parametrize(
    "options", [{"rate": 16}, {"rate": 44.1}, {"mono": "no"}, {"seconds": 0}, {"seconds": -1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Audio(**options)
