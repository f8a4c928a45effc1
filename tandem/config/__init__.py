"""A run's settings: the schema, and how defaults, YAML and flags become one frozen value."""
