"""The URLs of LAUNCH_NOTIFY, through Apprise."""

import contextvars
import logging
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from launcher.config import secrets
from launcher.errors import ConfigError
from launcher.notify.messages import Message

LONGEST_ATTEMPT = 120  # One URL may have many recipients, which Apprise serves in turn.
_READ_TIMEOUT = 30  # With Apprise's own 4 s, a slow service would get each page again and again.
_UNKNOWN = "is not a URL that Apprise takes. A plain webhook is json://HOST/PATH, or jsons:// with TLS"
# Apprise's services that have no `dedup` call the key by another name.
_KEY_ATTRIBUTES = {
    "NotifyJira": "alias",
    "NotifyOpsgenie": "alias",
    "NotifyPagerTree": "thirdparty",
    "NotifySIGNL4": "external_id",
    "NotifySplunk": "entity_id",
}
_ALERT_ENDPOINTS = {"NotifyJira": "JIRA_API_LOOKUP", "NotifyOpsgenie": "OPSGENIE_API_LOOKUP"}


@dataclass(frozen=True)
class Target:
    number: int
    url: str = field(repr=False)

    def __str__(self) -> str:
        scheme, has_scheme, _ = self.url.partition("://")
        return f"URL {self.number} ({scheme}://…)" if has_scheme else f"URL {self.number}"

    def service(self) -> Any:
        """Return None for a URL that Apprise refuses. A redirect, as to a login page, is no delivery."""
        import apprise

        asset = apprise.AppriseAsset(http_redirects=False, service_timeout=LONGEST_ATTEMPT)
        if (service := apprise.Apprise.instantiate(self.url, asset)) is not None:
            service.retry = 0  # Apprise's own retries would forget between our attempts who has the page.
            if "rto=" not in self.url:
                service.socket_read_timeout = _READ_TIMEOUT
        return service


class Delivery:
    """One page for one URL. A later attempt skips the recipients and the incidents that have had the page."""

    def __init__(self, target: Target, message: Message) -> None:
        self._target, self._message, self._service = target, message, target.service()
        self.has_incidents = bool(key_attribute(self._service))
        keys = message.keys if self.has_incidents else ()
        self._copies = {key: _remembering_recipients() for key in keys or ("",)}

    def attempt(self) -> str:
        """Return what went wrong; nothing if it arrived."""
        if self._service is None:
            return f"{self._target} {_UNKNOWN}"
        problems = [context.run(self._send, key) for key, context in self._copies.items()]
        return next(filter(None, problems), "")

    def _send(self, key: str) -> str:
        import apprise

        message, said = self._message, list[str]()
        if key:
            address(self._service, message, key)
        if apprise.Apprise([self._service]).notify(
            message.body, message.title, message.level, body_format="text",
            log_callback=lambda entry, _: said.append(entry.message), log_level=logging.WARNING,
        ):  # fmt: skip
            return ""
        return f"{self._target}: {secrets.redact(said[-1], [self._target.url]).rstrip('.') if said else 'no answer'}"


def _remembering_recipients() -> contextvars.Context:
    """Make a context in which Apprise records who has accepted a page, as it does between its own retries."""
    from apprise.plugins import base

    context = contextvars.Context()
    # These names are private. Should Apprise drop them, a page is better repeated than lost.
    for name, empty in (("_delivery_tracker", set[object]()), ("_delivery_memo", {})):
        if variable := getattr(base, name, None):
            context.run(variable.set, empty)
    return context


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
        return [f"{secrets.NOTIFY}: {target} {_UNKNOWN}." for target in parse(text) if target.service() is None]
    except ConfigError as error:
        return [str(error)]


def key_attribute(service: Any) -> str | None:
    """Return None for a service without incidents."""
    return _KEY_ATTRIBUTES.get(type(service).__name__, "dedup" if hasattr(service, "dedup") else None)


def address(service: Any, message: Message, key: str) -> None:
    """Have the service open or update the incident with this key, or resolve it if the message is a recovery."""
    if not (attribute := key_attribute(service)):
        return
    setattr(service, attribute, key)
    if message.level == "success":
        service.action = "map"  # By default, PagerDuty and some others take a recovery for another trigger.
    if table := _ALERT_ENDPOINTS.get(type(service).__name__):
        if message.level == "success":
            endpoint = getattr(sys.modules[type(service).__module__], table)[service.region_name]
            service.send = partial(_close_by_alias, service, endpoint)
        elif message.level == "info":
            service.action = "new"  # Apprise would make a test a note on an alert that does not exist.


def _close_by_alias(service: Any, endpoint: str, body: str, **_: object) -> bool:
    """Apprise closes only the alerts that it remembers opening, and another process has opened this one."""
    import requests

    url = f"{endpoint}/{service.alias}/close"
    is_closed, _request = service._fetch(requests.post, url, {"note": body}, {"identifierType": "alias"})
    return bool(is_closed)
