"""Starting, watching and ending one worker process, with one file for each kind of system."""

import sys

if sys.platform == "win32":
    from aloader.executors.launch import windows as _chosen
else:
    from aloader.executors.launch import posix as _chosen

HAS_TEMPLATES = _chosen.HAS_TEMPLATES
KILLED = _chosen.KILLED
STAGGER = _chosen.STAGGER
Lifeline = _chosen.Lifeline
describe_exit = _chosen.describe_exit
