"""`headtally watch`."""

from __future__ import annotations

import signal
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated

import typer

from headtally.cli.serve import TokenOption
from headtally.cli.terminal import print_status
from headtally.errors import HeadtallyError, require_extra


def watch(
    config_path: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="Cameras, alerts and sinks, in TOML.")
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Validate the file, its models and outputs, and exit.")
    ] = False,
    replay: Annotated[
        Path | None, typer.Option(help="A video file to count in place of a camera's stream.")
    ] = None,
    camera: Annotated[
        str | None, typer.Option(help="The camera whose settings --replay uses.")
    ] = None,
    sinks: Annotated[
        bool, typer.Option("--sinks", help="Send the rows and alerts of video files to the sinks.")
    ] = False,
    token: TokenOption = None,
) -> None:
    """Count live cameras, store the counts and raise alerts, until stopped. SIGHUP reloads."""
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none
    signals: SimpleQueue[int] = SimpleQueue()
    if hangup and not check:  # early, so that a reload during start-up does not end the process
        signal.signal(hangup, lambda number, _: signals.put(number))
    with require_extra("live"):
        from headtally.live import lifecycle
        from headtally.live import replay as recordings
        from headtally.live.config import read_config, redact_urls
        from headtally.live.models import Models
        from headtally.live.watcher import Watcher
        from headtally.live.web.app import create_app
        from headtally.live.web.server import check_exposure, open_listening_socket, serve_in_thread

    config, setups = read_config(config_path)
    if replay is not None:
        config = recordings.select_recording(config, replay, camera)
    elif camera is not None:
        raise HeadtallyError("--camera needs --replay")
    if config.is_replay and not sinks:
        if config.mqtt or config.webhook:
            print_status("the rows and alerts of video files are not sent without --sinks")
        config = recordings.disable_sinks(config)
    if web := config.web:
        with redact_urls():
            check_exposure(web.host, token)
    models = Models(config)
    print_status("\n".join(models.describe_cameras()))
    if check:
        lifecycle.check_writable(config)
        print_status(f"{config_path} is valid; cameras: {len(config.cameras)}")
        return
    with ExitStack() as stack:
        socket = stack.enter_context(open_listening_socket(web.host, web.port)) if web else None
        if config.is_replay:
            config = recordings.isolate_state(config)
            setups.detach_file()
        stack.enter_context(lifecycle.lock_state_directory(config))
        watcher = Watcher(config, setups, models)
        if watcher.history:
            print_status(f"history: {watcher.history.path}")
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.put(number))
        if socket:
            app = create_app(watcher.batcher, token, watcher=watcher)
            stack.enter_context(serve_in_thread(app, socket))

        def handle_signals() -> None:
            while signals.get() == hangup:
                lifecycle.reload_config(watcher, config_path)

        if not config.is_replay:
            watcher.run(handle_signals)
            return
        with closing(watcher):
            if not recordings.replay_recordings(watcher, lambda: not signals.empty()):
                raise typer.Exit(1)
