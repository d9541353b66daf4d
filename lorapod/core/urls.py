"""Helpers to tell links from paths, to keep a link's secrets out of messages, and to recognise private addresses."""

import ipaddress
import logging
import re
from urllib.parse import urlsplit

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+)://")  # a single letter is a drive, as in C://photos
_LOGIN = re.compile(r"(?<=://)[^/]*@")
# The keys of a query that S3, Google Cloud Storage, CloudFront and Azure write anew whenever they sign a link.
_SIGNATURE_KEY = re.compile(
    r"x-(amz|goog)-(algorithm|credential|date|expires|signedheaders|signature|security-token)"
    r"|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires|sig|st|se|skt|ske",
    re.IGNORECASE,
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def scheme_of(source: str) -> str | None:
    """Return a link's scheme in lower case, or None for a path."""
    match = _SCHEME.match(source)
    return match[1].lower() if match else None


def is_link(source: str) -> bool:
    return scheme_of(source) is not None


def is_stored(source: str) -> bool:
    """Return whether the source names a file that a client has put in the job's own store."""
    return scheme_of(source) == "store"


def label(source: str) -> str:
    """Return a name for the source that is safe to show in a message.

    A web link is named by its host alone, because its login, query and folders can each hold its signature.
    """
    scheme = scheme_of(source)
    if scheme is None:
        return source
    if scheme == "links":
        return "the list of links"
    if scheme in ("s3", "hf", "store"):
        return source.partition("?")[0]
    try:
        return f"the link to {urlsplit(source.strip()).hostname}"
    except ValueError:
        return "the link"


def without_query(link: str) -> str:
    """Return a web link without its login, its query and its fragment."""
    return _LOGIN.sub("", re.split(r"[?#]", link.strip(), maxsplit=1)[0], count=1)


def without_signature(link: str) -> str:
    """Remove a cloud's signature from a link. The rest of the query stays, because it may be what names the file."""
    address, _, query = link.partition("?")
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&")]
    if not any(key == "sig" or key.endswith("signature") for key, _ in pairs):
        return link
    return f"{address}?{'&'.join(pair for key, pair in pairs if not _SIGNATURE_KEY.fullmatch(key))}"


def silence_http_logs() -> None:
    """Stop the HTTP libraries from logging each request. Call this before sending a request to a secret URL.

    They log whole URLs and headers, and importing RunPod's SDK can make the root logger print them.
    """
    for library in ("httpx2", "httpcore2"):
        logging.getLogger(library).setLevel(logging.WARNING)


def is_public(address: str) -> bool:
    """Return False for a loopback, private, link-local or reserved address, even inside an IPv6 address."""
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        embedded = _embedded_ipv4(ip)
        if embedded is None:
            return ip in _GLOBAL_UNICAST and ip.is_global
        ip = embedded
    return ip.is_global and not ip.is_multicast


def _embedded_ipv4(ip: ipaddress.IPv6Address) -> ipaddress.IPv4Address | None:
    if ip in _NAT64:
        return ipaddress.IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour
