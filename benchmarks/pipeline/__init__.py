"""These measure pipelines: their speed and memory, what faults cost, and what a codec costs."""
