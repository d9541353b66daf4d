"""Which files are listed as a job's saves, given its records and a listing."""

import pytest

from lorapod.core.errors import JobError
from lorapod.formats.records import SavedLora, StoredAttempt, StoredLora, StoredSave
from lorapod.run_state.saves import OwnRecords, list_saves

MINE = {"pixels": "mine"}
EXPERTS = ("high_noise", "low_noise")


def file(step=None, expert=None):
    return "_".join(filter(None, ["n", step and f"{step:09d}", expert])) + ".safetensors"


def save(step, *, final=False, experts=(None,), sha256="a", picks=()):
    loras = [
        StoredLora(file=file(None if final else step, expert), sha256=sha256, bytes=1, expert=expert, step=step)
        for expert in experts
    ]
    return StoredSave(step=step, final=final, loras=loras, picks=list(picks))


def attempt(claim, *saves, fingerprint=MINE, **fields):
    loras = [SavedLora.of(lora, each.step) for each in saves for lora in each.loras]
    last = saves[-1] if saves else None
    return StoredAttempt(id=str(claim), claim=claim, fingerprint=fingerprint, loras=loras, save=last, **fields)


def listed(attempts, keys, **options):
    return list_saves(OwnRecords.of("n", MINE, attempts, None), keys, **options)


def checksums(found):
    return {each.step: each.loras[0].sha256 for each in found.saves}


def test_the_latest_attempt_describes_a_step_and_a_deleted_file_is_left_out():
    attempts = [attempt(2, save(4, sha256="b"), save(6, final=True)), attempt(1, save(1), save(2), save(4))]
    found = listed(attempts, [file(2), file(4), file(), "n2_000000003.safetensors"])
    assert checksums(found) == {2: "a", 4: "b", 6: "a"}
    assert [lora.file for lora in found.loras_at(None)] == [file()]


def test_a_file_that_no_record_lists_counts_up_to_the_newest_checked_save():
    assert checksums(listed([attempt(1, save(4))], [file(2), file(4), file(6), file()])) == {2: None, 4: "a"}


def test_no_file_of_another_job_with_the_name_is_listed():
    keys = [file(2), file(4), file(6)]
    theirs = attempt(2, save(2), save(4), fingerprint={"pixels": "theirs"})
    assert listed([attempt(1, save(2)), theirs], keys).saves == []
    assert checksums(listed([attempt(1, save(2)), theirs, attempt(3, save(6))], keys)) == {6: "a"}


def test_a_save_for_resuming_is_listed_only_while_it_is_the_newest_or_the_best():
    keys = [file(step) for step in (1, 3, 4, 5)]
    saves = [save(1), save(3), save(4), save(5, picks=save(3).loras)]
    found = listed([attempt(1, *saves, temporary_steps=[1, 3, 5])], keys)
    assert list(checksums(found)) == [3, 4, 5]
    assert [lora.step for lora in found.loras] == [3]


def test_a_save_needs_both_experts():
    keys = [file(2, EXPERTS[0]), *(file(4, expert) for expert in EXPERTS)]
    (only,) = listed([attempt(1, save(2, experts=EXPERTS), save(4, experts=EXPERTS))], keys).saves
    assert [(lora.step, lora.expert) for lora in only.loras] == [(4, "high_noise"), (4, "low_noise")]


def test_an_announced_final_lora_counts_unless_it_may_still_be_an_earlier_one():
    keys = [file(6), file()]
    announced = save(8, final=True, sha256="b")
    further = attempt(2, save(6), announced_save=announced)
    assert checksums(listed([further], keys)) == {6: "a", 8: "b"}
    assert checksums(listed([further], keys[:1])) == {6: "a"}
    attempts = [attempt(1, save(6, final=True)), further]
    assert [lora.file for each in listed(attempts, keys).saves for lora in each.loras] == [file(6)]
    assert checksums(listed(attempts, keys, known=announced)) == {6: "a", 8: "b"}


def test_what_a_pod_has_recovered_follows_what_was_stored():
    keys = [file(2), f"recovered/run/{file(4)}", f"recovered/run/{file()}", f"recovered/other/{file(5)}"]
    found = listed([attempt(1, save(2))], keys, recovered={"recovered/run/": save(6, final=True)})
    assert [each.loras[0].key for each in found.saves] == keys[:3]
    assert found.loras[0].key == keys[2]


def test_a_result_and_an_error_stay_short_and_keep_the_steps_that_matter():
    saves = [save(step) for step in range(1, 300)] + [save(300, picks=save(7).loras)]
    found = listed([attempt(1, *saves)], {file(step) for step in range(1, 301)})
    steps = [each.step for each in found.for_result({"steps_done": 300, "samples": [{"step": 0}, {"step": 50}]})]
    assert steps == [7, 50, *range(203, 301)]
    with pytest.raises(JobError, match=r"no save of step 999\. Choose one of these steps: 261, .* 300, and 260 more"):
        found.loras_at(999)
