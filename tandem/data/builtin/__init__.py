"""The generated tasks that `builtin:NAME` names."""
