"""The masked lanes of a block-table load, and what each preset keeps of a cache."""
