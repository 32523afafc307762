"""Find a model's config.json: on disk, in the Hugging Face cache, or on the Hub."""

import json
import os
import re
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from kvferry.errors import SettingError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TIMEOUT_SECONDS = 15
_LARGEST_CONFIG = 64 * 2**20
_USE_A_FOLDER = "or give a folder that holds its config.json"


def load_config(model: str, revision: str = "main") -> dict[str, Any]:
    try:
        text = _read(model, revision)
    except OSError as error:
        raise SettingError(f"Cannot read {error.filename}: {error.strerror}.") from None
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"The config of {model} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise SettingError(f"The config of {model} must be a JSON object.")
    return config


def _read(model: str, revision: str) -> bytes:
    path = Path(os.path.expanduser(model))  # noqa: PTH111  Path's raises on an unknown user.
    file = path / "config.json" if path.is_dir() else path
    if file.is_file():
        if file.stat().st_size > _LARGEST_CONFIG:
            raise SettingError(f"{file} is too large to be a config. Give the model's config.json.")
        return file.read_bytes()
    if path.is_dir():
        raise SettingError(f"{model} has no config.json. Give the folder that holds it.")
    if not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise SettingError(f"model={model} does not exist. Give a folder, or a name as OWNER/NAME.")
    cached = _cached_config(model, revision)
    if cached.is_file():
        return cached.read_bytes()
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
        raise SettingError(
            f"{model} is not a folder or in the Hugging Face cache, and HF_HUB_OFFLINE is set. "
            f"Unset it, {_USE_A_FOLDER}."
        )
    return _download(model, revision)


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _hub_home() -> Path:
    return _folder("HF_HOME", _folder("XDG_CACHE_HOME", Path("~/.cache")) / "huggingface")


def _cached_config(model: str, revision: str) -> Path:
    cache = _folder("HF_HUB_CACHE", _folder("HUGGINGFACE_HUB_CACHE", _hub_home() / "hub"))
    repository = cache / f"models--{model.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit / "config.json"


def _token() -> str:
    saved = _folder("HF_TOKEN_PATH", _hub_home() / "token")
    token = (os.environ.get("HF_TOKEN") or (saved.read_text() if saved.is_file() else "")).strip()
    # Otherwise http.client would quote the token in its error.
    if not (token.isascii() and token.isprintable()):
        raise SettingError("The Hugging Face token has stray characters. Set HF_TOKEN again.")
    return token


class _KeepTokenAtHome(HTTPRedirectHandler):
    """The Hub redirects both to itself, which needs the token, and to other hosts."""

    def redirect_request(self, req: Request, *response: Any, **named: Any) -> Request | None:
        onward = super().redirect_request(req, *response, **named)
        if onward and urlsplit(onward.full_url)[:2] != urlsplit(req.full_url)[:2]:
            onward.remove_header("Authorization")
        return onward


def _download(model: str, revision: str) -> bytes:
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if not endpoint.startswith(("https://", "http://")):
        raise SettingError(f"HF_ENDPOINT={endpoint} must start with https:// or http://.")
    url = f"{endpoint}/{model}/resolve/{quote(revision, safe='')}/config.json"
    headers = {"Authorization": f"Bearer {token}"} if (token := _token()) else {}
    try:
        opener = build_opener(_KeepTokenAtHome)
        with opener.open(Request(url, headers=headers), timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(_LARGEST_CONFIG))
    except HTTPError as error:
        with error:
            raise SettingError(_explain(error, model, revision)) from None
    except (OSError, HTTPException, ValueError) as error:
        raise SettingError(
            f"Cannot reach {endpoint} for {model}: {getattr(error, 'reason', error)}. "
            f"Check the network, {_USE_A_FOLDER}."
        ) from None


def _explain(error: HTTPError, model: str, revision: str) -> str:
    reason = error.headers.get("X-Error-Code")
    if reason == "GatedRepo":
        return f"{model} is gated. Accept its terms on the Hub and set HF_TOKEN, {_USE_A_FOLDER}."
    if reason == "RevisionNotFound":
        return f"{model} has no revision={revision}. Give a branch, a tag or a commit."
    if reason == "EntryNotFound":
        return f"{model} has no config.json. Name the model that it was made from."
    if error.code in (401, 403, 404):
        return (
            f"{model} is not a folder, and the Hub shows no such model (HTTP {error.code}). "
            "Check the name; a private model needs HF_TOKEN."
        )
    return f"The Hub answered HTTP {error.code} for {model}. Try again, {_USE_A_FOLDER}."
