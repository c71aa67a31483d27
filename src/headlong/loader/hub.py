"""Getting files from the Hugging Face Hub. `huggingface_hub` downloads and caches them; this says which copy to use.

Files are fetched by commit, and the cache's branch moves there only once all have come. So a failed update leaves the
branch at the older copy, for this program and for any other that shares the cache.
"""

import glob
import itertools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import huggingface_hub as hf
from huggingface_hub import constants, errors

from headlong.types.errors import ModelError

logger = logging.getLogger(__name__)

# Given a commit's file names and its folder, returns the files to fetch. It is called again once those have arrived, as
# an index may name more. It raises ModelError if the commit is unusable.
Chooser: TypeAlias = Callable[[Collection[str], Path], list[str]]

_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 20
_RETRY_SECONDS_WITH_COPY = 2
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of this length


def fetch(repo: str, revision: str | None, choose: Chooser, usual: Sequence[str] = ()) -> Path:
    """Returns a folder that has all the chosen files, of one commit.

    Some programs cache files without their commit's listing. Such a folder counts as whole only with the `usual` ones.
    """
    began, listings = time.monotonic(), dict[str, Collection[str]]()
    for attempt in itertools.count():
        try:
            return _download(repo, revision, choose, listings)
        except ModelError:
            raise
        except Exception as error:  # The client lets through the errors of its HTTP library, which varies by version.
            cause = _cause(error)
        copy = _find_copy(repo, revision, choose, usual, listings)
        # The client retries some of its requests, but not a listing, nor a 5xx in answer to a file's GET.
        wait, waited = _retry_wait(cause, attempt), time.monotonic() - began
        if wait is None or (waited + wait > _RETRY_SECONDS_WITH_COPY if copy else waited > _RETRY_SECONDS):
            break
        logger.warning("%s; trying again in %g s", _explain(cause, repo, revision), wait)
        time.sleep(wait)
    if copy is None:
        raise ModelError(_explain(cause, repo, revision, ", and the cache has no whole copy")) from cause
    if not isinstance(cause, errors.OfflineModeIsEnabled) or copy.name != _cached_commit(repo, revision):
        logger.warning("%s; using the cached copy of commit %s", _explain(cause, repo, revision), copy.name[:12])
    return copy


def _download(repo: str, revision: str | None, choose: Chooser, listings: dict[str, Collection[str]]) -> Path:
    info = hf.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    commit = str(info.sha)
    listing = listings[commit] = {file.rfilename for file in info.siblings or ()}
    folder = _storage(repo) / "snapshots" / commit
    # Only for what is missing, as `snapshot_download` draws progress bars even when it has nothing to fetch.
    while missing := [name for name in choose(listing, folder) if not (folder / name).exists()]:
        _try_snapshot(repo, commit, missing)
        for name in missing:
            hf.hf_hub_download(repo, name, revision=commit)
    first = choose(listing, folder)[0]
    if _cached_listing(repo, commit) is None:  # the listing later shows that the copy is whole
        _try_snapshot(repo, commit, [first])
    if _cached_commit(repo, revision) != commit:
        hf.hf_hub_download(repo, first, revision=revision)  # moves the branch
    return folder


def _try_snapshot(repo: str, commit: str, names: list[str]) -> None:
    """Fetches files in parallel, and caches the commit's listing. A mirror without listings gives no files."""
    try:
        hf.snapshot_download(repo, revision=commit, allow_patterns=list(map(glob.escape, names)))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if _cached_listing(repo, commit) is not None or _retry_wait(_cause(error), 0) is not None:
            raise


def _find_copy(
    repo: str, revision: str | None, choose: Chooser, usual: Sequence[str], listings: dict[str, Collection[str]]
) -> Path | None:
    storage = _storage(repo)
    folders = [storage / "snapshots" / _cached_commit(repo, revision)]
    if revision in (None, constants.DEFAULT_REVISION) and folders[0].is_dir():
        # The branch may have moved for other files, or for a download that another program did not finish.
        named = {path.read_text() for path in storage.glob("refs/**/*") if path.is_file()}
        earlier = (folder for folder in storage.glob("snapshots/*") if folder.name not in named)
        folders += sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in filter(Path.is_dir, folders):
        listing = listings.get(folder.name) or _cached_listing(repo, folder.name) or _guess_listing(repo, folder, usual)
        try:
            if all((folder / name).exists() for name in choose(listing, folder)):
                return folder
        except ModelError:
            continue
    return None


def _cached_listing(repo: str, commit: str) -> set[str] | None:
    try:
        return {file.path for file in hf.get_cached_repo_tree(repo, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _guess_listing(repo: str, folder: Path, usual: Sequence[str]) -> set[str]:
    """The files that are there, and those of the usual ones that are not known to be absent from the commit."""
    unknown = {name for name in usual if hf.try_to_load_from_cache(repo, name, revision=folder.name) is None}
    return unknown | {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / "--".join(["models", *repo.split("/")])


def _cached_commit(repo: str, revision: str | None) -> str:
    """Where the cache has this branch or tag; or else the revision itself, which may be a commit."""
    revision = revision or constants.DEFAULT_REVISION
    ref = _storage(repo) / "refs" / revision
    return ref.read_text() if ref.is_file() else revision


def _cause(error: Exception) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _retry_wait(error: BaseException, attempt: int) -> float | None:
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    if (status := error.response.status_code) != 429 and status < 500:
        return None
    asked = error.response.headers.get("retry-after", "")
    return min(max(int(asked) if asked.isdecimal() else 0.0, 2.0**attempt / 2), _LONGEST_WAIT_SECONDS)


def _explain(error: BaseException, repo: str, revision: str | None, consequence: str = "") -> str:
    log_in = "set HF_TOKEN or run `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated: ask for access on its Hugging Face page, then {log_in}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"{repo} is neither a folder nor a model on the Hugging Face Hub (a private model needs HF_TOKEN)"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}"
        case errors.OfflineModeIsEnabled():
            cause = "HF_HUB_OFFLINE is set"
        case errors.HfHubHTTPError():
            status, path = error.response.status_code, error.response.request.url.path
            meanings = {
                401: f"the token is missing, wrong or expired; {log_in}",
                403: "access is denied; check that HF_TOKEN may read this model, and that no proxy forbids it",
                404: "not found",
                429: "too many requests",
            }
            meaning = f" ({meanings[status]})" if status in meanings else ""
            cause = f"the Hugging Face Hub answered {path} with status {status}{meaning}"
        case OSError():
            cause = (error.strerror or str(error)).partition("\n")[0]
        case _:
            cause = f"the Hugging Face Hub cannot be reached ({type(error).__name__})"
    return f"{repo} cannot be downloaded{consequence}: {cause}"
