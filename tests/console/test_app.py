"""How the console's events are connected."""

from lorapod.console.app import build_app
from lorapod.console.state import ConsoleState


def test_all_that_draws_the_dataset_waits_in_one_queue(tmp_path):
    """Otherwise a slow drawing for a tab's click could bring back pictures that were removed since."""
    app = build_app(ConsoleState(tmp_path), "")

    drawing = [event for event in app.fns.values() if any(output.elem_id == "tiles" for output in event.outputs)]

    assert len(drawing) > 2
    assert len({event.concurrency_id for event in drawing}) == 1
