"""Packed layers.

Whole modules are pickled, and must open in every later release. So each class keeps the
`__module__` that it was first released under, which `torch.serialization.safe_globals` also goes
by, and an attribute that is added later needs a default on the class.
"""
