"""Works out which bytes a footprint touches, as boxes or as a condition on an address."""
