"""Download named files from the Hugging Face Hub, never executable code."""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from polycone.core.errors import InputError, summarize_error

AUXILIARY_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
"""Tokenizer, processor and generation files."""

CHAT_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "generation_config.json")
_LICENCE_FILE = re.compile(
    r"(\w+[-_])?(licen[cs]e|notice|copying|(acceptable_)?use[-_]policy|terms_of_use)([-_.][\w-]+)??(\.(md|txt|pdf|rst))?",
    re.I,
)
_DATASET_URI = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.+)")


def is_licence_file(name: str) -> bool:
    """Return whether `name` is a licence, notice or use policy, which must accompany the weights."""
    return bool(_LICENCE_FILE.fullmatch(name)) and not name.endswith((".py", ".sh", ".bin", ".json", ".safetensors"))


def download_dataset_file(address: str, max_bytes: int) -> Path:
    """Download the hf://datasets/ URI `address` and return its cached path.

    Raises:
        InputError: `address` is malformed or inaccessible, or the file exceeds `max_bytes`.
    """
    from huggingface_hub import errors, hf_hub_download

    if not (match := _DATASET_URI.fullmatch(address)):
        raise InputError(f"{address} must name a file, as in hf://datasets/TEAM/NAME[@REVISION]/FILE")
    repo, revision, name = match.groups()
    download: Any = partial(hf_hub_download, repo, name, repo_type="dataset", revision=revision)
    try:
        with suppress(errors.DryRunError):  # offline, a cached file still opens
            if (download(dry_run=True).file_size or 0) > max_bytes:
                raise InputError(f"{address} is larger than the limit of {max_bytes >> 20} MiB")
        return Path(download())
    except errors.GatedRepoError as error:
        raise InputError(
            f"the data set {repo} is gated: accept its terms on the Hub and run `hf auth login`"
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError, OSError) as error:
        cause = (
            "no such data set, revision or file for this login"
            if hasattr(error, "response")
            else summarize_error(error)
        )
        raise InputError(f"cannot read {address}: {cause}") from error


def download_files(repo: str, commit: str, files: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """Download `files` and, if available, `optional` from `repo` at `commit`; return the snapshot directory.

    Raises:
        InputError: One of `files` is not cached and cannot be downloaded.
    """
    from huggingface_hub import try_to_load_from_cache

    def list_uncached(names: Sequence[str]) -> list[str]:
        return [name for name in names if not isinstance(try_to_load_from_cache(repo, name, revision=commit), str)]

    download_error = None
    if uncached := list_uncached([*files, *optional]):  # commits are immutable, so cached files are current
        try:
            download_snapshot(repo, commit, uncached, show_progress=True)
        except InputError as error:
            download_error = error
    if missing := list_uncached(files):
        raise InputError(f"{missing[0]} of {repo} is not cached and could not be fetched. {download_error or ''}")
    return Path(str(try_to_load_from_cache(repo, files[0], revision=commit))).parents[files[0].count("/")]


def download_snapshot(repo: str, revision: str | None, names: Sequence[str], *, show_progress: bool = False) -> Path:
    """Download the available files in `names` from `repo` at `revision`; return the snapshot directory.

    `show_progress` enables the progress bar.

    Raises:
        InputError: The repository or revision is unknown, gated or unreachable.
    """
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        patterns = [glob.escape(name) for name in names]
        return Path(
            snapshot_download(
                repo,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=None if show_progress else DisabledProgressBar,
            )
        )
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except errors.RevisionNotFoundError as error:
        raise InputError(f"model {repo!r} has no revision {revision!r}") from error
    except errors.HFValidationError as error:
        raise InputError(f"unknown model {repo!r}: it is neither a folder nor a Hub id") from error
    except errors.GatedRepoError as error:
        raise InputError(f"model {repo!r} is gated: accept its terms on the Hub and run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(f"unknown model {repo!r}: no such folder, and no such Hub model for this login") from error
    except (errors.HfHubHTTPError, OSError) as error:
        raise InputError(f"unknown, gated or unreachable model {repo!r}: {summarize_error(error)}") from error


def list_remote_hashes(repo: str, commit: str) -> dict[str, str]:
    """Return `git:` and the blob id of each file, which identifies its content without a download.

    The result is empty if the cache holds no file tree for `commit` of `repo`.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        files = get_cached_repo_tree(repo, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return {}
    return {file.path: f"git:{file.blob_id}" for file in files}


def list_files(repo: str, snapshot_directory: Path) -> set[str]:
    """Return all file paths of `repo` at `snapshot_directory`'s commit, or the local ones if no tree is cached."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(repo, revision=snapshot_directory.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {file.relative_to(snapshot_directory).as_posix() for file in snapshot_directory.rglob("*")}
