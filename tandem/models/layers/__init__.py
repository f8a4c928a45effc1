"""The kinds of attention and MLP that layers are made of. actors/trainer/model/specs.py gives each kind its module."""
