"""Services that keep incidents: each page names its own, whatever key the URL has."""

import sys
from functools import partial
from typing import Any

from launcher.notify.messages import Message

# Apprise's services that have no `dedup` call the key by another name.
_KEY_ATTRIBUTES = {
    "NotifyJira": "alias",
    "NotifyOpsgenie": "alias",
    "NotifyPagerTree": "thirdparty",
    "NotifySIGNL4": "external_id",
    "NotifySplunk": "entity_id",
}
_ALERT_ENDPOINTS = {"NotifyJira": "JIRA_API_LOOKUP", "NotifyOpsgenie": "OPSGENIE_API_LOOKUP"}


def key_attribute(service: Any) -> str | None:
    """None for a service without incidents."""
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
