"""The commands of `python -m fly_torch` that work on a model. Each module has a `run(options)`."""
