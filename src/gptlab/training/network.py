"""The network interface over which a job's ranks reach each other.

By default, gloo listens on whatever the host's name resolves to, which is often loopback.
"""

import os
import socket
from ipaddress import ip_address
from urllib.parse import urlparse

import psutil
from torch.distributed import Store

from gptlab.training.placement import Placement

LOOPBACK = "127.0.0.1"


def find_network_interface(placement: Placement, store: Store) -> str:
    url = urlparse(placement.meeting)
    host = os.environ["MASTER_ADDR"] if url.scheme == "env" else url.hostname
    address = _find_local_address(host or LOOPBACK)
    store.set(f"gptlab/address/{placement.rank}", address)
    if ip_address(address).is_loopback:  # the first node uses its route to another rank
        peers = (store.get(f"gptlab/address/{rank}").decode() for rank in range(placement.ranks))
        peer = next((peer for peer in peers if not ip_address(peer).is_loopback), LOOPBACK)
        address = _find_local_address(peer)
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(e.address == address for e in entries))


def _find_local_address(host: str) -> str:
    """Return the local address on the route to `host`. Connecting a UDP socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
