"""The functions that Python launch scripts in slime's style call, under its names. `driver` offers them all."""
