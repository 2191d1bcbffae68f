"""Resource limits on input files, so that a file that is too large is rejected before it exhausts memory."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

from wikikg_scale.errors import UserError, require
from wikikg_scale.machine.capacity import get_node_memory_limit

MAX_COMPRESSION_RATIO = 500
"""The limit on decompressed size / stored size. N-Triples, the most compressible format, reaches about 50."""
UNCHECKED_BYTES = 16 << 20
"""Decompressed sizes and memory requirements up to this are exempt from the limits."""
MAX_LINE_LENGTH = 16 << 20
HEADROOM_BYTES = 128 << 20
"""Memory reserved for parsing the next block."""


def check_compression_ratio(decompressed_bytes: int, stored_bytes: int, source_name: object) -> None:
    """Raise a UserError if a file decompresses to more than `MAX_COMPRESSION_RATIO` times its stored size."""
    require(
        decompressed_bytes <= max(UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * stored_bytes),
        f"{source_name} expands to more than {MAX_COMPRESSION_RATIO} times its size: distinct triples do not compress "
        "that well. If it is the intended file, store it without compression or dictionary encoding.",
    )


def require_memory(required_bytes: int, source_name: object) -> None:
    """Raise a UserError unless this process can allocate `required_bytes` more bytes."""
    if required_bytes <= UNCHECKED_BYTES:
        return
    import psutil  # Imported lazily, so that commands that read only small files start faster.

    usage = psutil.Process().memory_info()
    limits = {"the memory of this machine or job": (get_node_memory_limit(), usage.rss)}
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits["`ulimit -v`"] = (address_space, usage.vms)
    for name, (limit, used_bytes) in limits.items():
        require(
            used_bytes + required_bytes + HEADROOM_BYTES <= limit,
            f"There is not enough memory to read {source_name}: it needs more than {name}, {limit / 1e9:.1f} GB.",
        )


@contextmanager
def translate_memory_error(source_name: object) -> Iterator[None]:
    """Convert a MemoryError to a UserError, for allocations that fail despite `require_memory`."""
    try:
        yield
    except MemoryError:
        raise UserError(f"There is not enough memory to read {source_name}.") from None
