"""What runs in the Celery worker: the state machine, its engine, and their I/O."""
