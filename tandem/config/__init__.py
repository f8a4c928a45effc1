"""A run's settings: the schema, the types of its values, and the flags of slime and SGLang."""
