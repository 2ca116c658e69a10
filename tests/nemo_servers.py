"""A stand-in for a NeMo Gym resources server, with the troubles that real ones do not have on demand.

It keeps a counter for each session. A row's `trouble` strikes at the route that its `at` names, once the count is 7.
"""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager

ADD = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
TOOLS = [{"type": "function", "name": name, "parameters": ADD} for name in ("add", "unserved")]


def create_app():
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    app, sessions = FastAPI(), {}

    async def trouble(session, route):
        kind = session.get("trouble") if session.get("at") == route and session["count"] == 7 else None
        if kind == "die":
            os.kill(os.getpid(), 9)
        if kind == "hang":
            await asyncio.sleep(20)
        if kind == "raise":
            raise RuntimeError("it broke")
        return JSONResponse("no", kind) if isinstance(kind, int) else kind

    @app.post("/seed_session")
    async def seed(row: dict):
        if "expected" not in row:
            return JSONResponse({"detail": [{"loc": ["body", "expected"], "msg": "Field required"}]}, 422)
        sessions[key := uuid.uuid4().hex] = row | {"count": row.get("start", 0)}
        (response := JSONResponse({})).set_cookie("Counter___server", key)
        return response

    def session_of(request):
        return sessions.setdefault(request.cookies["Counter___server"], {"count": 0})

    @app.post("/add")
    async def add(request: Request, body: dict):
        (session := session_of(request))["count"] += body["count"]
        return await trouble(session, "add") or {"count": session["count"]}

    @app.post("/verify")
    async def verify(request: Request, body: dict):
        session, output = session_of(request), body["response"]["output"]
        text = "".join(part["text"] for item in output if item["type"] == "message" for part in item["content"])
        is_right = (
            body["expected"] in text if isinstance(body["expected"], str) else session["count"] == body["expected"]
        )
        paid = {"reward": float(is_right), "reward_components": {"right": float(is_right), "items": len(output)}}
        return paid | found if isinstance(found := await trouble(session, "verify") or {}, dict) else found

    return app


@contextmanager
def running(port=0):
    with subprocess.Popen([sys.executable, __file__, str(port)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


if __name__ == "__main__":
    import socket

    import uvicorn

    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(create_app(), log_level="critical", timeout_keep_alive=1)
    print("http://{}:{}".format(*listener.getsockname()), flush=True)
    uvicorn.Server(config).run([listener])
