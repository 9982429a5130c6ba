"""Child processes, and what differs between operating systems."""

import sys

if sys.platform == "win32":
    from duto.system.windows import end_with_parent, inherit, kill_tree, launch, sync_folder
else:
    from duto.system.posix import end_with_parent, inherit, kill_tree, launch, sync_folder

__all__ = ["end_with_parent", "inherit", "kill_tree", "launch", "sync_folder"]
