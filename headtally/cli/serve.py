"""`headtally serve`."""

from __future__ import annotations

import signal
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated

import typer

from headtally.cli.count import describe_counter
from headtally.cli.options import (
    BackendOption,
    ModelOption,
    PrecisionOption,
    ScaleOption,
    VerifyOption,
)
from headtally.cli.terminal import print_status
from headtally.errors import require_extra
from headtally.geometry.zones import read_zones
from headtally.modelcard import DEFAULT_MODEL
from headtally.runtime.loading import load

TokenOption = Annotated[
    str | None,
    typer.Option(
        envvar="HEADTALLY_TOKEN",
        help="The bearer token of clients. Required for a non-loopback address.",
    ),
]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    token: TokenOption = None,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    zones: Annotated[Path | None, typer.Option(help="Zones for requests without any.")] = None,
    scale: ScaleOption = 1.0,
    verify: VerifyOption = True,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Add a 90% interval unless a request declines.")
    ] = False,
    points: Annotated[
        bool, typer.Option("--points", help="Add each head's position unless a request declines.")
    ] = False,
) -> None:
    """Count images sent over HTTP, and serve a web page, until stopped."""
    with require_extra("live"):
        from headtally.live.batching import Batcher
        from headtally.live.web.app import create_app
        from headtally.live.web.server import check_exposure, open_listening_socket, serve_in_thread

    check_exposure(host, token)
    polygons = read_zones(zones) if zones else ()
    counter = load(
        model,
        backend=backend,
        precision=precision,
        scale=scale,
        verify=verify,
        confidence=confidence,
        points=points,
    )
    print_status(describe_counter(counter))
    with open_listening_socket(host, port) as socket:
        app, signals = create_app(Batcher(counter), token, zones=polygons), install_stop_handlers()
        with serve_in_thread(app, socket):
            signals.get()


def install_stop_handlers() -> SimpleQueue[int]:
    """Return a queue that receives SIGTERM and SIGINT. Unlike `Event`, it is reentrant."""
    signals: SimpleQueue[int] = SimpleQueue()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda signal_number, _: signals.put(signal_number))
    return signals
