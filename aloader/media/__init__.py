"""From the bytes of media files to arrays."""
