"""An S3 server on loopback. It is moto, or MinIO, which also checks signatures, if MINIO names that program."""

import logging
import socket
import subprocess
import tempfile

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import OWN_ENVIRONMENT, eventually

KEY_ID = "the-key-id"
SECRET = "the-secret-key"


class S3Server:
    def __enter__(self):
        self.name = "MinIO" if OWN_ENVIRONMENT.get("MINIO") else "moto"
        port = self._start_minio() if self.name == "MinIO" else self._start_moto()
        self.url = f"http://127.0.0.1:{port}"
        self.env = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        self.client = boto3.Session(KEY_ID, SECRET, region_name="us-east-1").client("s3", endpoint_url=self.url)
        eventually(self._answers)
        return self

    def __exit__(self, *args):
        self._stop()

    def _answers(self):
        try:
            return self.client.list_buckets()
        except (BotoCoreError, ClientError):
            return None

    def _start_moto(self):
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        self._stop = server.stop
        return server.get_host_and_port()[1]

    def _start_minio(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        folder = tempfile.TemporaryDirectory()
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": folder.name}
        process = subprocess.Popen(
            [OWN_ENVIRONMENT["MINIO"], "server", f"{folder.name}/data", "--address", f"127.0.0.1:{port}"],
            env={"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "PATH": OWN_ENVIRONMENT["PATH"], **quiet},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def stop():
            process.kill()
            process.wait()
            folder.cleanup()

        self._stop = stop
        return port
