"""What differs between systems in starting, running and ending a worker: one file for each.

A worker ends when its parent does, whatever it is doing, and Ctrl-C is left to the parent.
Only the standard library is imported.
"""

import sys

if sys.platform == "win32":
    from aloader.worker.system import windows as _chosen
else:
    from aloader.worker.system import posix as _chosen

# In the parent.
KILLED = _chosen.KILLED
STAGGER = _chosen.STAGGER
Lifeline = _chosen.Lifeline
describe_exit = _chosen.describe_exit

# In the worker.
settle_in = _chosen.settle_in
take_pipes = _chosen.take_pipes
new_loop = _chosen.new_loop
keep_reading = _chosen.keep_reading
