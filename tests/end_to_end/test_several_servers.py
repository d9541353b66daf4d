"""The parts for apps together, with the real worker and real stores. Each step is taken by a server with a new home."""

import pytest

from lorapod.client import Client, JobError
from tests.end_to_end.test_delete import left_on_workers
from tests.support import eventually
from tests.support.contract import validator
from tests.support.laptop import steps_in
from tests.support.link_site import Site
from tests.support.marks import marked_files, marked_photos

METADATA = {"customer": "007"}


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["s3", "hf"], indirect=True)
def test_a_list_of_links_fails_is_signed_again_is_taken_over_and_is_deleted(laptop):
    marks = marked_photos(laptop.folder / "photos")
    files = {path.name: path.read_bytes() for path in sorted((laptop.folder / "photos").iterdir())}
    laptop.endpoint.settings["env"] |= {"LORAPOD_ALLOW_PRIVATE_URLS": "1"}
    laptop.hold_at(3)

    def submit(server, links):
        client = Client(server)
        return client.submit(client.prepare(laptop.request(dataset_path=links, metadata=METADATA), endpoint="abc123"))

    with Site() as site:
        failure = submit("first", site.links(files | {"1.png": None}, "old")).wait().result
        validator("train", "failure").validate(failure)
        assert ([file["index"] for file in failure["files"]], failure["metadata"]) == ([2], METADATA)
        assert left_on_workers(laptop) == []

        submit("second", site.links(files, "new"))
        job = Client("third").job("n", endpoint="abc123")
        assert job.status.metadata == METADATA
        eventually(lambda: job.refresh().previews and job.status.step)
        assert 0.1 < job.status.fraction < 1
        assert job.status.previews[0]["url"]
        assert submit("fourth", site.links(files, "newer")).status.state == "running"
        laptop.let_go()
        status = job.wait()

    validator("train", "result").validate(status.result)
    assert (status.fraction, len(laptop.endpoint.accepted)) == (1, 2)
    assert steps_in(job.fetch()["loras"][0]["path"]) == 6
    assert left_on_workers(laptop) == []

    validator("delete", "result").validate(Client("third").delete("n", endpoint="abc123"))
    with pytest.raises(JobError, match="has no job named n"):
        Client("fifth").handle_webhook({"id": status.runpod_id}, endpoint="abc123")
    assert laptop.store.files() == {}
    assert [name for name in marked_files(laptop.folder, marks) if not name.startswith("photos/")] == []


@pytest.mark.long
@pytest.mark.parametrize("laptop", ["s3", "hf"], indirect=True)
def test_another_server_deletes_a_running_job_that_is_being_followed(laptop):
    laptop.hold_at(3)
    job = laptop.submit("endpoint")
    laptop.wait_for_checkpoint(2)

    Client("second").delete("n", endpoint="abc123")
    assert job.wait().state == "stopped"
    assert (laptop.store.files(), len(laptop.endpoint.accepted)) == ({}, 1)
