"""The Hugging Face Hub's filesystem, corrected: a range costs one request, for just its bytes."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, HfFileSystem, constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from streamfmt.storage import ranges


class CorrectedHubFileSystem(HfFileSystem):
    protocol = ("hf", "streamfmthf")  # type: ignore[assignment]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        if start is None or end is None or not 0 <= start < end:
            return super().cat_file(path, start, end, **options)
        headers = {**build_hf_headers(token=self.token), "Accept-Encoding": "identity"}
        headers |= ranges.range_header(start, end)
        reply = get_session().get(
            self._address(path), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(reply)
        return reply.content if "Content-Range" in reply.headers else reply.content[start:end]

    def size(self, path: str) -> Any:
        return self.info(path, refresh=True)["size"]  # without it, the folder is listed once and for all

    def pinned(self, path: str, commits: dict[tuple[str, str], Any]) -> str:
        """Return a path or a glob at the commit that its revision stands for. `commits` keeps the answers."""
        file: Any = self.resolve_path(path)
        if hasattr(file, "bucket_id") or re.fullmatch("[0-9a-f]{40}", file.revision):
            return path
        repository = constants.REPO_TYPES_URL_PREFIXES.get(file.repo_type, "") + file.repo_id
        if (key := (repository, file.revision)) not in commits:
            api = HfApi(self.endpoint, token=self.token)
            commits[key] = api.repo_info(file.repo_id, repo_type=file.repo_type, revision=file.revision).sha
        return f"{repository}@{commits[key]}/{file.path_in_repo}".rstrip("/") if commits[key] else path

    def _address(self, path: str) -> str:
        """Return a file's URL. `url` would ask the Hub's API, which has a rate limit, each time."""
        file: Any = self.resolve_path(path)
        if hasattr(file, "bucket_id"):
            return f"{self.endpoint}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
        return hf_hub_url(
            file.repo_id,
            file.path_in_repo,
            repo_type=file.repo_type,
            revision=file.revision,
            endpoint=self.endpoint,
        )
