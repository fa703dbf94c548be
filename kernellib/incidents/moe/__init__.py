"""The int32 row offset of a router, and routers to follow by hand."""
