"""Telling sources apart, and naming them safely."""

import ipaddress
import re
from urllib.parse import urlsplit

_LINK = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]*)://")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def scheme_of(source: str) -> str | None:
    return match[1].lower() if (match := _LINK.match(source)) else None


def is_link(source: str) -> bool:
    return scheme_of(source) is not None


def is_stored(source: str) -> bool:
    """Whether it names a file that a client has put in the job's own store."""
    return scheme_of(source) == "store"


def label(source: str) -> str:
    """For messages. A link's login, query and folders can each hold its signature."""
    if scheme_of(source) in (None, "s3", "hf", "store"):
        return source.partition("?")[0] if is_link(source) else source
    try:
        return f"the link to {urlsplit(source.strip()).hostname}"
    except ValueError:
        return "the link"


def is_public(address: str) -> bool:
    """False for loopback, private, link-local and reserved addresses, also when wrapped in an IPv6 one."""
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        wrapped = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if wrapped is None:
            return ip in _GLOBAL_UNICAST and ip.is_global
        ip = wrapped
    return ip.is_global and not ip.is_multicast
