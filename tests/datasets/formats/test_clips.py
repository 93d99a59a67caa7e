"""Audio in folders, tar shards and tables: the samples, their lengths, and damaged files."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import aloader
from aloader import Audio, AudioFolder, DataError, Loader, open_dataset
from aloader.cli import main
from aloader.media import images
from aloader.media.audio import clips
from tests.datasets.formats.tars import write_tar
from tests.media.sounds import sound, tone
from tests.resuming import assert_resumes

CLIPS = {
    "a.wav": sound("wav", 6000),
    "b.flac": sound("flac", 11_025, 44_100, 2),
    "c.mp3": sound("mp3", 12_000),
    "d.ogg": sound("ogg", 18_000),
}
LENGTHS, RATES, RATE = [4000, 4000, 8000, 12_000], [24_000, 44_100, 24_000, 24_000], 16_000
TEXTS = ["one", "007", "naïve, so", "four"]


def files(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def as_folder(path, contents):
    rows = "".join(f'clips/{name},"{text}"\n' for name, text in zip(contents, TEXTS, strict=True))
    files(path / "data/clips", contents)
    return files(path / "data", {"metadata.csv": f"file_name,txt\n{rows}".encode()}), {}


def as_zip(path, contents):
    return shutil.make_archive(path / "data", "zip", as_folder(path, contents)[0]), {}


def as_tar(path, contents):
    texts = {f"{name[0]}.txt": text.encode() for name, text in zip(contents, TEXTS, strict=True)}
    write_tar(path / "a.tar", sorted((contents | texts).items()))
    return path / "a.tar", {"columns": ["audio;wav;flac;mp3;ogg", "txt"]}


def table_of(contents):
    features = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
    stored = [{"bytes": data, "path": name} for name, data in contents.items()]
    return pa.table({"audio": stored, "txt": TEXTS}, metadata=features)


def as_parquet(path, contents):
    pq.write_table(table_of(contents), path / "a.parquet", 3)
    return path / "a.parquet", {}


def as_arrow(path, contents):
    pyarrow.feather.write_feather(table_of(contents), path / "a.arrow", "uncompressed")
    return path / "a.arrow", {}


@pytest.fixture(params=[as_folder, as_zip, as_tar, as_parquet, as_arrow])
def opened(request, tmp_path):
    def open_them(contents=CLIPS, decode=Audio(RATE)):  # noqa: B008
        source, options = request.param(tmp_path, contents)
        return open_dataset(source, decode=decode, **options)

    return open_them


def test_clips_come_with_their_texts_at_the_rate_asked_for(opened):
    dataset = pickle.loads(pickle.dumps(opened()))
    assert [sample["txt"] for sample in dataset] == dataset.column("txt").tolist() == TEXTS
    for sample, length, loudness in zip(dataset, LENGTHS, [1, 0.75, 1, 1], strict=True):
        assert sample["audio"].dtype == np.float32 and "audio_rate" not in sample
        assert np.abs(sample["audio"] - loudness * tone(length, RATE))[1000:-1000].max() < 0.03
    assert [sample["audio"] for sample in dataset.with_decode(False)][1] in (
        CLIPS["b.flac"],
        {"bytes": CLIPS["b.flac"], "path": "b.flac"},
    )


def test_without_a_rate_each_sample_says_its_own(opened):
    dataset = opened(decode=Audio())
    assert [sample["audio_rate"] for sample in dataset] == RATES
    assert dataset.column("audio_rate").tolist() == RATES


def test_lengths_are_read_with_no_decoding(opened, monkeypatch):
    dataset = opened()
    monkeypatch.setattr(clips, "decode", None)
    assert dataset.lengths("audio").tolist() == LENGTHS
    assert (dataset[2:] + dataset[:1]).lengths("audio").tolist() == [8000, 12_000, 4000]
    assert dataset.with_decode({"audio": Audio()}).lengths("audio")[1] == 11_025
    assert dataset.with_decode(Audio(RATE, seconds=2)).lengths("audio").tolist() == [32_000] * 4
    with pytest.raises(ValueError, match="flac"):
        dataset.with_decode(False).lengths("flac")


def test_a_damaged_file_is_a_bad_sample_with_its_path(opened):
    dataset = opened(CLIPS | {"a.wav": CLIPS["a.wav"][:-9], "b.flac": CLIPS["b.flac"][:-9]})
    with pytest.warns(UserWarning, match=r"1 of 4 audio files can't be read.*a\.wav.*cut short"):
        assert dataset.lengths("audio").tolist() == [0, *LENGTHS[1:]]
    with pytest.raises(DataError, match=r"b\.flac': it is cut short"):
        dataset[1]
    loader = Loader(dataset, 4, collate=aloader.pad_collate(), workers=0, on_error="skip")
    with loader:
        assert [batch["txt"] for batch in loader] == [TEXTS[2:]]


def test_other_options_are_prepared_apart(opened):
    dataset = opened()
    for rate in 8000, RATE:
        stored = dataset.with_decode(Audio(rate)).prepare(key="clips", workers=0)
        assert stored.lengths("audio").tolist() == [n * rate // RATE for n in LENGTHS]


def test_duration_buckets_keep_to_their_seconds_and_resume(tmp_path):
    counts = [*range(400, 8000, 400)]
    files(tmp_path, {f"{count:05}.flac": sound("flac", count, 8000) for count in counts})
    dataset = open_dataset(tmp_path, decode=Audio(RATE))

    def loader(workers=0, **options):
        seconds = dataset.lengths("audio") / RATE
        batches = aloader.TokenBatches(seconds, 2.0, max_rows=4, shuffle=True)
        collate = aloader.pad_collate(lengths=True)
        return Loader(dataset, batch_sampler=batches, collate=collate, workers=workers, **options)

    with loader(1) as whole:
        batches = [batch["audio"] for batch in whole]
    assert sorted(n for _, lengths in batches for n in lengths) == [2 * n for n in counts]
    assert all(values.size <= 2 * RATE and len(values) <= 4 for values, _ in batches)
    assert_resumes(loader, [[3]], epochs=2)


def test_folders_give_labels_and_splits(tmp_path, capfd):
    names = "train/no/1.WAV", "train/yes/1.flac", "test/yes/2.opus", "train/yes/._1.flac"
    files(tmp_path, dict.fromkeys(names, sound()) | {"README.md": b"Words"})
    test = open_dataset(tmp_path, split="test")
    assert (type(test), test.classes, test[0]["label"]) == (AudioFolder, ["no", "yes"], 1)
    assert test[0]["audio_rate"] == 24_000
    assert main(["inspect", str(tmp_path), "--json", "-o", "decode=Audio(8000)"]) == 0
    facts = json.loads(capfd.readouterr().out)
    assert (facts["format"], facts["class_counts"]) == ("audio", [1, 1])
    assert "decode=aloader.Audio(rate=8000)" in facts["python"]


def test_a_file_that_is_gone_has_no_length(tmp_path):
    dataset = AudioFolder(files(tmp_path, CLIPS), decode=Audio(RATE))
    (tmp_path / "c.mp3").unlink()
    with pytest.warns(UserWarning, match=r"can't read .*c\.mp3"):
        assert dataset.lengths("audio").tolist() == [4000, 4000, 0, 12_000]


def test_a_bucket_is_read_as_a_local_folder_is(tmp_path, bucket):
    bucket.upload(as_folder(tmp_path, CLIPS)[0], "data/")
    dataset = open_dataset(
        f"{bucket.url}/data/", decode=Audio(RATE), storage_options=bucket.options
    )
    assert dataset.lengths("audio").tolist() == LENGTHS
    with Loader(dataset, 4, collate=aloader.pad_collate(lengths=True), workers=0) as loader:
        [batch] = loader
    assert (batch["audio"].lengths.tolist(), batch["txt"]) == (LENGTHS, TEXTS)


def test_a_tars_clips_are_found_by_extension_and_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "LONG_FILE", 100)  # A long picture's header is checked first.
    members = [("a.flac", sound()), ("a.jpg", b"left alone"), ("b.txt", b"no clip")]
    write_tar(path := tmp_path / "a.tar", members)
    assert open_dataset(path, columns=["flac"])[0]["flac"] == sound()
    dataset = open_dataset(path, decode=Audio(8000))
    assert (dataset[0]["flac"].shape, dataset[0]["jpg"]) == ((8000,), b"left alone")
    assert dataset.lengths("flac").tolist() == [8000, 0]
    with pytest.raises(ValueError, match="'wav'"):
        dataset.lengths("wav")
    with pytest.raises(ValueError, match=r"no field .* there are \['jpg'\]"):
        open_dataset(path, columns=["jpg"], decode=Audio())


def test_a_column_of_plain_bytes_is_decoded_by_name(tmp_path):
    pq.write_table(pa.table({"speech": [sound(), None]}), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="no column is marked as holding audio"):
        open_dataset(path, decode=Audio())
    dataset = open_dataset(path, decode={"speech": Audio(8000)})
    assert dataset[0]["speech"].shape == (8000,) and dataset.lengths("speech").tolist() == [8000, 0]
    with pytest.raises(DataError, match="row 1: can't decode 'speech': it is missing"):
        dataset[1]


@pytest.mark.parametrize("decode", [aloader.Image(8), {"image": Audio()}, "wav"])
def test_a_folder_of_clips_takes_no_other_decoder(tmp_path, decode):
    with pytest.raises(TypeError, match="decode must be True, False"):
        AudioFolder(files(tmp_path, CLIPS), decode=decode)
