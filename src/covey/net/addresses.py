"""Lists and validates `host:port` addresses."""

import ipaddress
from collections.abc import Iterable

import ifaddr

_MAX_HOSTS_PER_FAMILY = 6


def get_local_hosts() -> list[str]:
    """This machine's IP addresses that another machine might reach."""
    adapter_ips = (
        ip.ip if isinstance(ip.ip, str) else ip.ip[0]
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
    )
    hosts = map(ipaddress.ip_address, dict.fromkeys(adapter_ips))
    usable = [host for host in hosts if not (host.is_loopback or (host.version == 6 and host.is_link_local))]
    v4, v6 = ([str(host) for host in usable if host.version == version] for version in (4, 6))
    return v4[:_MAX_HOSTS_PER_FAMILY] + v6[:_MAX_HOSTS_PER_FAMILY]


def get_local_addresses(port: int, network: str = "internet") -> tuple[str, ...]:
    """Return this machine's addresses at `port`, with loopback last for nodes on the same machine."""
    return format_addresses([*([] if network == "local" else get_local_hosts()), "127.0.0.1"], port)


def format_addresses(hosts: Iterable[str], port: int) -> tuple[str, ...]:
    return tuple(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in hosts)


def filter_direct_addresses(addresses: Iterable[str]) -> list[str]:
    """Return the distinct `addresses` that are a unicast IP address and a port. The input is untrusted."""
    return [address for address in dict.fromkeys(addresses) if _is_direct(address)]


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "[::1]:"))


def _is_direct(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        ip = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    is_canonical = host == (str(ip) if ip.version == 4 else f"[{ip}]") and "%" not in host
    is_valid_port = port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536
    return is_canonical and is_valid_port and not (ip.is_multicast or ip.is_unspecified)
