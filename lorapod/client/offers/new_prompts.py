"""The pointer to `generate` for a request that gives a finished job new preview prompts, which `train` would ignore."""

import contextlib
from collections.abc import Sequence

from lorapod.client.generate_command import generate_command, needs_a_picture
from lorapod.client.job_folders import JobHistory
from lorapod.client.job_needs import JobNeeds
from lorapod.client.offer import Offer
from lorapod.client.services import Services
from lorapod.config.presets import has_own_prompts
from lorapod.config.samples import previews_of
from lorapod.formats.records import MAX_PROMPT_LENGTH
from lorapod.run_state.finished import asks_for_no_more


def point_to_generate(services: Services, offers: Sequence[Offer]) -> None:
    """Warn on the offers of one job, with a command that generates its new prompts."""
    offer = offers[0]
    if not (offer.asked.get("params") or {}).keys() & {"sample_prompts", "config"}:  # Only these hold prompts.
        return
    job = JobNeeds.of({key: value for key, value in offer.asked.items() if key != "runpod"}, {})
    if not (job.params.name and has_own_prompts(job.params)):
        return
    with contextlib.closing(services.open_store(offer.store, offer.name)) as store:
        result = store.result()
    if not (result and asks_for_no_more(job.process, result)):
        return
    previewed = {preview.prompt[:MAX_PROMPT_LENGTH] for preview in result.samples}
    new = [each for each in previews_of(job.model, job.process) if each.prompt[:MAX_PROMPT_LENGTH] not in previewed]
    if not new:
        return

    name, flags = _name_and_store(services, offer)
    controls = [str(path) for path in new[0].controls if path.is_file()]
    for control in controls or (["photo.jpg"] if needs_a_picture(offer.model) else []):
        flags += ["--control", control]
    flags += {"local": [], "endpoint": ["--endpoint", offer.endpoint or ""], "pod": ["--pod", "auto"]}[offer.where]
    command = generate_command([name], [each.prompt for each in new if each.controls == new[0].controls], flags)
    for each in offers:
        each.warnings.append(
            f"{offer.name} has finished, so training it again generates none of the new prompts. To see them, run: "
            f"{command}"
        )


def _name_and_store(services: Services, offer: Offer) -> tuple[str, list[str]]:
    """Return the name and the flags that select the job in the offer's store."""
    namesakes = JobHistory(services.home).named(offer.name)
    for folder, record in reversed(namesakes):
        if record.store.url == offer.store.url and record.state == "finished":
            return folder.path.name if namesakes[1:] else offer.name, []
    return offer.name, ["--store", offer.store.url]
