"""Takes code and data to other machines: a Snapshot collects them, and a launcher or `ray_upload` delivers it."""
