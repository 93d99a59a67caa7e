"""What differs between systems in a worker's own set-up: one file for each.

A worker ends when its parent does, whatever it is doing, and Ctrl-C is left to the parent.
Only the standard library is imported.
"""

import sys

if sys.platform == "win32":
    from aloader.worker.system import windows as _chosen
else:
    from aloader.worker.system import posix as _chosen

set_up = _chosen.set_up
take_pipes = _chosen.take_pipes
new_loop = _chosen.new_loop
keep_reading = _chosen.keep_reading
give_way = _chosen.give_way
