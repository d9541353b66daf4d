"""An HTTP transport that connects only to public addresses, so that a link cannot reach the worker's network."""

import contextlib
import socket
import ssl

import httpx2

from lorapod.core import urls
from lorapod.sources.folder import SourceError


class PrivateAddressError(SourceError):
    """A link that only a worker with LORAPOD_ALLOW_PRIVATE_URLS follows."""


class PublicOnlyTransport(httpx2.HTTPTransport):
    """A transport that resolves each request's host itself, checks the addresses, and connects to one of those.

    The name is not resolved a second time, so it cannot change to a private address after the check. No proxy is used.
    """

    def __init__(self, verify: ssl.SSLContext) -> None:
        # The pool knows a connection only by its address. Reusing one for another host would skip the check of that
        # host's certificate.
        super().__init__(verify=verify, limits=httpx2.Limits(max_keepalive_connections=0))

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        *addresses, last_address = _public_addresses_of(request.url)
        for address in addresses:
            with contextlib.suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return super().handle_request(_sent_to(address, request))
        return super().handle_request(_sent_to(last_address, request))


def _public_addresses_of(url: httpx2.URL) -> list[str]:
    """Return the addresses of the URL's host. Raise if any of them is not public."""
    records = socket.getaddrinfo(url.raw_host.decode("ascii"), url.port, type=socket.SOCK_STREAM)
    addresses = [str(socket_address[0]) for *_, socket_address in records]
    if not all(map(urls.is_public, addresses)):
        raise PrivateAddressError(
            "leads to a loopback, private or link-local address. Use a public link, or set the worker's "
            "LORAPOD_ALLOW_PRIVATE_URLS=1"
        )
    return addresses


def _sent_to(address: str, request: httpx2.Request) -> httpx2.Request:
    """Return a copy of the request that goes to `address`. The Host header and TLS still use the host's name."""
    return httpx2.Request(
        request.method,
        request.url.copy_with(host=address),
        headers=request.headers,
        stream=request.stream,
        extensions={**request.extensions, "sni_hostname": request.url.raw_host.decode("ascii")},
    )
