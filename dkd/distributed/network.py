"""Finds the network interface that joins a job's nodes.

Gloo and Ray would go by the machine's own name, which often resolves to a loopback address such as 127.0.1.1.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from dkd.errors import UserError

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
"""A user, or a site's `interface`, may name the interface in this environment variable."""
_MAIN_ADDRESS_KEY = "dkd/main address"


def node_address(store: dist.Store, *, is_last: bool) -> str:
    """Returns the address at which the other nodes reach this one.

    Every process of the job must call it with the same store, and only the job's last process sets `is_last`.
    """
    *_, socket_address = min(socket.getaddrinfo(os.environ["MASTER_ADDR"], None))  # IPv4 sorts first.
    main_address = str(socket_address[0])
    if is_last:  # The last process is not on the main node, so it resolves that node's real address.
        store.set(_MAIN_ADDRESS_KEY, main_address)

    named_interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    if named_interface:
        return _address_of(named_interface)

    # The main node may resolve its own name to a loopback address. It then uses what the last process resolved.
    if ipaddress.ip_address(main_address).is_loopback:
        main_address = store.get(_MAIN_ADDRESS_KEY).decode()
    family = socket.AF_INET6 if ":" in main_address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((main_address, 1))  # This only looks up the route, and sends nothing.
        return probe.getsockname()[0]


def interface_of(address: str) -> str:
    """Returns the name of the interface that has this address, or else the loopback interface's name."""
    for name, assigned_addresses in psutil.net_if_addrs().items():
        if any(assigned.address == address for assigned in assigned_addresses):
            return name
    return "lo"


def _address_of(interface: str) -> str:
    """Returns the interface's IPv4 address, or its IPv6 address if it has only that."""
    interfaces = psutil.net_if_addrs()
    entries = [entry for entry in interfaces.get(interface, []) if entry.family in (socket.AF_INET, socket.AF_INET6)]
    if not entries:
        raise UserError(
            f"The network interface {interface} has no address on {socket.gethostname()}, which has "
            f"{', '.join(interfaces)}. Correct the site's `interface` or {INTERFACE_VARIABLE}, or leave them unset."
        )
    return min(entries, key=lambda entry: entry.family).address
