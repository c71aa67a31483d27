"""Getting files from the Hugging Face Hub. `huggingface_hub` downloads and caches them; this says which copy to use.

Files are fetched by commit, and the cache's branch moves there only once all have come. So a failed update leaves the
branch at the older copy, for this program and for any other that shares the cache.
"""

import contextlib
import glob
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from headlong.loader.files import read_optional_json
from headlong.loader.progress import format_bytes, reporting
from headlong.types.errors import HeadlongError, ModelError
from headlong.types.options import HubAccess

logger = logging.getLogger(__name__)

# Given a commit's file names and its folder, returns the files to fetch. It is called again once those have arrived, as
# an index may name more. It raises ModelError if the commit is unusable.
Chooser: TypeAlias = Callable[[Collection[str], Path], list[str]]

_CONFIG = "config.json"
_WEIGHTS = (".safetensors", ".gguf", ".bin")
_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 20
_RETRY_SECONDS_WITH_COPY = 2
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of this length


def fetch(repo: str, revision: str | None, choose: Chooser, access: HubAccess, usual: Sequence[str] = ()) -> Path:
    """Returns a folder that has all the chosen files, of one commit.

    Some programs cache files without their commit's listing. Such a folder counts as whole only with the `usual` ones.
    """
    began, source = time.monotonic(), _Repo(repo, revision, access)
    for attempt in itertools.count():
        try:
            return source.download(choose)
        except HeadlongError:
            raise
        except Exception as error:  # The client lets through the errors of its HTTP library, which varies by version.
            cause = _cause(error)
        copy = source.find_copy(choose, usual)
        # The client retries some of its requests, but not a listing, nor a 5xx in answer to a file's GET.
        wait, waited = _retry_wait(cause, attempt), time.monotonic() - began
        if wait is None or (waited + wait > _RETRY_SECONDS_WITH_COPY if copy else waited > _RETRY_SECONDS):
            break
        logger.warning("%s; trying again in %g s", _explain(cause, repo, revision), wait)
        time.sleep(wait)
    if copy is None:
        raise ModelError(_explain(cause, repo, revision, ", and the cache has no whole copy")) from cause
    if not isinstance(cause, errors.OfflineModeIsEnabled) or copy.name != source.cached_commit:
        logger.warning("%s; using the cached copy of commit %s", _explain(cause, repo, revision), copy.name[:12])
    return copy


