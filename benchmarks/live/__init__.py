"""Live calls: many callers, or one, who each send an item and wait for its answer."""
