"""A challenge that a record carries, to show that it was not sealed before the challenge was issued."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from vouchrl.core.errors import MALFORMED, CheckFailed, Fault, InputError, one_line
from vouchrl.evidence import beacon
from vouchrl.evidence.canonical import parse
from vouchrl.evidence.findings import Findings

FETCH_SECONDS = 10.0

_REPLY_LIMIT = 2**16
_LONGEST = 1024
_CLOCK_SKEW = timedelta(minutes=5)
_OLDEST_ROUND = timedelta(hours=1)

Nonce = dict[str, Any]


def now() -> datetime:
    return datetime.now(UTC)


def utc_text(moment: datetime) -> str:
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _is_usable(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(value.strip()) and len(value) <= _LONGEST


def given_nonce(value: str) -> Nonce:
    if not _is_usable(value := value.strip()):
        raise InputError(f"--nonce takes one line of text, of 1 to {_LONGEST:,} characters")
    return {"source": "given", "value": value, "issued_utc": None, "expires_utc": None}


def fetch_nonce(url: str | None = None) -> Nonce:
    """Fetch a nonce from the registry or drand relay at `url`, which by default is drand's own relay."""
    try:
        parts = urlsplit(url := url or beacon.LATEST_URL)
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.port == 0
            or parts.username
            or " " in url
        ):
            raise ValueError
    except ValueError as error:
        raise InputError("--nonce-url takes an http or https address, with no user name or space") from error
    shown = parts._replace(query="", fragment="").geturl()  # a query may hold a token
    try:
        reply = parse(_download(url, shown))
        if "signature" in reply and "round" in reply:
            published, issued = beacon.check_round(reply)
            nonce = {"source": "drand", "value": published["randomness"], "drand": published, "expires_utc": None}
            expires = issued + _OLDEST_ROUND
        elif _is_usable(reply["nonce"]):
            issued, expires = _moment(reply["issued_utc"]), _moment(reply["expires_utc"])
            nonce = {"source": "registry", "value": reply["nonce"], "expires_utc": utc_text(expires)}
        else:
            raise ValueError
    except CheckFailed as error:
        raise Fault(f"{shown}: {error}") from error
    except MALFORMED as error:
        raise Fault(f"{shown} sent neither a drand round nor JSON with nonce, issued_utc and expires_utc") from error
    if expires <= now():
        raise Fault(f"the nonce from {shown} expired at {utc_text(expires)}")
    if issued > now() + _CLOCK_SKEW:
        raise Fault(f"the nonce from {shown} is dated {utc_text(issued)}; is this host's clock right?")
    return {**nonce, "issued_utc": utc_text(issued), "url": shown}


def _download(url: str, shown: str) -> bytes:
    import http.client
    import urllib.request

    body: Future[bytes] = Future()

    def download() -> None:
        try:
            with urllib.request.urlopen(url, timeout=2 * FETCH_SECONDS) as response:
                body.set_result(response.read(_REPLY_LIMIT))
        except (OSError, ValueError, http.client.HTTPException) as error:
            body.set_exception(Fault(f"cannot fetch a nonce from {shown}: {one_line(error, 120).replace(url, shown)}"))

    threading.Thread(target=download, daemon=True).start()  # a socket timeout would not stop a reply that trickles in
    try:
        return body.result(FETCH_SECONDS)
    except TimeoutError:
        raise Fault(f"{shown} sent no nonce within {FETCH_SECONDS:g} s") from None


def check_nonce(nonce: Mapping[str, Any] | None, started_utc: str, seconds: float, findings: Findings) -> None:
    """Check the nonce, and that the work which carries it took place while it was valid."""
    if nonce is None:
        findings.not_checked.append("when it was made: with no nonce, it is self-reported")
        return None
    if nonce["source"] == "drand":
        try:
            published, issued = beacon.check_round(nonce["drand"])
        except CheckFailed as error:
            return findings.problem(str(error))
        if (nonce["value"], nonce["issued_utc"]) != (published["randomness"], utc_text(issued)):
            return findings.problem("the nonce or its time is not that of its drand round")
        findings.checked.append(f"drand round {published['round']}: sealed not before {utc_text(issued)}")
    else:
        findings.not_checked.append(f"who issued the nonce {one_line(nonce['value'], 80)}: only they can tell")
    started = _moment(started_utc)
    if nonce["issued_utc"] and started + _CLOCK_SKEW < _moment(nonce["issued_utc"]):
        findings.problem("it began before its nonce was issued")
    if nonce["expires_utc"] and started + timedelta(seconds=seconds) > _moment(nonce["expires_utc"]):
        findings.undecided.append(f"its nonce expired at {nonce['expires_utc']}, before it ended")
    return None
