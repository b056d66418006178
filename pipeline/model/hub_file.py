"""One file on the Hugging Face Hub, as a source of byte ranges."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from .errors import ModelError, summary
from .header import ByteRange
from .source import Interrupted

_PARTIAL_CONTENT = 206
_WORTH_RETRYING = {408, 429, 500, 502, 503, 504}


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    file: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.file} of {self.repository}"

    def read(self, wanted: ByteRange) -> Generator[bytes, None, None]:
        # Each request starts at the Hub, because the signed address to which it redirects expires. The client drops
        # the token when a redirect leads to another host.
        url = huggingface_hub.hf_hub_url(self.repository, self.file, revision=self.commit)
        span = f"{wanted.start}-{wanted.end - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with (
            explaining(self.repository, self.file),
            huggingface_hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response,
        ):
            hf_raise_for_status(response)
            given = response.headers.get("Content-Range") if response.status_code == _PARTIAL_CONTENT else None
            if given != f"bytes {span}/{self.size}":
                raise ModelError(
                    f"{response.url.host} does not serve byte ranges: asked for bytes {span}/{self.size} of "
                    f"{self.name}, it sent {given or 'a whole file'}. Check HF_ENDPOINT and any proxy, or first "
                    f"fetch the whole file with `hf download {self.repository} {self.file} --revision {self.commit}`."
                )
            yield from response.iter_bytes()


@contextmanager
def explaining(repository: str, file: str) -> Iterator[None]:
    """Sorts the failures of a request into those that may pass and those that the user must mend."""
    try:
        yield
    except (ModelError, MemoryError):
        raise
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(
            f"{file} of {repository} is not in the cache, or not the part that is needed, and HF_HUB_OFFLINE is set. "
            "Unset it for one start."
        ) from error
    except errors.HfHubHTTPError as error:
        # Not the error's own words, which hold the signed address.
        answer = f"HTTP {error.response.status_code} from {error.response.url.host}"
        if error.response.status_code in _WORTH_RETRYING:
            raise Interrupted(answer) from error
        raise ModelError(
            refusal(repository, error) or f"Cannot download {file} of {repository} ({answer}). Check HF_TOKEN."
        ) from error
    # The Hub's client lets its HTTP library's errors through, and that library differs between releases.
    except Exception as error:
        raise Interrupted(summary(error)) from error


def refusal(repository: str, error: Exception) -> str | None:
    """What the Hub means by this error, if it is about the model as a whole."""
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms on the Hugging Face Hub, then set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repository} is not a folder, and the Hugging Face Hub has no such model. "
            "Check the name, or set HF_TOKEN if the model is private."
        )
    return None
