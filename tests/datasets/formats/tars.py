"""Making tar files for tests."""

import io
import tarfile


def tar_bytes(members, format=tarfile.GNU_FORMAT):
    """``members`` are pairs: a name, and bytes or a dict of a ``TarInfo``'s attributes."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format, encoding="utf-8") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            attributes = content if isinstance(content, dict) else {"data": content}
            data = attributes.get("data", b"")
            for key in attributes.keys() - {"data"}:
                setattr(info, key, attributes[key])
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write_tar(path, members, format=tarfile.GNU_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, format))
    return path


def write_shard(path, numbers, size=10):
    """A sample for each number. Its ``bin`` is ``size`` bytes long."""
    members = []
    for sample in samples_for(numbers, size):
        members += [(f"{sample['__key__']}.bin", sample["bin"])]
        members += [(f"{sample['__key__']}.cls", b"%d" % sample["cls"])]
    return write_tar(path, members)


def samples_for(numbers, size=10):
    return [{"__key__": f"{n:04}", "bin": bytes([n % 256]) * size, "cls": n} for n in numbers]


def everything(dataset):
    return [dataset[index] for index in range(len(dataset))]
