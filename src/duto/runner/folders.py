"""Hearing of changes in a watched folder. Only a hint: the folder is also scanned on a schedule."""

import logging
import os
import threading
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path, PurePath

from duto.model.sources import WatchSpec

log = logging.getLogger("duto")

RETRY_SECONDS = 1.0
REWATCH_MILLISECONDS = 1000
"""How often it checks that the folder is still the one that it began to watch."""


class FolderListener:
    def __init__(self, watch: WatchSpec, on_change: Callable[[], None]) -> None:
        self._folder = Path(watch.folder)
        self._pattern = PurePath(watch.pattern)
        self._on_change = on_change
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="duto-folder", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)  # Python aborts if it exits while the library's own code runs.

    def _listen(self) -> None:
        while not self._closing.is_set():
            try:
                self._listen_while_there()
            except (OSError, RuntimeError) as error:
                log.debug("Only scanning %s, as it cannot be listened to: %s", self._folder, error)
                self._closing.wait(RETRY_SECONDS if not self._folder.exists() else 60)

    def _listen_while_there(self) -> None:
        import watchfiles

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        folder = self._folder.stat()
        for changes in watchfiles.watch(
            self._folder,
            watch_filter=lambda change, path: change != change.deleted and self._matters(path),
            stop_event=self._closing,
            recursive=len(self._pattern.parts) > 1 or "**" in self._pattern.name,
            rust_timeout=REWATCH_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            if changes:
                self._on_change()
            if not os.path.samestat(folder, self._folder.stat()):
                return

    def _matters(self, path: str) -> bool:
        return fnmatch(Path(path).name, self._pattern.name) or Path(path).is_dir()
