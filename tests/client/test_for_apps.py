"""What an app sends and gets back through the client: metadata, lists of links, and progress."""

from tests.support.metadata import METADATA


def _links(signature):
    return [f"https://photos.invalid/{name}.jpg?X-Amz-Signature={signature}" for name in "ab"]


def test_links_and_metadata_are_passed_on_and_make_no_second_job(world):
    offer = world.prepare("endpoint", dataset_path=_links(1), metadata=METADATA)
    job = world.client().submit(offer)

    again = world.submit("endpoint", dataset_path=_links(2), metadata={"other": 1})

    sent = offer.sent["params"]
    assert (sent["dataset_path"], sent["metadata"], offer.files, offer.dataset) == (_links(1), METADATA, {}, None)
    assert (again.id, len(world.queue.accepted)) == (job.id, 1)
    assert (job.status.metadata, job.status.fraction, job.status.previews) == (METADATA, 0, [])


def test_a_status_has_the_fraction_and_the_newest_previews(world):
    job = world.submit("endpoint", metadata=METADATA)
    previews = [{"file": f"samples/{step}.jpg", "step": step, "prompt": "a", "url": "https://a"} for step in (2, 6)]
    progress = {"phase": "training", "step": 3, "fraction": 0.54, "previews": previews[:1]}

    world.queue.jobs["job1"] = {"status": "IN_PROGRESS", "output": progress}
    running = world.poll_after(10, job)
    result = world.store.save("job1", 6, stop_reason="completed") | {"samples": previews}
    world.queue.jobs["job1"] = {"status": "COMPLETED", "output": result}
    finished = world.poll_after(10, job)

    assert (running.fraction, running.previews) == (0.54, previews[:1])
    assert (finished.fraction, finished.previews, finished.result["metadata"]) == (1, previews[1:], METADATA)


def test_a_result_that_no_worker_made_has_the_metadata(world):
    job = world.submit("endpoint", metadata=METADATA)

    job.cancel()

    assert job.wait().result["metadata"] == job.fetch()["metadata"] == METADATA
