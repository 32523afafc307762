"""Keep Valkey's password out of logs, messages and command lines."""

import os
import re
from urllib.parse import unquote

PASSWORD_VARIABLE = "KVFERRY_VALKEY_PASSWORD"

# Up to the last @ before any query: people do not always escape an @ or a / in a password.
_BEFORE_HOST = re.compile(r"(?P<start>://[^:@/\s]*):(?P<password>[^\s?]*|[^\s/=]*)@")
_IN_QUERY = re.compile(r"(?P<start>[?&])password=(?P<password>[^&\s'\"]*)&?")


def without_password(text: str) -> str:
    """`text` is a URL, or a message that may quote one."""
    text = _IN_QUERY.sub(lambda match: match["start"] if match[0].endswith("&") else "", text)
    return _BEFORE_HOST.sub(r"\g<start>@", text).replace("://@", "://")


def password_in(url: str) -> str | None:
    match = _IN_QUERY.search(url) or _BEFORE_HOST.search(url)
    return unquote(match["password"]) if match else None


def find_password(url: str) -> str | None:
    return password_in(url) or os.environ.get(PASSWORD_VARIABLE) or None
