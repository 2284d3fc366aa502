"""`explain`, `check` and `info`."""
