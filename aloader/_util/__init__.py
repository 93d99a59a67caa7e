"""Small tools that any module may import: argument checks, threads and the environment."""
