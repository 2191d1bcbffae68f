"""Rendezvous: the ranks discover each other before a process group exists."""

import ipaddress
import os
import socket
import time
import uuid

import torch.distributed as dist

from wikikg_scale.distributed.watchdog import LONG_TIMEOUT_FACTOR, TIMEOUT_VARIABLE, get_timeout_seconds
from wikikg_scale.errors import UserError, require

POLL_SECONDS = 0.01
ADDRESS_ADVICE = "On each node, pass torchrun a --local-addr at which the other nodes can reach that node."


def run_rendezvous() -> tuple[dist.Store, int, int]:
    """Return a store that is private to this attempt's ranks, this process's rank, and the world size."""
    is_single_node = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    if not is_single_node and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _require_reachable_master()
    store, rank, world_size = next(dist.rendezvous("env://"))
    attempt_id, addresses = _exchange_addresses(store, rank, world_size, _get_source_address(os.environ["MASTER_ADDR"]))
    if not is_single_node:
        _select_gloo_interface(addresses, rank)
    return dist.PrefixStore(attempt_id, store), rank, world_size


def _require_reachable_master() -> None:
    """Fail fast if MASTER_ADDR is unreachable, which PyTorch would retry for 30 minutes.

    One connection attempt is enough, because torchrun's store is listening before the ranks start.
    """
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        socket.create_connection((host, port), timeout=get_timeout_seconds()).close()
    except OSError as error:
        raise UserError(
            f"Rank {os.environ['RANK']} on {socket.gethostname()} cannot connect to the first node at "
            f"MASTER_ADDR={host}, MASTER_PORT={port}: {error}. {ADDRESS_ADVICE}"
        ) from None


def _exchange_addresses(store: dist.Store, rank: int, world_size: int, address: str) -> tuple[str, list[str]]:
    """Return a new attempt id, which is the same on every rank, and every rank's `address`.

    torchrun keeps its store across restarts, so fixed keys would hold the addresses of dead peers, and its restart
    count differs between nodes. Instead each rank posts a new nonce, and rank 0 replies with its own as the attempt id.
    """
    timeout = LONG_TIMEOUT_FACTOR * get_timeout_seconds()
    deadline = time.monotonic() + timeout
    nonce = uuid.uuid4().hex
    store.set(f"nonce/{rank}", nonce)
    missing_ranks = [0]
    while time.monotonic() < deadline:
        if rank == 0:
            for peer in missing_ranks:
                if store.check([f"nonce/{peer}"]):
                    store.set(f"reply/{store.get(f'nonce/{peer}').decode()}", nonce)
        if store.check([f"reply/{nonce}"]):
            attempt_id = store.get(f"reply/{nonce}").decode()
            keys = [f"address/{attempt_id}/{peer}" for peer in range(world_size)]
            store.set(keys[rank], address)
            if store.check(keys):
                return attempt_id, [x.decode() for x in store.multi_get(keys)]
            missing_ranks = [peer for peer in range(world_size) if not store.check([keys[peer]])]
        time.sleep(POLL_SECONDS * world_size)
    raise UserError(
        f"Rendezvous timeout after {timeout:g} s. Ranks that have not joined: {', '.join(map(str, missing_ranks))}. "
        f"Check the output of their nodes. If they are slow to start, increase ${TIMEOUT_VARIABLE}. "
        f"If they cannot reach this node: {ADDRESS_ADVICE}"
    )


def _get_source_address(host: str) -> str:
    """Return this node's address on the route to `host`. Connecting a UDP socket sends no packet."""
    family, socket_type, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket_type) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]


def _select_gloo_interface(addresses: list[str], rank: int) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that reaches the peers, unless the hostname resolves to a usable one.

    gloo listens on the address of the hostname, which may be 127.0.0.1. NCCL ignores the hostname and skips loopback.
    """
    routable = [x for x in (addresses[rank], *addresses) if not _is_loopback(x)]
    if "GLOO_SOCKET_IFNAME" in os.environ or not routable or _is_hostname_routable():
        return
    import psutil  # imported lazily, since few jobs need it

    local_address = _get_source_address(routable[0])
    interfaces = [
        name for name, entries in psutil.net_if_addrs().items() if any(x.address == local_address for x in entries)
    ]
    require(
        interfaces,
        f"The hostname {socket.gethostname()} resolves to no address that other nodes reach. Set GLOO_SOCKET_IFNAME.",
    )
    os.environ["GLOO_SOCKET_IFNAME"] = interfaces[0]


def _is_hostname_routable() -> bool:
    try:
        return not any(_is_loopback(str(entry[4][0])) for entry in socket.getaddrinfo(socket.gethostname(), None))
    except OSError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
