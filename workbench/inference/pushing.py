"""Uploads a finished export to a repository on Hugging Face, which is private unless told otherwise."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from workbench.errors import WorkbenchError

_FLAG = "--push"
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_LOADED_FIRST = (
    "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json",
    "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
"""Files of an earlier model that transformers could load in place of the export's."""


@dataclass(frozen=True)
class Repository:
    """Where an export is uploaded."""

    name: str
    """With its owner, as in `owner/model`."""
    is_public: bool


@contextmanager
def _explaining(what: str, fix: str, exit_code: int = 2) -> Iterator[None]:
    try:
        yield
    except WorkbenchError as error:
        raise WorkbenchError(error.message, where=_FLAG, fix=error.fix or fix, exit_code=exit_code) from None
    except Exception as error:  # the Hub's client, its HTTP library and its uploader each have their own
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = getattr(error, "server_message", None) or lines[0]
        raise WorkbenchError(f"{what}: {cause[:300]}", where=_FLAG, fix=fix, exit_code=exit_code) from None


def _existing(api: HfApi, repository: Repository) -> ModelInfo | None:
    """Describe the repository, if it exists. Raise if others can see it and should not, or the reverse."""
    try:
        info = api.model_info(repository.name)
    except HfHubHTTPError as error:
        if error.response.status_code == HTTPStatus.NOT_FOUND:
            return None
        raise
    # Changing that is left to the user: it would hide, or publish, all that the repository already holds.
    if not info.private and not repository.is_public:
        fix = "Add --public to publish the export there, or name another repository."
        raise WorkbenchError(f"{repository.name} exists and is public", fix=fix)
    if info.private and repository.is_public:
        fix = "Leave out --public, or make it public in its settings first."
        raise WorkbenchError(f"{repository.name} exists and is private", fix=fix)
    return info


def check_repository(name: str, is_public: bool) -> Repository:
    """Raise if an upload to `name` is bound to fail or would be seen by the wrong people. Nothing is made."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        fix = "Write NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        raise WorkbenchError(f"{name[:100]!r} is not a repository's name", where=_FLAG, fix=fix) from None
    if get_token() is None:
        raise WorkbenchError("you are not logged in to Hugging Face", where=_FLAG, fix=_LOG_IN)

    api = HfApi()
    with _explaining("cannot log in to Hugging Face", f"Check the connection. {_LOG_IN}"):
        account = api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise WorkbenchError("your token may only read", fix=_LOG_IN)
        owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
        repository = Repository(name if "/" in name else f"{owners[0]}/{name}", is_public)
        owner = repository.name.partition("/")[0]
        if owner.lower() not in map(str.lower, owners):
            message = f"{owner} is neither you nor one of your organizations"
            raise WorkbenchError(message, fix=f"Use one of: {', '.join(owners)}.")
        _existing(api, repository)
    return repository


def push(folder: Path, repository: Repository) -> str:
    """Upload the folder, and return the repository's address. The folder stays, whatever happens."""
    api = HfApi()
    again = [
        "hf",
        "upload",
        repository.name,
        str(folder),
        ".",
        *([] if repository.is_public else ["--private"]),
    ]
    fix = f"The export is complete in {folder}. To upload it: {shlex.join(again)}"
    with _explaining(f"the upload to {repository.name} failed", fix, exit_code=1):
        address = api.create_repo(repository.name, private=not repository.is_public, exist_ok=True)
        try:
            info = _existing(api, repository)  # again, since the export may have taken a long time
        except WorkbenchError as error:
            raise WorkbenchError(
                error.message, fix=f"Nothing was uploaded. The export is in {folder}."
            ) from None
        earlier = [file.rfilename for file in info.siblings or []] if info else []
        stale = [name for name in earlier if any(fnmatch(name, pattern) for pattern in _LOADED_FIRST)]
        api.upload_folder(
            repo_id=repository.name,
            folder_path=folder,
            commit_message="Upload a model exported by wb",
            delete_patterns=stale if stale and (folder / "config.json").is_file() else None,
        )
    return str(address)
