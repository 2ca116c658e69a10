"""`vouchrl serve`."""

import json
from typing import Annotated

import typer

from vouchrl.cli.output import JsonFlag, fail
from vouchrl.cli.triage import Adversary, PackPath, Repository
from vouchrl.core.errors import VouchError


def serve(
    name: Annotated[str, typer.Argument(help="An environment that ships with vouchrl.", show_default=False)],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    pack: PackPath = None,
    repository: Repository = None,
    adversary: Adversary = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve an environment over OpenEnv, until interrupted."""
    from vouchrl.envs import shipped
    from vouchrl.gym import serving

    def listening(url: str) -> None:
        print(json.dumps({"name": name, "url": url}) if as_json else f"Serving {name} at {url}", flush=True)

    try:
        options = {"pack": pack and str(pack), "repository": repository, "adversary": adversary}
        serving.serve(
            shipped.create_app(name, {key: value for key, value in options.items() if value}), host, port, listening
        )
    except VouchError as error:
        raise fail(str(error), error.exit_code, as_json) from error
