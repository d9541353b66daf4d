"""Training from Python: here, on a serverless endpoint or on a rented pod. It never imports torch."""

from lorapod.client.client import Client
from lorapod.client.job import Job
from lorapod.client.offer import Offer
from lorapod.client.request_file import load_request
from lorapod.client.status import Status
from lorapod.core.errors import JobError

__all__ = ["Client", "Job", "JobError", "Offer", "Status", "load_request"]
