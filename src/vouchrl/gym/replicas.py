"""Replicas of one server. Sessions are balanced by capacity, and move to another replica if theirs is lost."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vouchrl.core.distributed_map import launched_rank
from vouchrl.core.errors import Fault, PermanentFault, VouchError
from vouchrl.core.retry import report, stopping
from vouchrl.gym.client import Endpoint, Outcome, ServerError, Session

REST_SECONDS = 30.0
"""How long to wait before trying a lost replica again."""

_LONGEST_PAUSE = 4.0  # the longest wait between attempts while a server is down, in seconds

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Replica:
    endpoint: Endpoint
    capacity: int
    """An upper bound on its sessions. A server reports its real capacity only when it is full."""
    lost_at: float | None = None


class Replicas:
    def __init__(self, endpoints: Sequence[Endpoint], max_connections: int, reconnect_timeout: float = 0.0) -> None:
        """`reconnect_timeout` is how many seconds to wait when no replica answers, as during a restart."""
        self.endpoints, self._most, self._patience = list(endpoints), max_connections, reconnect_timeout
        self._all = [_Replica(endpoint, max_connections) for endpoint in endpoints]
        self._turn, self._lock = launched_rank(), threading.Lock()
        self.require_alike: Callable[[Endpoint], None] = lambda endpoint: None
        """Raises unless a lost replica, which may have been replaced, can be used again."""

    def __str__(self) -> str:
        return ", ".join(map(str, self.endpoints))

    def live(self) -> list[Endpoint]:
        return [replica.endpoint for replica in self._usable()]

    def lose(self, endpoint: Endpoint, fault: Fault) -> None:
        """Stop using a replica until it answers again. The last live replica is never dropped."""
        with self._lock:
            replica = self._all[self.endpoints.index(endpoint)]
            if replica.lost_at is not None or len(self._usable()) == 1:
                return
            replica.lost_at = time.monotonic()
        report(fault, "going on with the other replicas")

    def _usable(self) -> list[_Replica]:
        return [replica for replica in self._all if replica.lost_at is None]

    def _is_back(self, replica: _Replica) -> bool:
        try:
            self.require_alike(replica.endpoint)
        except VouchError:
            replica.lost_at = time.monotonic()
            return False
        log.info("%s is back", replica.endpoint)
        replica.lost_at = None
        return True

    def _look_for_lost(self) -> None:
        for replica in self._all:
            if replica.lost_at is not None and time.monotonic() > replica.lost_at + REST_SECONDS:
                replica.lost_at = math.inf
                # The check may block until its timeout.
                threading.Thread(target=self._is_back, args=[replica], daemon=True).start()

    def _open_anywhere(self, pool: ThreadPoolExecutor, wanted: int, was_away: bool) -> list[Session]:
        last = self.live()[0]
        try:
            if was_away:  # a different program may now be at that address
                self.require_alike(last)
            return self._open(pool, wanted, self._usable())
        # The last live replica failed too, as in a rolling restart, so try the lost ones at once.
        except Fault as fault:
            if not any(self._is_back(replica) for replica in self._all if replica.lost_at is not None):
                raise
            if was_away:
                self.lose(last, fault)
        return self._open(pool, wanted, self._usable())

    def _open_with_retries(self, pool: ThreadPoolExecutor, wanted: int) -> list[Session]:
        deadline, pause, was_away = time.monotonic() + self._patience, 0.25, False
        while True:
            try:
                return self._open_anywhere(pool, wanted, was_away)
            except Fault as fault:
                if not self._patience or isinstance(fault, PermanentFault | ServerError):
                    raise
                if not was_away:
                    report(fault, f"waiting up to {self._patience:g} s for it to come back")
                if (left := deadline - time.monotonic()) <= 0:
                    raise PermanentFault(f"{fault} (waited {self._patience:g} s; env.reconnect_timeout)") from fault
                if stopping.wait(min(pause, left)):
                    raise PermanentFault(f"{fault} (the run is stopping, so it did not wait)") from fault
            pause, was_away = min(2 * pause, _LONGEST_PAUSE), True

    def admit(self, pool: ThreadPoolExecutor, wanted: int) -> list[Session]:
        """Open as many of the `wanted` sessions as there is room for, and at least one.

        Episodes are assigned to sessions only afterwards, so that a wave of episodes does not depend on which socket
        connected first.
        """
        self._look_for_lost()
        timeout = self.endpoints[0].timeout
        deadline, pause = math.inf, 0.05
        while not (opened := self._open_with_retries(pool, min(wanted, self._most))):
            deadline = min(deadline, time.monotonic() + timeout)
            if time.monotonic() + pause > deadline:
                raise Fault(f"{self} stayed full for {timeout:g} s (CAPACITY_REACHED)")
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
        return opened

    def another(self, lost: Endpoint) -> Session | None:
        """Open a session on another replica if one has room now.

        It does not wait, since the sessions that fill the replicas may belong to this same wave.
        """
        with ThreadPoolExecutor(1) as pool, suppress(Fault):
            return next(iter(self._open(pool, 1, [one for one in self._usable() if one.endpoint is not lost])), None)
        return None

    def _open(self, pool: ThreadPoolExecutor, wanted: int, replicas: list[_Replica]) -> list[Session]:
        """Open up to `wanted` sessions, or none if all replicas are full.

        One that a replica refuses goes to the others.
        """
        with self._lock:
            self._turn += 1  # so that small waves, and the ranks of a run, do not all begin with the same replica
            first = self._turn % max(len(replicas), 1)
        replicas, sessions, load = replicas[first:] + replicas[:first], list[Session](), Counter[_Replica]()
        failure: BaseException | None = None
        while True:
            chosen = []
            for _ in range(wanted - len(sessions)):
                if roomy := [replica for replica in replicas if load[replica] < replica.capacity]:
                    chosen.append(min(roomy, key=lambda replica: (load[replica] + 1) / replica.capacity))
                    load[chosen[-1]] += 1
            if not chosen:
                break
            for replica, attempt in [(replica, pool.submit(replica.endpoint.open)) for replica in chosen]:
                if (error := attempt.exception()) is None:
                    sessions.append(attempt.result())
                    continue
                replicas = [other for other in replicas if other is not replica]
                if isinstance(error, ServerError) and error.code == "CAPACITY_REACHED":
                    if isinstance(most := error.details.get("max_sessions"), int):
                        replica.capacity = max(1, min(most, replica.capacity))
                    continue
                if isinstance(error, Fault):
                    self.lose(replica.endpoint, error)
                failure = failure or (error if replica.lost_at is None else None)
        if failure is not None and not sessions:
            raise failure
        return sessions


class MovingSession:
    """A session that survives the loss of its server, by replaying its reset and actions on another replica."""

    def __init__(self, replicas: Replicas, session: Session) -> None:
        self._replicas, self._session = replicas, session
        self._history: list[tuple[Callable[[Session], Outcome], Outcome | str]] = []
        """Each request since the reset, with its answer or its error's code."""

    def reset(self, /, **arguments: Any) -> Outcome:
        self._history.clear()
        return self._ask(lambda session: session.reset(**arguments))

    def step(self, action: dict[str, Any]) -> Outcome:
        return self._ask(lambda session: session.step(action))

    def close(self) -> None:
        self._session.close()

    def _ask(self, request: Callable[[Session], Outcome]) -> Outcome:
        moves = len(self._replicas.endpoints) - 1
        while True:
            try:
                outcome = request(self._session)
            except ServerError as error:
                self._history.append((request, error.code))
                raise
            except Fault as fault:
                moves -= 1
                if moves < 0 or not self._move(fault):
                    raise
            else:
                self._history.append((request, outcome))
                return outcome

    def _move(self, fault: Fault) -> bool:
        """Replay the episode on another replica. Returns whether one had room and gave all the same answers."""
        self._replicas.lose(self._session.endpoint, fault)
        if (session := self._replicas.another(self._session.endpoint)) is None:
            return False
        self._session.close()
        self._session = session

        def answer(request: Callable[[Session], Outcome]) -> Outcome | str:
            try:
                return request(session)
            except ServerError as error:
                return error.code

        return all(_comparable(answer(request)) == _comparable(before) for request, before in self._history)


def _comparable(answer: Outcome | str) -> Any:
    """Return the part of an answer that replicas must agree on.

    Metadata is left out, as it often holds a time or an id.
    """
    if isinstance(answer, str):
        return answer
    return {**answer.observation, "metadata": None}, answer.reward, answer.done
