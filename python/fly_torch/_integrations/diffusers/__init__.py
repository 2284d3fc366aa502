"""diffusers imports its parts lazily, so each module here follows the part that it changes."""
