"""Derives, from any format's decode, a layout that is cheaper to read and the way back from it."""
