"""What crosses between the parent and a worker: the recipe, messages and failures."""
