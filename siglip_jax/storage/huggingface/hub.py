"""Talks to the Hugging Face Hub. A model there is named OWNER/NAME or OWNER/NAME@REVISION.

`huggingface_hub` is imported where it is used, because that is slow.
"""

import contextlib
import logging
import re
from pathlib import Path
from typing import Any

from etils import epath

from siglip_jax import files
from siglip_jax.errors import TransportError, UserError

# The pull request with which the Hub's own bot offers a pickled model as safetensors.
_CONVERTER, _CONVERSION = "SFconvertbot", "Adding `safetensors` variant of this model"
log = logging.getLogger(__name__)


def _cached(model: str, name: str) -> object:
    """A path; or a marker, if the file is known not to exist; or None."""
    import huggingface_hub

    repository, _, revision = model.partition("@")
    return huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)


def is_cached(model: str, name: str) -> bool:
    return isinstance(_cached(model, name), str)


def fetch(model: str, name: str) -> epath.Path | None:
    """None if the model has no such file."""
    import huggingface_hub

    # A cached model is used as it is, which needs no network.
    if (cached := _cached(model, name)) is not None:
        return epath.Path(cached) if isinstance(cached, str) else None
    repository, _, revision = model.partition("@")
    try:
        return epath.Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
    except (huggingface_hub.errors.EntryNotFoundError, OSError, ValueError) as error:
        if (
            isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError)
            # A mirror of the Hub answers with a bare 404.
            or (_status(error) == 404 and name != "config.json")
            or (name != "config.json" and not name.endswith(".safetensors") and huggingface_hub.is_offline_mode())
        ):
            return None
        raise _failure(
            error, f"{model} is not a folder here, and its {name} could not be fetched from Hugging Face"
        ) from None


def converted_copy(model: str) -> str | None:
    """The model at the commit where the Hub's bot converted its present weights, as `transformers` finds it."""
    import huggingface_hub

    if "@" in model:
        return None
    note = files.cache_folder("conversions") / files.digest(model)
    with contextlib.suppress(OSError):
        return f"{model}@{note.read_text()}"
    try:
        commit = _find_conversion(huggingface_hub.HfApi(), model)
    except _errors() as error:
        if isinstance(failure := _failure(error, f"A safetensors copy of {model} could not be looked for"), UserError):
            return None
        raise failure from None
    if commit:
        log.info("%s has only pickled weights. Using the Hub's conversion of them, at revision %s.", model, commit)
        with contextlib.suppress(OSError):  # The note only saves asking again.
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(epath.Path(note), commit)
    return commit and f"{model}@{commit}"


def _find_conversion(api: Any, model: str) -> str | None:
    present = api.list_repo_commits(model)[0].commit_id
    for offer in api.get_repo_discussions(model, discussion_type="pull_request", discussion_status="open"):
        # Anyone can open a pull request with that title, and any weights in it.
        if (offer.author, offer.title) == (_CONVERTER, _CONVERSION):
            commits = [commit.commit_id for commit in api.list_repo_commits(model, revision=offer.git_reference)]
            if commits[1:2] == [present]:
                return commits[0]
    return None


def check_can_push(repository: str) -> None:
    """What can be known without asking the Hub."""
    import huggingface_hub

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(f"--push takes a repository as OWNER/NAME, not {repository!r}.")
    if not huggingface_hub.get_token():
        raise UserError("Pushing needs a Hugging Face token that may write. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: Path, repository: str, *, public: bool) -> None:
    """As one commit. A repository that exists keeps its history, its other files and its visibility."""
    import huggingface_hub

    api = huggingface_hub.HfApi()
    additions = [huggingface_hub.CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
    try:
        api.create_repo(repository, private=not public, exist_ok=True)
        api.create_commit(repository, additions, commit_message="Export from siglip-jax")
    except _errors() as error:
        retry = f"`hf upload {repository} {folder}{' --private' * (not public)}` tries again"
        raise _failure(error, f"The export is complete, but could not be pushed ({retry})") from None


def _errors() -> tuple[type[Exception], ...]:
    """The Hub's client lets those of its HTTP library through, and which library that is depends on its version."""
    import huggingface_hub

    bases = huggingface_hub.errors.HfHubHTTPError.__mro__
    return OSError, ValueError, *(base for base in bases if base.__name__ == "HTTPError")


def _status(error: BaseException) -> int | None:
    responses = (getattr(own, "response", None) for own in (error.__cause__, error))
    return next((response.status_code for response in responses if response is not None), None)


def _failure(error: Exception, what: str) -> UserError | TransportError:
    import huggingface_hub

    status = _status(error)
    is_unreachable = status is None and (
        isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError) or not isinstance(error, OSError | ValueError)
    )
    is_transient = status in (408, 429, *range(500, 600)) or (is_unreachable and not huggingface_hub.is_offline_mode())
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return (TransportError if is_transient else UserError)(f"{what}: {reason}")
