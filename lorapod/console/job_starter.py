"""The only place where the console starts a new training job."""

import threading

from lorapod.client import Client, Job
from lorapod.client.earlier_jobs import EarlierJobs
from lorapod.console.job_review import JobInputs, JobReview
from lorapod.console.shown_offers import ShownOffers


class JobStarter:
    """The offers that the tabs show. Starts take turns, so that each sees the job that the one before has made."""

    def __init__(self) -> None:
        self._reviews = ShownOffers[JobReview]()
        self._lock = threading.Lock()
        self._being_sent: JobInputs | None = None

    def show(self, tab: str, review: JobReview, inputs: JobInputs) -> str:
        """Keep a review that is ready, and return the token with which its tab can start the job."""
        return self._reviews.show(tab, review, inputs)

    def is_sending(self, inputs: JobInputs) -> bool:
        """Return whether this job's files are being uploaded. Until that ends, the job has no record."""
        return self._being_sent == inputs

    def start(self, client: Client, tab: str, token: str, inputs: JobInputs) -> Job | None:
        """Submit the offer that the tab has shown. A remote job is billed from here on.

        If this job is in progress already, return it. If what the tab has shown is no longer true, return None.
        """
        with self._lock:
            shown = self._reviews.take(tab, token, inputs)
            earlier = EarlierJobs(client.services)
            same_job = earlier.same_as(inputs.request, inputs.where)
            if same_job and not same_job.status.has_ended:
                return same_job
            if shown is None or shown.offer is None:
                return None
            has_new_twin = same_job and not (shown.same_job and shown.same_job.id == same_job.id)
            has_new_neighbour = earlier.unended_ids() - {status.job_id for status in shown.others}
            if has_new_twin or has_new_neighbour or earlier.named(shown.offer.name):
                return None

            self._being_sent = inputs
            try:
                return client.submit(shown.offer)
            finally:
                self._being_sent = None
