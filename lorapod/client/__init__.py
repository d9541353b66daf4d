"""The Python client, which trains on this computer, on a serverless endpoint or on a rented pod.

`Client.prepare` turns a request into an `Offer`. `Client.submit` turns the offer into a `Job`, and the job reports
its `Status`. The client never imports torch.

A job consists of one or more runs. A run is one local process, one job in an endpoint's queue, or one pod. A driver
(`drivers/`) starts and polls a run, and `lifecycle.py` decides whether another run follows it.
"""

from lorapod.client.client import Client
from lorapod.client.job import Job
from lorapod.client.offer import Offer
from lorapod.client.request_file import load_request
from lorapod.client.status import Status
from lorapod.core.errors import JobError

__all__ = ["Client", "Job", "JobError", "Offer", "Status", "load_request"]
