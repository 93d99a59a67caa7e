"""Starting, watching and ending one worker process."""
