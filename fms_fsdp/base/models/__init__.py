"""The frozen model's interface, its implementations and their KV caches."""
