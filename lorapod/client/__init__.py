"""The Python client, which trains on this computer, on a serverless endpoint or on a rented pod.

`Client.prepare` turns a request into an `Offer`. `Client.submit` turns the offer into a `Job`, and the job reports
its `Status`. `AsyncClient` and `AsyncJob` do the same for asyncio. The client never imports torch.

A job consists of one or more runs. A run is one local process, one job in an endpoint's queue, or one pod. A driver
(`drivers/`) starts and polls a run, and `lifecycle.py` decides whether another run follows it.
"""

from lorapod.client.async_client import AsyncClient
from lorapod.client.async_job import AsyncJob
from lorapod.client.captioning.run import CaptionOffer
from lorapod.client.client import Client
from lorapod.client.deploy import Deployment
from lorapod.client.doctor import Check
from lorapod.client.job import Job
from lorapod.client.job_records import State, Where
from lorapod.client.offer import Offer
from lorapod.client.progress import Glimpse
from lorapod.client.request_file import load_request
from lorapod.client.status import Status
from lorapod.core.errors import ErrorCode, JobError
from lorapod.core.results import Result

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "CaptionOffer",
    "Check",
    "Client",
    "Deployment",
    "ErrorCode",
    "Glimpse",
    "Job",
    "JobError",
    "Offer",
    "Result",
    "State",
    "Status",
    "Where",
    "load_request",
]
