"""Where a dataset's bytes come from: local files, web servers and object stores, and the cache."""

from aloader.data.storage.files import File
from aloader.data.storage.finding import find_files
from aloader.data.storage.reading import read_bytes
from aloader.data.storage.settings import Storage

__all__ = ["File", "Storage", "find_files", "read_bytes"]
