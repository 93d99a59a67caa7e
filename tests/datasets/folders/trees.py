"""Small folders, in which each file says its own path."""

import io
import json
import zipfile

from aloader import open_dataset


def content(name):
    if name.endswith((".jsonl", ".json")):
        return json.dumps({"from": name}).encode()
    return f"from\n{name}\n".encode() if name.endswith(".csv") else name.encode()


def tree(root, names, **texts):
    """A name that ends in a slash is a folder. ``labels_csv="..."`` writes ``labels.csv``."""
    files = {name: content(name) for name in names.split()}
    files |= {".".join(name.rsplit("_", 1)): text.encode() for name, text in texts.items()}
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).write_bytes(data)
    return root


def zipped(path, names, method=zipfile.ZIP_DEFLATED):
    """``names`` may be a dict of the members' bytes."""
    members = {name: content(name) for name in names.split()} if isinstance(names, str) else names
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(out.getvalue())
    return path


def origins(source, **options):
    """The file of each row."""
    return " ".join(row["from"] for row in open_dataset(source, **options))


def labelled(source, **options):
    """The classes, and each image's path and label."""
    images = open_dataset(source, decode=False, **options)
    return images.classes, {sample["image"].decode(): sample.get("label") for sample in images}
