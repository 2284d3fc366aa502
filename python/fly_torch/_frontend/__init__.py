"""The `torch.compile` backend: FX nodes in, calls of our ops out. No other folder imports torch's
private compiler modules."""
