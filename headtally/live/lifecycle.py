"""Checks before `headtally watch` starts, and its reload on SIGHUP."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from headtally.errors import HeadtallyError
from headtally.history.writer import check_database
from headtally.live.alerts.dispatcher import check_outputs
from headtally.live.config import Config, SetupStore, read_config, redact_urls
from headtally.live.watcher import Watcher, get_state_directory

_log = logging.getLogger(__name__)


@redact_urls()
def check_writable(config: Config) -> None:
    """Raise `HeadtallyError` if an output cannot be written. Creates nothing that stays."""
    check_outputs(config, get_state_directory(config))
    if config.history.enabled and config.history.path:
        check_database(Path(config.history.path))


@contextmanager
def lock_state_directory(config: Config) -> Iterator[None]:
    """Two processes with one state directory would clear each other's alerts."""
    with ExitStack() as stack:
        if directory := get_state_directory(config):
            try:
                stack.enter_context(FileLock(directory / "watch.lock", timeout=0))
            except Timeout:
                raise HeadtallyError(
                    f"another headtally watch is using {directory}; stop it, or set path under "
                    "[history] to a file in another directory"
                ) from None
            except OSError as error:
                _log.warning(
                    "cannot write to %s: %s; history, alert states and edits are not stored. "
                    "Set path under [history], or the variable STATE_DIRECTORY",
                    directory,
                    error.strerror,
                )
        yield


def reload_config(watcher: Watcher, path: Path) -> None:
    """Apply the file at `path` and reopen the log. An invalid file changes no setting."""

    def read_reloadable_config() -> tuple[Config, SetupStore]:
        config, setups = read_config(path)
        if config.is_replay:
            raise HeadtallyError(f"{path} now has video files in place of live cameras")
        old, new = _get_fixed_settings(watcher.config), _get_fixed_settings(config)
        if changed := [name for name in old if old[name] != new[name]]:
            raise HeadtallyError(f"a change of {' and '.join(changed)} needs a restart")
        return config, setups

    try:
        with redact_urls():
            watcher.reload(read_reloadable_config)
    except Exception as error:  # such as a model that does not fit in memory
        with suppress(HeadtallyError):
            watcher.reopen_log()
        _log.warning("not reloaded, so the previous settings stay in use: %s", error)
    else:
        _log.info("reloaded %s", path)


def _get_fixed_settings(config: Config) -> dict[str, object]:
    return {
        "the address in [web]": config.web and (config.web.host, config.web.port),
        "[history]": config.history,
        "backend": config.backend,
    }
