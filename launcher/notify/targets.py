"""The URLs of LAUNCH_NOTIFY, through Apprise."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from launcher.config import secrets
from launcher.errors import ConfigError
from launcher.notify.messages import Message

if TYPE_CHECKING:
    import apprise

_TIMEOUT = 30
_UNKNOWN = "is not a URL that Apprise takes. A plain webhook is json://HOST/PATH, or jsons:// with TLS"


@dataclass(frozen=True)
class Target:
    number: int
    url: str = field(repr=False)

    def __str__(self) -> str:
        scheme, has_scheme, _ = self.url.partition("://")
        return f"URL {self.number} ({scheme}://…)" if has_scheme else f"URL {self.number}"

    def connect(self) -> "apprise.Apprise":
        """Empty for a URL that Apprise refuses. A redirect, as to a login page, is no delivery."""
        import apprise

        sender = apprise.Apprise(asset=apprise.AppriseAsset(http_redirects=False))
        sender.add([self.url])
        return sender

    def send(self, message: Message) -> str:
        """What went wrong; nothing if it arrived."""
        if not (sender := self.connect()):
            return f"{self} {_UNKNOWN}"
        said: list[str] = []
        if sender.notify(
            message.body, message.title, message.level, body_format="text", timeout=_TIMEOUT,
            log_callback=lambda entry, _: said.append(entry.message), log_level=logging.WARNING,
        ):  # fmt: skip
            return ""
        return f"{self}: {secrets.redact(said[-1], [self.url]).rstrip('.') if said else 'no answer'}"


def parse(text: str) -> list[Target]:
    try:
        from apprise.utils.parse import parse_urls
    except ImportError:
        raise ConfigError(f"{secrets.NOTIFY} needs the extra `notify`: install launcher[notify].") from None
    urls: list[str] = parse_urls(text)  # type: ignore[no-untyped-call]
    return [Target(number, url) for number, url in enumerate(urls, 1)]


def problems(text: str) -> list[str]:
    """It contacts nothing."""
    try:
        return [f"{secrets.NOTIFY}: {target} {_UNKNOWN}." for target in parse(text) if not target.connect()]
    except ConfigError as error:
        return [str(error)]
