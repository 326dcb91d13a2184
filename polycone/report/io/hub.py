"""Upload the manifest-listed files of an output directory to the Hugging Face Hub."""

import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import httpx, validate_repo_id
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from polycone.checkpoints.download import AUXILIARY_FILES, is_licence_file
from polycone.checkpoints.file_roles import is_weight_file
from polycone.checkpoints.listing import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS_FILE, WEIGHTS_INDEX_FILE
from polycone.core.errors import InputError
from polycone.core.files import StrPath, hash_file
from polycone.core.retry import RetryableError, create_backoff, parse_retry_after
from polycone.gate.status import Status
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.io.diff import DIFF_FILES
from polycone.report.io.directory import CARD_FILENAME, MANIFEST_FILENAME, REPORT_FILES, read_manifest
from polycone.report.render.card import CARD_MARKER
from polycone.report.render.card_section import EVIDENCE_DIRECTORY, update_card
from polycone.report.serialization import load_diff, load_report

ADAPTER_FILES = ("adapter/adapter_config.json", "adapter/adapter_model.safetensors")
_WEIGHT_ENTRY_FILES = {WEIGHTS_FILE, WEIGHTS_INDEX_FILE, ADAPTER_WEIGHTS}
# Enough retries for a server restart or a short rate limit, with a bounded total delay.
MAX_ATTEMPTS = 4
INITIAL_BACKOFF_SECONDS = 1.0

T = TypeVar("T")


@dataclass(frozen=True)
class Upload:
    """The result of `push`."""

    repo: str
    files: list[str]
    private: bool | None
    """None in a dry run, which sends no request."""
    commit: str | None
    removed: list[str] = field(default_factory=list)
    """Stale files of the previous push that this commit deleted."""
    pull_request: str | None = None
    """The URL of the pull request, if one was opened."""


def _is_checkpoint_file(name: str) -> bool:
    is_shard = re.fullmatch(r"[^/\\]+\.safetensors", name)
    return (
        bool(is_shard)
        or name in ("config.json", ADAPTER_CONFIG, WEIGHTS_INDEX_FILE, *AUXILIARY_FILES, *ADAPTER_FILES)
        or is_licence_file(name)
    )


def list_verified_files(directory: Path) -> list[str]:
    """Return the names of the files to upload from `directory`.

    Raises:
        InputError: The manifest is invalid, or a listed file is disallowed, a link, missing or modified.
    """
    if not (directory / MANIFEST_FILENAME).is_file() or (directory / MANIFEST_FILENAME).is_symlink():
        raise InputError(f"{directory} has no {MANIFEST_FILENAME}; push uploads only what polycone wrote")
    manifest = read_manifest(directory)
    is_diff = DIFF_FILENAME in manifest
    result = load_diff(directory) if is_diff else load_report(directory)
    is_model = bool(result.repair if isinstance(result, Diff) else result.hardening) and result.status is Status.PASS
    is_model &= not result.recomputation  # which is saved without the model
    result_files = (*DIFF_FILES, *[CARD_FILENAME] * is_model) if is_diff else REPORT_FILES
    if missing := set(result_files) - set(manifest):
        raise InputError(f"{directory / MANIFEST_FILENAME} does not list {min(missing)}")
    provenance = (result.candidate if isinstance(result, Diff) else result).provenance
    weight_hashes = provenance.weight_hashes if is_model else {}
    auxiliary_files = [name for name in manifest if name in ADAPTER_FILES or not name.endswith(".safetensors")]
    allowed_names = {
        *result_files,
        *filter(_is_checkpoint_file, [*weight_hashes, *auxiliary_files] if is_model else ()),
    }
    for name, digest in manifest.items():
        file = directory / name
        if name not in allowed_names:
            raise InputError(f"{directory / MANIFEST_FILENAME} lists {name!r}, which polycone does not upload")
        if file.resolve() != directory.resolve() / name:
            raise InputError(f"{file} is a link, and links are never uploaded")
        if not file.is_file():
            raise InputError(f"{file} is missing")
        if hash_file(file) != digest or weight_hashes.get(name, digest) != digest:
            raise InputError(f"{file} has changed since polycone wrote it")
    return [*sorted(manifest), MANIFEST_FILENAME]


