"""The one helper process of a client's stores, against a real S3 server."""

import asyncio
import threading
from dataclasses import replace

import psutil
import pytest

from lorapod.client.sync import wait
from lorapod.stores.base import S3Account
from lorapod.stores.client import StoreClient
from lorapod.stores.server import SHARED_FLAG
from lorapod.stores.shared_connection import SharedConnection
from lorapod.stores.url import parse_store_url
from tests.support import eventually
from tests.support.proxy import HANG


def helpers():
    children = [child for child in psutil.Process().children() if child.is_running()]
    return {child.pid for child in children if SHARED_FLAG in (child.as_dict(["cmdline"])["cmdline"] or [])}


@pytest.mark.parametrize(("hung_method", "tries_of_other"), [("read", 1), ("put", 2)])
def test_a_hung_call_stalls_no_other_job_and_its_cancel_fails_none(make_store, hung_method, tries_of_other):
    store = make_store("s3")
    location = parse_store_url(store.url, "store")
    may_answer = threading.Event()

    def fault(request):
        if "/slow/" in request.path:
            may_answer.wait()
        return HANG if "/hung/" in request.path else None

    def client(name):
        return StoreClient(location, name, 0, connection=SharedConnection(location, name))

    def requests_of(name):
        return sum(f"/{name}/" in request.path for request in store.proxy.seen)

    async def main():
        earlier = helpers()
        hung = asyncio.create_task(getattr(client("hung"), hung_method)({"a": b"hung"}))
        slow = asyncio.create_task(client("slow").put({"a": b"slow"}))
        await asyncio.to_thread(eventually, lambda: requests_of("hung") and requests_of("slow"))
        await asyncio.gather(*(client(name).put({"a": name.encode()}) for name in "xyz"))
        (helper,) = helpers() - earlier

        hung.cancel()
        await asyncio.wait([hung])
        may_answer.set()
        await slow
        return helper

    store.proxy.fault = fault
    helper = wait(main())
    eventually(lambda: helper not in helpers())
    assert [store.read("a", name) for name in ("x", "y", "z", "slow")] == [b"x", b"y", b"z", b"slow"]
    assert requests_of("slow") == tries_of_other


def test_each_job_uses_its_own_keys_in_the_one_helper(make_store):
    store = make_store("s3")

    def client(key_id):
        account = S3Account(key_id=key_id, secret="secret", endpoint=store.proxy.url, public_only=False)
        location = replace(parse_store_url(store.url, "store"), account=account)
        return StoreClient(location, key_id, 0, connection=SharedConnection(location, key_id))

    earlier = helpers()
    clients = {key_id: client(key_id) for key_id in ("first", "second")}
    for key_id, each in clients.items():
        wait(each.put({"a": b"1"}))
        assert f"Credential={key_id}" in wait(each.links(["a"]))["a"]
    wait(clients["first"].erase(["a"]))
    assert [wait(each.inventory("")) for each in clients.values()] == [{}, {"a": 1}]
    assert len(helpers() - earlier) == 1


def test_a_helper_that_has_died_is_replaced(tmp_path):
    location = parse_store_url(str(tmp_path / "store"), "store")
    store = StoreClient(location, "n", 30, connection=SharedConnection(location, "n"))
    wait(store.put({"a": b"1"}))
    for pid in helpers():
        psutil.Process(pid).kill()
    assert wait(store.read(["a"])) == {"a": b"1"}
