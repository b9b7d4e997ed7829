"""The outcome of one check. The field names are those of `kvplug doctor --json`."""

from enum import StrEnum

from msgspec import Struct


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class Finding(Struct, frozen=True):
    check: str
    status: CheckStatus
    detail: str
    fix: str | None = None
    """What to do about a warning or a failure."""


def ok(check: str, detail: str) -> Finding:
    return Finding(check, CheckStatus.OK, detail)


def warning(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, CheckStatus.WARNING, detail, fix)


def failed(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, CheckStatus.FAILED, detail, fix)
