"""The `delete` command."""

from lorapod.cli.terminal import ExitCode, Terminal
from lorapod.client import Client
from lorapod.client.deletion_target import find_target
from lorapod.core.errors import JobError
from lorapod.core.units import format_bytes, format_count


def run_delete(terminal: Terminal, name: str, *, endpoint: str | None, store: str | None, yes: bool) -> ExitCode:
    client = Client()
    if not yes:
        target = find_target(client.services, name, endpoint, store)
        place = target.store.url if target.store else "its store"
        terminal.info(
            f"This stops {target.name}, and deletes its LoRAs, previews, report, checkpoints and uploaded dataset "
            f"from {place} and from this computer. Your own dataset stays."
        )
        if terminal.ask("Delete it for good? [y/N]").lower() not in ("y", "yes"):
            raise JobError("invalid_request", "Nothing was deleted. To skip the question, pass --yes.")
    with terminal.spinner("Deleting the job"):
        result = client.delete(name, endpoint=endpoint, store=store)
    terminal.warn(*result["warnings"])
    size = format_bytes(result["freed_bytes"])
    files = format_count(result["deleted_files"], "file")
    terminal.answer(f"Deleted {files} of {result['job_name']}, and freed {size}.")
    terminal.answer_json(result)
    return ExitCode.DONE
