"""Finds the network interface that joins a job's nodes.

Gloo and Ray would go by the machine's own name, which often resolves to a loopback address such as 127.0.1.1.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from dkd.errors import UserError

INTERFACE = "GLOO_SOCKET_IFNAME"
"""The variable in which a user, or a site's `interface`, names it."""
_MAIN_ADDRESS = "dkd/main address"


def own_address(store: dist.Store, *, is_last: bool) -> str:
    """The address at which the other nodes reach this one. Every process of the job asks, through the same store."""
    main = str(min(socket.getaddrinfo(os.environ["MASTER_ADDR"], None))[4][0])  # IPv4 sorts first.
    if is_last:  # It is on another node than the main one, so it knows that node's real address.
        store.set(_MAIN_ADDRESS, main)
    if name := os.environ.get(INTERFACE, "").partition(",")[0]:
        return _address_of(name)
    if ipaddress.ip_address(main).is_loopback:
        main = store.get(_MAIN_ADDRESS).decode()
    with socket.socket(socket.AF_INET6 if ":" in main else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((main, 1))  # This only looks up the route, and sends nothing.
        return probe.getsockname()[0]


def interface_of(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if address in (one.address for one in found)), "lo")


def _address_of(interface: str) -> str:
    known = psutil.net_if_addrs()
    found = [one for one in known.get(interface, []) if one.family in (socket.AF_INET, socket.AF_INET6)]
    if not found:
        raise UserError(
            f"The network interface {interface} has no address on {socket.gethostname()}, which has "
            f"{', '.join(known)}. Correct the site's `interface` or {INTERFACE}, or leave them unset."
        )
    return min(found, key=lambda one: one.family).address
