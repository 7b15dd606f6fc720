"""`trtready cache`: describe, limit or clear the cache."""

from trtready.errors import InputError, MachineError
from trtready.option_values import mebibytes
from trtready.output.store import CacheUsage, Store


def cache(*, clear: bool = False, limit: int | str | None = None) -> CacheUsage:
    """Describe the cache, after clearing it or setting its size limit (MiB, or as in `50G`)."""
    try:
        limit_mib = None if limit is None else mebibytes(limit)
    except ValueError as error:
        raise InputError(f"--limit {limit!r}: {error}") from None
    store = Store()
    try:
        return store.manage(clear, limit_mib)
    except OSError as error:
        raise MachineError(f"cannot use the cache in {store.root}: {error.strerror}") from None
