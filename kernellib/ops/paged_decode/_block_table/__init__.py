"""Paged decode from a block table and lengths on the device, with no plan: the call that serving engines make."""
