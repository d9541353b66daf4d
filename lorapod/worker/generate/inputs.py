"""Bringing a `generate` request's LoRAs and control pictures to this worker."""

import asyncio
from pathlib import Path

from lorapod.config.generate_params import is_data_uri
from lorapod.core.errors import JobError
from lorapod.core.files import atomic_write
from lorapod.core.urls import is_link, is_stored
from lorapod.formats.generated_folder import SHARED_NAME
from lorapod.preflight.generation.check import CheckedGeneration
from lorapod.preflight.generation.pictures import LocalFiles, control_title, local_files
from lorapod.preflight.stored_inputs import input_key
from lorapod.process.task import run_task
from lorapod.sources.controls import ControlFetchTask, fetch_controls
from lorapod.sources.inline import decode_base64
from lorapod.sources.lora import LoraFetchTask, fetch_loras
from lorapod.worker.generate.session import GenerateSession


async def fetch_inputs(session: GenerateSession, checked: CheckedGeneration) -> LocalFiles:
    """Fetch what is not a path on this worker, and check the controls. Only a link starts a process."""
    controls = checked.params.controls
    sources = [file.source for file in checked.lora_files if file.source]
    fetched = await _fetch_uploads(session, [source for source in (*controls, *sources) if is_stored(source)])
    for number, source in enumerate(filter(is_data_uri, controls)):
        fetched[source] = _write_inline(source, session.scratch_folder / f"inline-{number}")
    fetched |= await _download_controls(session, _links_among(controls))
    fetched |= await _download_loras(session, _links_among(sources))
    for file in checked.lora_files:
        if file.saved:
            fetched[file.id] = await session.kept_store.fetch_lora(session.store(file.job), file.saved)
    return await asyncio.to_thread(local_files, session.settings, checked, fetched)


def _links_among(sources: list[str]) -> list[str]:
    return [source for source in sources if is_link(source) and not is_stored(source)]


async def _fetch_uploads(session: GenerateSession, sources: list[str]) -> dict[str, Path]:
    """Download the files that a client has put in the store."""
    store = session.store(SHARED_NAME)
    keys = {source: input_key("An uploaded file", source) for source in sources}
    paths = {key: session.scratch_folder / Path(key).name for key in keys.values()}
    missing = paths.keys() - set(await store.get(paths))
    if missing:
        raise JobError("invalid_request", f"{store.job_url}/{min(missing)} does not exist. Send the files again.")
    return {source: paths[key] for source, key in keys.items()}


def _write_inline(source: str, path: Path) -> Path:
    try:
        atomic_write(path, decode_base64(source))
    except ValueError:
        message = f"{control_title(source)} is not valid. It must be data:image/png;base64, and then the file."
        raise JobError("invalid_request", message) from None
    return path


async def _download_controls(session: GenerateSession, links: list[str]) -> dict[str, Path]:
    if not links:
        return {}
    task = ControlFetchTask(links=links, folder=session.scratch_folder / "controls")
    stop = session.context.stop
    paths = await run_task(fetch_controls, task, what="The ctrl_img download", code="invalid_request", stop=stop)
    return dict(zip(links, paths, strict=True))


async def _download_loras(session: GenerateSession, links: list[str]) -> dict[str, Path]:
    if not links:
        return {}
    task = LoraFetchTask(links=links, folder=session.scratch_folder / "loras")
    paths = await run_task(fetch_loras, task, what="The LoRA download", code="weights", stop=session.context.stop)
    return dict(zip(links, paths, strict=True))
