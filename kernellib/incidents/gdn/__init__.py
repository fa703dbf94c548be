"""The int32 offset into a pool of GDN states."""
