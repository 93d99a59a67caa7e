"""The tests here use the servers and the cache folder of the storage tests."""

from tests.storage.conftest import (  # noqa: F401
    _moto,
    _obstore_has_made_its_process_wide_descriptors,
    bucket,
    cache_dir,
    web,
)
