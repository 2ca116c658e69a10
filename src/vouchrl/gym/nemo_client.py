"""A client for a NeMo Gym resources server, over its own HTTP routes."""

import contextlib
import http.client
import json
import threading
from http.cookies import CookieError, SimpleCookie
from typing import Any
from urllib.parse import quote, urlsplit

from vouchrl.core.errors import Fault, PermanentFault, one_line
from vouchrl.core.prompts import as_text
from vouchrl.grading.scores import Hung, as_number
from vouchrl.gym.client import MESSAGE_LIMIT, Endpoint, Outcome, ServerError, Session, json_object

PULSE_SECONDS = 2.0
"""How often a waiting session uses its connection. uvicorn closes an idle one after 5 s by default."""

_BUSY = (408, 429)


class NemoEndpoint(Endpoint):
    def schema(self) -> dict[str, Any]:
        """Its OpenAPI description, which it need not have."""
        with contextlib.closing(self.open()) as session:
            status, text = session.request("/openapi.json")
        if status in (401, 403):
            raise self._refusal(status, "/openapi.json")
        api = (json_object(text) or {}) if status == 200 else {}
        return {name: api.get(name) or {} for name in ("paths", "components")}

    def open(self) -> "NemoSession":
        base = urlsplit(self._url("http", ""))
        kind = http.client.HTTPSConnection if base.scheme == "https" else http.client.HTTPConnection
        connection = kind(base.netloc, timeout=self.timeout)
        try:
            connection.connect()
        except OSError as error:
            raise Fault(f"cannot reach {self}: {one_line(error)}") from error
        return NemoSession(self, connection)

    def head(self, route: str) -> tuple[str, dict[str, str]]:
        """The target and the headers of a request."""
        parts = urlsplit(self._url("http", route))
        return parts.path + f"?{parts.query}" * bool(parts.query), {"Content-Type": "application/json", **self._headers}

    def failure(self, route: str, status: int, text: str) -> Fault:
        if status in (401, 403, 404):
            return self._refusal(status, route)
        details = (json_object(text) or {}).get("detail", text)
        if isinstance(details, list) and details and isinstance(first := details[0], dict):  # it repeats the whole row
            details = f"{'.'.join(map(str, first.get('loc', [])[1:]))}: {first.get('msg')}"
        return ServerError(
            f"{self} answered {route} with HTTP {status}: {one_line(as_text(details), 200)}", str(status)
        )


class NemoSession(Session):
    """One episode: `reset` seeds it with a row, and `step` takes a tool call, or the whole `output` to verify.

    The server keeps a session in memory, under a cookie that outlives a restart. It would then grade the episode as if
    its earlier calls had not been made. So a session holds one connection, and is lost with it.
    """

    endpoint: NemoEndpoint

    def __init__(self, endpoint: NemoEndpoint, connection: http.client.HTTPConnection) -> None:
        self.endpoint, self._connection = endpoint, connection
        self._row: dict[str, Any] = {}
        self._cookies, self._lock, self._closed = SimpleCookie(), threading.Lock(), threading.Event()
        self._lost: Fault | None = None
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def reset(self, /, **row: Any) -> Outcome:
        self._row = row
        self._cookies.clear()
        self._post("/seed_session", row)
        return Outcome({}, None, False)

    def step(self, action: dict[str, Any]) -> Outcome:
        return (
            self._verify(action["output"])
            if "output" in action
            else self._call(action["tool_name"], action["arguments"])
        )

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _call(self, name: str, arguments: dict[str, Any]) -> Outcome:
        """The answer has the form of OpenEnv's, and says whether the server has the tool at all."""
        status, text = self.request(f"/{quote(name, safe='')}", arguments)
        kind = "invalid_args" if status == 422 else "execution_error" if status == 500 else None
        if kind or status > 500 or status in _BUSY or 300 <= status < 400:
            message = str(self.endpoint.failure(f"/{name}", status, text)).partition(" with ")[2]
            return Outcome({"tool_name": name, "error": {"error_type": kind, "message": message}}, None, False)
        is_served = not (status == 404 and json_object(text) in (None, {"detail": "Not Found"}))
        return Outcome({"tool_name": name, "result": text, "is_served": is_served}, None, False)

    def _verify(self, output: list[dict[str, Any]]) -> Outcome:
        response = {"id": "response", "object": "response", "created_at": 0, "model": "policy", "output": output}
        response |= {"status": "completed", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        found = self._post("/verify", self._row | {"response": response})
        # Older servers put the mark in `instance_config`, or give only a class of failure.
        marks = [found, config if isinstance(config := found.get("instance_config"), dict) else {}]
        if any(mark.get("mask_sample") for mark in marks) or found.get("_ng_failure_class"):
            why = next(
                filter(None, map(found.get, ("failure_reason", "failure_kind", "_ng_failure_class"))), "no reason"
            )
            raise ServerError(f"{self.endpoint} masked the sample: {one_line(str(why), 200)}", "masked")
        parts = found.get("reward_components")
        paid = {**(parts := parts if isinstance(parts, dict) else {}), "reward": found.get("reward")}
        if bad := [name for name, value in paid.items() if as_number(value) is None]:
            shown = one_line(f"{paid[bad[0]]!r} as its {bad[0]}", 100)
            raise ServerError(f"{self.endpoint} paid {shown}, which is not a finite number", "not_finite")
        components = {name: as_number(value) for name, value in parts.items()}
        return Outcome({"reward_components": components}, as_number(found.get("reward")), True)

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        status, text = self.request(route, body)
        if not 200 <= status < 300:
            raise self.endpoint.failure(route, status, text)
        return json_object(text) or {}

    def request(self, route: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        """The status and the text of the answer. Only a request with a `body` belongs to the episode."""
        where, (target, headers) = self.endpoint, self.endpoint.head(route)
        with self._lock:
            if self._lost or self._closed.is_set():
                raise self._lost or PermanentFault(f"the session with {where} is closed")
            if body is not None and self._cookies:
                headers["Cookie"] = "; ".join(f"{name}={one.coded_value}" for name, one in self._cookies.items())
            try:
                sent = None if body is None else json.dumps(body).encode()
                self._connection.request("GET" if body is None else "POST", target, sent, headers)
                with self._connection.getresponse() as response:
                    text = response.read(MESSAGE_LIMIT).decode(errors="replace")
                    if response.length or (not response.isclosed() and response.read(1)):
                        raise http.client.HTTPException("its answer is cut short, or too long")
                # uvicorn drops the connection after an exception, without saying so. A new one is made at once, since
                # the server could restart unnoticed while there is none.
                if response.status >= 500 or response.will_close:
                    self._connection.close()
                    self._connection.connect()
            except TimeoutError as error:
                self._lost = Hung(f"{where} did not answer {route} within {where.timeout:g} s (env.timeout)")
                raise self._lost from error
            except (OSError, http.client.HTTPException) as error:
                self._lost = Fault(f"{where} dropped the connection during an episode: {one_line(error)}")
                raise self._lost from error
            for cookie in response.headers.get_all("Set-Cookie", []) if body is not None else []:
                with contextlib.suppress(CookieError):
                    self._cookies.load(cookie.partition(";")[0])
        return response.status, text

    def _keep_alive(self) -> None:
        # Closing the session under a request shows as whatever `http.client` then raises.
        with contextlib.suppress(Fault, AttributeError, ValueError):
            while not self._closed.wait(PULSE_SECONDS):
                self.request("/health")
        if self._closed.is_set():
            self._connection.close()  # the last request may have opened it again
