"""Where a dataset's bytes come from: local files, web servers and object stores, and the cache."""

from aloader.storage.async_read import read_bytes
from aloader.storage.files import File
from aloader.storage.find import find_files
from aloader.storage.retries import Outage
from aloader.storage.settings import Storage

__all__ = ["File", "Outage", "Storage", "find_files", "read_bytes"]
