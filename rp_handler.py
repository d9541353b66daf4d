"""The RunPod serverless entry point. It never imports torch: training runs in a process of its own."""

from typing import Any

from lorapod.worker import actions
from lorapod.worker.dispatch import Actions, Worker
from lorapod.worker.hang_guard import exit_if_hung
from lorapod.worker.startup import start

ACTIONS: Actions = {
    "train": actions.train,
    "generate": actions.generate,
    "caption": actions.caption,
    "delete": actions.delete,
    "list_models": actions.list_models,
    "status": actions.status,
    "check_cache": actions.check_cache,
    "cleanup": actions.cleanup,
    "prefetch": actions.prefetch,
    "inspect": actions.inspect,
    "plan": actions.plan,
}
worker = Worker(ACTIONS)


async def handler(job: dict[str, Any]) -> dict[str, Any]:
    """Run one job from the RunPod SDK, and return its result or its failure."""
    return await exit_if_hung(worker.handle(job))


def main() -> None:
    start(handler, worker.warm_up)


if __name__ == "__main__":
    main()
