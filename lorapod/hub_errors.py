"""When the Hub fails: how long huggingface_hub waits, and its exceptions as messages that say what to do."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_raise_for_status, set_client_factory
from huggingface_hub.utils import build_hf_headers, http_backoff, validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils._http import default_client_factory

from lorapod.errors import JobError, is_disk_full
from lorapod.redact import hf_token

SILENT_SECONDS = 90
_TOKEN_GOES = "set HF_TOKEN in the worker's environment (on RunPod, the endpoint's environment variables)"


@functools.cache
def limit_waits(on_reply: Callable[[Any], None] | None = None) -> None:
    """The library waits for ever on a silent server, and its listings override a client's own limit. After a failed
    connection it makes a new client, so the hooks go into its factory."""

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {step: seconds or SILENT_SECONDS for step, seconds in limits.items()}

    def new_client() -> Any:
        client = default_client_factory()
        client.event_hooks["request"].append(limit)
        client.event_hooks["response"] += filter(None, [on_reply])
        return client

    set_client_factory(new_client)


def commit_of(repo: str, kind: Literal["model", "dataset"], revision: str) -> str:
    """The library's `repo_info` gives up at the first 429 or 5xx, where its listings and downloads try again."""
    validate_repo_id(repo)
    url = f"{constants.ENDPOINT}/api/{kind}s/{repo}/revision/{quote(revision, safe='')}"
    reply = http_backoff("GET", url, headers=build_hf_headers(), max_retries=3)
    hf_raise_for_status(reply)
    return reply.json().get("sha") or revision


@contextlib.contextmanager
def hub_errors(repo: str, code: Literal["weights", "dataset"]) -> Iterator[None]:
    limit_waits()
    try:
        yield
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        what = "branch, tag or commit" if isinstance(error, errors.RevisionNotFoundError) else "file"
        raise JobError(code, f"{repo} has no such {what}: correct the link.") from None
    except errors.GatedRepoError:
        state = "the account behind this worker's token has no access" if hf_token() else "this worker has no token"
        page = f"https://huggingface.co/{'datasets/' if code == 'dataset' else ''}{repo}"
        raise JobError(
            code,
            f"{repo} is gated and {state}: accept its terms at {page}, and {_TOKEN_GOES} to a token of that "
            "account that may read gated repos.",
        ) from None
    except errors.RepositoryNotFoundError:
        local = " is not a folder on this machine, and" if code == "weights" else ":"
        raise JobError(
            code, f"{repo}{local} the Hub has no such repo or it is private: correct the name, or {_TOKEN_GOES}."
        ) from None
    except Exception as error:
        if isinstance(error, JobError) or is_disk_full(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise JobError(
            code,
            f"{repo} could not be downloaded ({type(error).__name__}: {cause}): check the network and HF_TOKEN, "
            "then send the job again.",
        ) from error
