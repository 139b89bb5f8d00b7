"""Downloads from the Hugging Face hub through its own cache, with time limits and retries."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sflm_jax.errors import TransientError, UserError, first_line
from sflm_jax.runtime.retries import retrying

_TIMEOUT_SECONDS = 60


def download(repo: str, name: str, **options: Any) -> Path:
    return fetch(f"{repo}/{name}", lambda client: client.hf_hub_download(repo, name, **options))


def fetch(what: str, call: Callable[[Any], str]) -> Path:
    """Passes the `huggingface_hub` module to `call`, which returns the path it downloaded to."""
    import huggingface_hub

    def attempt() -> str:
        hooks = huggingface_hub.get_session().event_hooks["request"]
        hooks.append(_limit_time)
        try:
            return call(huggingface_hub)
        finally:
            hooks.remove(_limit_time)

    return Path(retrying(f"get {what} from the hub", attempt))


def _limit_time(request: Any) -> None:
    """The client sets no timeout when it asks for a repository's commit or its list of files."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {step: limits[step] or _TIMEOUT_SECONDS for step in limits}


@contextlib.contextmanager
def explained(what: str, local_setting: str) -> Iterator[None]:
    """Turns a failure to fetch `what` into a message that offers `local_setting`."""
    try:
        yield
    except TransientError as error:
        raise TransientError(f"{error} Without a network, set {local_setting}.") from error
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            way_out = "Free some space and run again, or set $HF_HOME to a folder on a larger disk"
        else:
            way_out = f"Check the name and $HF_TOKEN, or set {local_setting}"
        raise UserError(
            f"Cannot get {what} from the hub ({first_line(error)}). {way_out}."
        ) from error
