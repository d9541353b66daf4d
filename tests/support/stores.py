"""An empty store of each kind, and a way to look into it that uses none of our code."""

import contextlib
import uuid

from botocore.exceptions import ClientError

from tests.support.hub import WRITE_TOKEN, Hub
from tests.support.proxy import Proxy

KINDS = ("folder", "s3", "hf")


@contextlib.contextmanager
def empty_store(kind, folder, s3_server=None):
    """The worker reaches S3 and the Hub through the store's `proxy`."""
    with contextlib.ExitStack() as stack:
        if kind == "folder":
            yield _Folder(folder)
        elif kind == "s3":
            yield _Bucket(s3_server, stack.enter_context(Proxy(s3_server.url)))
        else:
            hub = stack.enter_context(Hub(folder))
            yield _Repos(hub, stack.enter_context(Proxy(hub.url)))


class _View:
    """Keys are paths below `<store>/<name>/`."""

    def files(self, name="n"):
        return {key: self.read(key, name) for key in self.versions(name)}

    def checkpoints(self, name="n"):
        return sorted(int(key[7:16]) for key in self.versions(name) if key.endswith(".checkpoint"))


class _Folder(_View):
    kind, proxy = "folder", None

    def __init__(self, folder):
        self.folder, self.url, self.env = folder, str(folder), {}

    def versions(self, name="n"):
        """Each file's key, and something that changes with its content."""
        found = {}
        for root in self._roots(name):
            for pattern in ("[!.]*", "[!.]*/[!.]*"):
                with contextlib.suppress(FileNotFoundError):
                    for path in root.glob(pattern):
                        with contextlib.suppress(FileNotFoundError):
                            if path.is_file():
                                found[str(path.relative_to(root))] = (path.stat().st_mtime_ns, path.stat().st_size)
        return found

    def read(self, key, name="n"):
        for root in self._roots(name):
            with contextlib.suppress(FileNotFoundError):
                return (root / key).read_bytes()
        return None

    def write(self, key, data, name="n"):
        """None deletes it."""
        roots = self._roots(name)
        path = next((root / key for root in roots if (root / key).exists()), roots[0] / key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if data is None else path.write_bytes(data)

    def _roots(self, name):
        return [self.folder / name]


class _Repos(_Folder):
    kind, url = "hf", "hf://me/loras"

    def __init__(self, hub, proxy):
        self.hub, self.proxy = hub, proxy
        self.env = {"HF_ENDPOINT": proxy.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def versions(self, name="n"):
        with self.hub.lock:
            return super().versions(name)

    def read(self, key, name="n"):
        with self.hub.lock:
            return super().read(key, name)

    def _roots(self, name):
        return [self.hub.repo("me/loras") / name, *self.hub.repo("me").glob(f"loras-resume-*/{name}")]


class _Bucket(_View):
    kind = "s3"

    def __init__(self, server, proxy):
        self.client, self.proxy, self.bucket = server.client, proxy, f"b{uuid.uuid4().hex[:12]}"
        self.url, self.env = f"s3://{self.bucket}/my loras", server.env | {"AWS_ENDPOINT_URL": proxy.url}
        self.client.create_bucket(Bucket=self.bucket)

    def versions(self, name="n"):
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"my loras/{name}/").get("Contents", [])
        return {entry["Key"].removeprefix(f"my loras/{name}/"): entry["ETag"] for entry in found}

    def read(self, key, name="n"):
        with contextlib.suppress(ClientError):
            return self.client.get_object(Bucket=self.bucket, Key=f"my loras/{name}/{key}")["Body"].read()
        return None

    def write(self, key, data, name="n"):
        place = {"Bucket": self.bucket, "Key": f"my loras/{name}/{key}"}
        self.client.delete_object(**place) if data is None else self.client.put_object(**place, Body=data)
