"""Where jobs run: in worker processes, or in this one."""
