"""API keys and join tokens, from a file or a variable. No error here quotes one."""

import hashlib
import os
import re
from pathlib import Path

from .http import TowlineError, check_secret
from .paths import expand_home

API_KEY = "TOWLINE_API_KEY"
JOIN_TOKEN = "TOWLINE_JOIN_TOKEN"
_COMMENT = re.compile(r"(^|\s)#.*")
# A password, which may hold slashes; a query, as a signed URL has; or a token as the user name.
_IN_URL = re.compile(r"://([^/]*:.*@|.*\?)|\b(https?|s3a?|gc?s)://[^/]*@", re.IGNORECASE | re.DOTALL)


def digest_of(secret: str) -> bytes:
    """What is kept of a secret or a ticket. Ours are long and random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()  # a header can hold any bytes


def holds_secret(source: str) -> bool:
    """Whether a model's URL does."""
    return _IN_URL.search(source) is not None


def read_secrets(variable: str, file: Path | None = None) -> list[str]:
    """Those in `file`, or else in the file that `variable`_FILE names, or else in `variable`."""
    source, text = variable, os.environ.get(variable, "")
    if named := file or os.environ.get(f"{variable}_FILE"):
        source, path = str(named), Path(named)
        try:
            text = expand_home(path).read_text(encoding="utf-8-sig")
        except OSError as error:
            raise TowlineError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise TowlineError(f"{path} is not UTF-8. Save it as UTF-8, with one secret on each line.") from None
    elif not text:
        return []
    found = []
    for number, line in enumerate(text.splitlines(), 1):
        for secret in filter(None, map(str.strip, _COMMENT.sub("", line).split(","))):
            found.append(check_secret(secret, f"Line {number} of {source}" if named else source))
    if not found:  # treating it as "no keys" would turn authentication off
        raise TowlineError(f"{source} holds no secret. Make one with: openssl rand -hex 32")
    return found


def first_secret(variable: str, file: Path | None = None) -> str | None:
    """A coordinator accepts all of a list, and its callers send the first."""
    return next(iter(read_secrets(variable, file)), None)
