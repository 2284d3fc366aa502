"""Other libraries' hooks for packed layers."""