def push(
    folder: StrPath,
    repo: str,
    *,
    public: bool = False,
    overwrite_card: bool = False,
    pull_request: bool = False,
    dry_run: bool = False,
) -> Upload:
    """Upload an output directory to a Hub model repository in one commit.

    Args:
        folder: A directory that polycone wrote.
        repo: The repository id. The repository is created if it does not exist.
        public: Create the repository as public, and allow pushing to a public one.
        overwrite_card: Replace a model card that polycone did not write.
        pull_request: Propose a diff to the model's own existing repository, with a section for its card.
        dry_run: Verify and list the files without sending any request.

    Returns:
        The repository, commit, and uploaded and deleted files.

    Raises:
        InputError: Verification or authentication failed, the Hub rejected the push, or retries were exhausted.
    """
    folder = Path(folder)
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise InputError(f"{repo!r} is not a repository id such as name/my-audit") from error
    files = list_verified_files(folder)
    if pull_request and (DIFF_FILENAME not in files or load_diff(folder).superseded):
        raise InputError(f"--pull-request adds a finished diff to a model's card, and {folder} holds none")
    if pull_request:
        files = [CARD_FILENAME, *(f"{EVIDENCE_DIRECTORY}/{name}" for name in DIFF_FILES)]
    if dry_run:
        return Upload(repo, files, None, None)
    if not get_token():
        raise InputError("not logged in to the Hub: run `hf auth login`, or set HF_TOKEN")
    api = HfApi(library_name="polycone")
    repo = repo if pull_request else _call_with_retries(lambda: _create_if_absent(api, repo, public))
    info = _call_with_retries(lambda: api.model_info(repo, files_metadata=pull_request))
    if not info.private and not public:
        raise InputError(f"{repo} is public; pass --public to push to it")
    remote_files = {sibling.rfilename for sibling in info.siblings or []}
    if pull_request:
        return _open_pull_request(api, repo, info, folder, files)
    if CARD_FILENAME not in files and _WEIGHT_ENTRY_FILES & remote_files:
        raise InputError(f"{repo} holds a model; pass --pull-request to add the diff to it and to its card")
    if (
        CARD_FILENAME in remote_files.intersection(files)
        and not overwrite_card
        and CARD_MARKER not in _download_text(api, repo, CARD_FILENAME, info.sha)
    ):
        raise InputError(f"{repo} has a card that polycone did not write; pass --overwrite-card to replace it")
    stale_files: list[str] = []
    if _WEIGHT_ENTRY_FILES & set(files):  # a push without weights deletes nothing
        previous_files = []
        if MANIFEST_FILENAME in remote_files:
            previous_files = _parse_manifest_filenames(_download_text(api, repo, MANIFEST_FILENAME, info.sha))
        if _WEIGHT_ENTRY_FILES & remote_files.difference(previous_files):
            raise InputError(f"{repo} holds weights that its last push did not write; push to another repository")
        stale_files = sorted(filter(_is_checkpoint_file, remote_files.intersection(previous_files).difference(files)))

    def create_commit() -> str:
        operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in files]
        operations += map(CommitOperationDelete, stale_files)
        # `parent_commit` makes the commit fail if the repository changed after the checks above.
        return api.create_commit(repo, operations, commit_message="Add polycone results", parent_commit=info.sha).oid

    return Upload(repo, files, bool(info.private), _call_with_retries(create_commit), stale_files)


def _open_pull_request(api: HfApi, repo: str, info: Any, directory: Path, files: list[str]) -> Upload:
    """Propose the diff in `directory` and an updated card to `repo`, unless that holds other weights."""
    diff, siblings = load_diff(directory), {sibling.rfilename: sibling for sibling in info.siblings or []}
    hashes = {name: digest for name, digest in diff.candidate.provenance.weight_hashes.items() if "/" not in name}
    remote_hashes = {sibling.lfs.sha256 for name, sibling in siblings.items() if sibling.lfs and is_weight_file(name)}
    if remote_hashes and not remote_hashes >= set(hashes.values()):
        raise InputError(f"{repo} holds other weights than the candidate of this diff")
    card = _download_text(api, repo, CARD_FILENAME, info.sha) if CARD_FILENAME in siblings else ""
    try:
        contents = [update_card(card, diff).encode(), *((directory / name).read_bytes() for name in DIFF_FILES)]
    except UnicodeEncodeError as error:
        raise InputError(f"the card of {repo} is not UTF-8") from error

    def create_commit() -> Any:
        operations = list(map(CommitOperationAdd, files, contents))
        return api.create_commit(
            repo, operations, commit_message="Add polycone's safety gate", parent_commit=info.sha, create_pr=True
        )

    commit = _call_with_retries(create_commit)
    return Upload(repo, files, bool(info.private), commit.oid, pull_request=commit.pr_url)


def _parse_manifest_filenames(manifest: str) -> list[str]:
    try:
        return list(map(str, json.loads(manifest)["files"]))
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _create_if_absent(api: HfApi, repo: str, public: bool) -> str:
    """Return the full repository id. An existing repository is not created, which a scoped token may forbid."""
    if "/" in repo and api.repo_exists(repo):
        return repo
    return api.create_repo(repo, private=not public, exist_ok=True).repo_id


def _download_text(api: HfApi, repo: str, name: str, revision: str | None) -> str:
    with tempfile.TemporaryDirectory() as cache:
        file = _call_with_retries(lambda: api.hf_hub_download(repo, name, revision=revision, cache_dir=cache))
        return Path(file).read_bytes().decode(errors="surrogateescape")


def _call_hub(call: Callable[[], T]) -> T:
    """Return `call()`, translating client errors to fixed messages, since a response body may contain the token."""
    try:
        return call()
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status != 429 and status < 500:
            advice = {
                401: "log in again with `hf auth login`",
                403: "the token has no write access there",
                412: "the repository changed during the push; push again",
            }.get(status, "check the repository id")
            raise InputError(f"the Hub answered {status}: {advice}") from None
        cause = f"the Hub answered {status}" + (" (rate limit)" if status == 429 else "")
        raise RetryableError(cause, parse_retry_after(error.response.headers)) from None
    except (httpx.TransportError, ConnectionError, errors.LocalEntryNotFoundError):
        raise RetryableError("the connection to the Hub failed") from None
    except json.JSONDecodeError:  # the client reads the card check's reply before its status
        raise RetryableError("the Hub answered with an error page") from None
    except ValueError as error:
        if "Invalid metadata" not in str(error):
            raise
        detail = " ".join(str(error).splitlines()[1:]).replace(get_token() or "\0", "")[:200]
        raise InputError(f"the Hub rejected the card's metadata: {detail}") from None
    except RuntimeError:  # how the client reports a large file that did not upload
        raise RetryableError("a file failed to upload") from None


def _call_with_retries(call: Callable[[], T]) -> T:
    stop, wait = stop_after_attempt(MAX_ATTEMPTS), create_backoff(INITIAL_BACKOFF_SECONDS)
    retrying = Retrying(retry=retry_if_exception_type(RetryableError), stop=stop, wait=wait, reraise=True)
    try:
        return retrying(_call_hub, call)
    except RetryableError as error:
        raise InputError(f"{error}, {MAX_ATTEMPTS} times; push again later") from None
