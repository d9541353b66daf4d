"""What the Job tab shows of a job in the client's in-memory world."""

import re

import gradio as gr
import pytest

from lorapod.console.pages.job import JobPage
from lorapod.console.state import ConsoleState
from tests.client.worlds import FakeWorld, running_job
from tests.support import eventually
from tests.support.cloud import IMAGE
from tests.support.scores import PEAK_AT_2, score_in_quick_trainer


def test_a_kept_pod_is_shown_with_its_cost_and_is_not_started_unasked(tmp_path, monkeypatch):
    world = FakeWorld()
    monkeypatch.setenv("RUNPOD_API_KEY", "unused")
    monkeypatch.setenv("LORAPOD_IMAGE", IMAGE)
    monkeypatch.setattr(ConsoleState, "client", lambda _: world.client())
    job = running_job(world)
    world.pod_reaches("pod1", 6)
    world.poll_after(3, job)
    world.rest.stop_pod("pod1")
    world.poll_after(3, job)
    state = ConsoleState(tmp_path / "console")
    with gr.Blocks():
        page = JobPage(state)
    assert len(page.show()) == len(page.outputs)

    page.open(job.id)
    state.watcher(job.id).wait_for_files()
    summary, _, _, _, _, kept_row, *_ = values = page.show()

    assert len(values) == len(page.outputs)
    assert "only copy of a LoRA. Its volume costs $" in summary
    assert kept_row["visible"]
    assert world.rest.pods_left["pod1"].status == "EXITED"


@pytest.mark.parametrize("laptop", ["folder"], indirect=True)
def test_the_scores_are_shown_while_a_job_runs_and_its_recommended_save_is_offered(laptop, tmp_path, monkeypatch):
    score_in_quick_trainer(monkeypatch, PEAK_AT_2)
    laptop.hold_at(4)
    job = laptop.submit("local", sample_every=2)
    state = ConsoleState(tmp_path / "console")
    with gr.Blocks():
        page = JobPage(state)
    page.open(job.id)

    eventually(lambda: "save of step 2" in page.show()[0])
    curves = page.show()[7]
    assert all(text in curves for text in ("Likeness", "Copying", "Drift", "Recommended: step 2"))

    laptop.let_go()
    eventually(lambda: state.watcher(job.id).is_done)
    summary, *_, previews, _, _, _ = page.show()
    assert 'download="n_000000002.safetensors">Download the LoRA of step 2<' in summary
    assert 'download="n.safetensors">LoRA from the last step<' in summary
    assert re.findall('<figcaption class="note">(.*?)<', previews) == ["before", "step 2, recommended", "step 6"]
