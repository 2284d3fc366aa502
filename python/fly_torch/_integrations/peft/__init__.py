"""PEFT's adapters on packed layers.

PEFT has no registry of layer types that serves `"all-linear"` or a saved adapter's config, so a few
of its methods are wrapped. On a model with no packed layer, each does what it did.
"""

from fly_torch._integrations.peft import attaching, loading, merging, training

attaching.install()
loading.install()
merging.install()
training.install()
