"""Decode that writes a state only now and then, and keeps the updates since then in a short ring."""
