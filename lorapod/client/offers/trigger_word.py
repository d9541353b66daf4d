"""The rule that a new job needs captions or a trigger word. A worker only warns, as raw requests may have neither."""

import contextlib

from lorapod.client.offers.draft import TrainingDraft
from lorapod.client.questions import Questions
from lorapod.client.services import Services
from lorapod.client.store_access import StoreAccess
from lorapod.core.advice import param_name


def require_prompt_words(services: Services, draft: TrainingDraft, store: StoreAccess, questions: Questions) -> None:
    """Ask for a trigger word if no prompt could call up the LoRA. Call this after `TrainingDraft.read_dataset`."""
    job = draft.job
    if job.process.trigger_words or job.will_caption:
        return
    if draft.dataset is None:
        if not any(dataset.default_caption for dataset in job.process.datasets):
            draft.warnings.append(
                f"Unless the dataset has captions, no prompt can call up this LoRA. Set {param_name('trigger_word')}."
            )
        return
    subjects = [dataset for dataset in draft.dataset.datasets if not dataset.settings.is_reg]
    if any(dataset.caption_of(item) for dataset in subjects for item in dataset.items):
        return
    if draft.has_chosen_name and _was_begun_without_one(services, store, job.name):
        return
    trigger_word = questions.trigger_word()
    if trigger_word:
        draft.set_trigger_word(trigger_word)


def _was_begun_without_one(services: Services, access: StoreAccess, name: str) -> bool:
    """Tell whether the store has saves of a job with no trigger word. With one, that job could not be resumed."""
    with contextlib.closing(services.open_store(access, name)) as store:
        attempts = store.attempts()
    return any(attempt.save and not attempt.fingerprint.get("trigger_word") for attempt in attempts)
