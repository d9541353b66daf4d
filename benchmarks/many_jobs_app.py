"""The app that `benchmarks.many_jobs` measures. After each stage it writes a mark, and waits for a line of input."""

import asyncio
import json
import sys
import time
from pathlib import Path

from lorapod.client import AsyncClient, AsyncJob, Offer
from lorapod.core.files import atomic_write


async def watch_loop(delays: list[float]) -> None:
    while True:
        started = time.monotonic()
        await asyncio.sleep(0.1)
        delays.append(time.monotonic() - started - 0.1)


async def main(count: int, staged: int, dataset: str, marks: Path) -> None:
    started: list[object] = []
    sys.addaudithook(lambda event, arguments: started.append(arguments) if event == "subprocess.Popen" else None)
    delays = [0.0]
    watcher = asyncio.create_task(watch_loop(delays))

    async def mark(name: str, report: object = None) -> None:
        atomic_write(marks / name, json.dumps(report).encode())
        await asyncio.to_thread(sys.stdin.readline)

    async def prepare(number: int) -> Offer:
        params = {"name": f"customer-{number}", "dataset_path": dataset.format(number), "trigger_word": "ohwx"}
        return await client.prepare({"model": "zimage_turbo", "params": params}, endpoint="app")

    async def start(number: int) -> AsyncJob:
        return await client.submit(await prepare(number))

    async with AsyncClient() as client:
        await mark("imported")
        jobs = await asyncio.gather(*map(start, range(count)))
        await mark("started")
        statuses = await asyncio.gather(*(job.wait() for job in jobs))
        finished = sum(status.state == "finished" for status in statuses)
        await mark("followed", {"finished": finished, "started": len(started), "longest_delay": max(delays)})

        offers = await asyncio.gather(*map(prepare, range(count, count + staged)))
        await mark("prepared")
        await asyncio.gather(*map(client.submit, offers))
        await mark("submitted")
    watcher.cancel()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])))