class _TerminalBar(tqdm):
    """The client would draw its bar of files into a log, too."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **{"disable": None} | keywords)  # type: ignore[no-untyped-call]


class _Repo:
    """One revision of a repository, on the Hub and in the cache."""

    def __init__(self, name: str, revision: str | None, access: HubAccess) -> None:
        self._name, self._revision, self._access = name, revision, access
        self._cache = Path(access.cache or constants.HF_HUB_CACHE).expanduser()
        self._storage = self._cache / "--".join(["models", *name.split("/")])
        self._listings: dict[str, Collection[str]] = {}  # by commit

    @property
    def cached_commit(self) -> str:
        """Where the cache has this branch or tag; or else the revision itself, which may be a commit."""
        revision = self._revision or constants.DEFAULT_REVISION
        ref = self._storage / "refs" / revision
        return ref.read_text() if ref.is_file() else revision

    def download(self, choose: Chooser) -> Path:
        api = hf.HfApi(token=self._access.token)
        info = api.model_info(self._name, revision=self._revision, timeout=_TIMEOUT_SECONDS, files_metadata=True)
        commit = str(info.sha)
        sizes = self._listings[commit] = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        folder = self._storage / "snapshots" / commit
        # Only for what is missing, as `snapshot_download` draws progress bars even when it has nothing to fetch.
        while missing := [name for name in choose(sizes, folder) if not (folder / name).exists()]:
            if self._access.check_size and any(name.lower().endswith(_WEIGHTS) for name in missing):
                if _CONFIG in missing:
                    self._get(_CONFIG, commit)
                chosen = choose(sizes, folder)
                weights = [name for name in chosen if name.lower().endswith(_WEIGHTS)]
                sizes |= {name: self._ask_size(name, commit) for name in weights if not sizes[name]}
                config = read_optional_json(folder / _CONFIG) if _CONFIG in chosen else {}
                self._access.check_size(self._name, sum(sizes[name] for name in weights), config)
            with self._reporting(sum(sizes[name] for name in missing)):
                self._try_snapshot(commit, missing)
                for name in missing:
                    self._get(name, commit)
        first = choose(sizes, folder)[0]
        if self._cached_listing(commit) is None:  # the listing later shows that the copy is whole
            self._try_snapshot(commit, [first])
        if self.cached_commit != commit:
            self._get(first, self._revision)  # moves the branch
        return folder

    def find_copy(self, choose: Chooser, usual: Sequence[str]) -> Path | None:
        folders = [self._storage / "snapshots" / self.cached_commit]
        if self._revision in (None, constants.DEFAULT_REVISION) and folders[0].is_dir():
            # The branch may have moved for other files, or for a download that another program did not finish.
            named = {path.read_text() for path in self._storage.glob("refs/**/*") if path.is_file()}
            earlier = (folder for folder in self._storage.glob("snapshots/*") if folder.name not in named)
            folders += sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)
        for folder in filter(Path.is_dir, folders):
            known = self._listings.get(folder.name) or self._cached_listing(folder.name)
            listing = known or self._guess_listing(folder, usual)
            try:
                if all((folder / name).exists() for name in choose(listing, folder)):
                    return folder
            except ModelError:
                continue
        return None

    def _ask_size(self, file: str, commit: str) -> int:
        """A mirror may list files without their sizes."""
        url = hf.hf_hub_url(self._name, file, revision=commit)
        return hf.get_hf_file_metadata(url, token=self._access.token, timeout=_TIMEOUT_SECONDS).size or 0

    def _get(self, file: str, revision: str | None) -> None:
        hf.hf_hub_download(self._name, file, revision=revision, cache_dir=self._cache, token=self._access.token)

    def _try_snapshot(self, commit: str, names: list[str]) -> None:
        """Fetches files in parallel, and caches the commit's listing. A mirror without listings gives no files."""
        patterns, token = list(map(glob.escape, names)), self._access.token
        try:
            hf.snapshot_download(
                self._name,
                revision=commit,
                allow_patterns=patterns,
                cache_dir=self._cache,
                token=token,
                tqdm_class=_TerminalBar,
            )
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if self._cached_listing(commit) is not None or _retry_wait(_cause(error), 0) is not None:
                raise

    @contextlib.contextmanager
    def _reporting(self, total: int) -> Iterator[None]:
        """The client's own bars show only in a terminal."""
        before, of_total = self._count_bytes(), f" of {format_bytes(total)}" if total else ""
        logger.info("Downloading %s%s", self._name, f" ({format_bytes(total)})" if total else "")
        with reporting(lambda: f"Downloading {self._name}: {format_bytes(self._count_bytes() - before)}{of_total}"):
            yield

    def _count_bytes(self) -> int:
        """In blocks, as a file that is still arriving may have holes."""
        total = 0
        for path in self._storage.glob("blobs/*"):
            with contextlib.suppress(OSError):  # it has just been renamed
                total += min((stat := path.stat()).st_size, stat.st_blocks * 512)
        return total

    def _cached_listing(self, commit: str) -> set[str] | None:
        try:
            return {file.path for file in hf.get_cached_repo_tree(self._name, revision=commit, cache_dir=self._cache)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _guess_listing(self, folder: Path, usual: Sequence[str]) -> set[str]:
        """The files that are there, and those of the usual ones that are not known to be absent from the commit."""
        unknown = {
            name for name in usual if hf.try_to_load_from_cache(self._name, name, self._cache, folder.name) is None
        }
        return unknown | {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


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
