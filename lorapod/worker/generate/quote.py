"""The `plan` action for a `generate` request. It reads the jobs' records, and fetches and writes nothing."""

import asyncio

from lorapod.config.generate_request import GenerateRequest
from lorapod.core.results import Result
from lorapod.hardware.gpu_table import find_gpu_spec
from lorapod.hardware.machine import assumed_machine
from lorapod.preflight.generation.quote import generation_device, quote_generation
from lorapod.worker.context import Context
from lorapod.worker.dry_run import price_for_quote
from lorapod.worker.generate.place import choose_place
from lorapod.worker.generate.run import check_with_jobs


async def plan(request: GenerateRequest, context: Context) -> Result:
    """Quote the request for the GPU that it names, or else for this worker with the model that it has loaded."""
    settings = context.settings
    gpu = request.params.gpu
    checked = await check_with_jobs(request, choose_place(request.params, context), context)
    if gpu is None:
        device, _ = generation_device(checked)
        machine = await context.warm.idle_machine(device)
    else:
        machine = assumed_machine(find_gpu_spec(gpu), 1)
    price, warnings = await price_for_quote(settings, machine, is_named=gpu is not None)
    generator = context.warm.generator if gpu is None else None
    quote = await asyncio.to_thread(quote_generation, settings, checked, machine, price, generator=generator)
    return quote | {"warnings": quote["warnings"] + warnings}
