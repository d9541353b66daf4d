"""huggingface_hub's exceptions, as messages that say what to do."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from huggingface_hub import errors

from lorapod.core.errors import JobError, is_disk_full
from lorapod.core.redact import hf_token
from lorapod.hub.timeouts import limit_waits

_TOKEN_GOES = "set HF_TOKEN in the worker's environment (on RunPod, the endpoint's environment variables)"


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
